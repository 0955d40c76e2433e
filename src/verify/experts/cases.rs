//! Quantised experts, on the device and passing through it.

use std::sync::Arc;

use rayon::prelude::*;

use crate::dispatch::tunables::VECTOR;
use crate::ops::quant::experts::{ExpertInput, MappedExperts};
use crate::ops::quant::product::VARIANTS;
use crate::ops::quant::{QuantMatrix, QuantType, SLAB_BYTES};
use crate::ops::router::{Assignment, Router};
use crate::random::Random;
use crate::runtime::UploadRing;
use crate::verify::quant::cases::{Rounding, each_rounding, random_blocks};
use crate::verify::quant::reference;
use crate::verify::{Case, Check, Suite, tolerance};
use crate::{DType, Result, Tensor};

/// The experts' weights repeat after this many, which keeps the reference small even at a real model's size. No slot or
/// slab holds a multiple of it.
const DIFFERENT_EXPERTS: usize = 11;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Work {
    Tokens,
    Rows,
    Transposed,
}

#[derive(Clone, Copy, Debug)]
struct Problem {
    quant: QuantType,
    dtype: DType,
    work: Work,
    /// The tokens, and how many experts each has.
    choices: [usize; 2],
    shape: [usize; 3],
    /// The experts in each of the two slots that they stream through, if they are mapped.
    slot: Option<usize>,
}

impl Problem {
    fn random(random: &mut Random, work: Work) -> Self {
        let (quant, experts, most_tokens) = (random.pick(&QuantType::ALL), random.range(1..7), random.pick(&[3, 30]));
        Self {
            quant,
            dtype: random.pick(&DType::FLOATS),
            work,
            choices: [random.range(1..most_tokens), random.range(1..experts.min(3) + 1)],
            shape: [experts, random.range(1..80), random.range(1..600).next_multiple_of(quant.block_elements())],
            slot: (random.flip() && work != Work::Transposed).then(|| random.range(1..4)),
        }
    }

    fn case(self, variants: &[&'static str]) -> Case {
        let variants = variants.to_vec();
        let Self { quant, dtype, work, choices: [tokens, chosen], shape, slot } = self;
        let mapped = slot.map(|experts| format!(", mapped, {experts} at a time")).unwrap_or_default();
        let name =
            format!("expert_matmul {quant} {dtype} {work:?}, {tokens} tokens with {chosen} of {shape:?}{mapped}");
        Case::new(name, move |check| self.run(check, &variants))
    }

    /// Every token prefers the first expert, and no token prefers the second.
    fn assignment(self, check: &mut Check) -> Result<Assignment> {
        let ([tokens, chosen], experts) = (self.choices, self.shape[0]);
        let bias = |at: usize| [2.0, -9.0].get(at % experts).copied().unwrap_or(0.0);
        let logits: Vec<_> = (0..tokens * experts).map(|at| check.random.normal() + bias(at)).collect();
        let router = Router { experts, chosen, normalise: true, shared: false };
        Ok(router.route(&check.tensor(DType::F32, &[tokens, experts], &logits)?)?.assignment().clone())
    }

    fn run(self, check: &mut Check, variants: &[&'static str]) -> Result<()> {
        let Self { quant, dtype, work, shape: shape @ [experts, outputs, inputs], .. } = self;
        let (assignment, different) = (self.assignment(check)?, experts.min(DIFFERENT_EXPERTS));
        let mut blocks = random_blocks(quant, different * outputs * inputs, &mut check.random);
        let (mut weights, expert_bytes) = (reference::weights(quant, &blocks), blocks.len() / different);
        blocks = blocks.repeat(experts.div_ceil(different));
        blocks.truncate(experts * expert_bytes);

        let (k, n) = if work == Work::Transposed { (outputs, inputs) } else { (inputs, outputs) };
        let input_rows = if work == Work::Tokens { assignment.tokens } else { assignment.rows() };
        let (input, values) = check.normal_slice(dtype, &[input_rows, k], 1.0)?;
        if work == Work::Transposed {
            let transposed = |at: usize| weights[at / (n * k) * n * k + at % k * n + at / k % n];
            weights = (0..weights.len()).into_par_iter().map(transposed).collect();
        }
        let (row_tokens, row_experts) =
            (assignment.row_tokens.to_vec::<u32>()?, assignment.row_experts.to_vec::<u32>()?);
        let typical = (weights.iter().map(|weight| weight * weight).sum::<f64>() / (different * n) as f64).sqrt() / 2.0;
        let (before, before_values) = check.normal_slice(dtype, &[assignment.rows(), n], typical)?;
        let expected = |rounding: Rounding| {
            let [values, weights] = rounding.apply(dtype, &values, &weights);
            let of_row = |row: usize| {
                let source = if work == Work::Tokens { row_tokens[row] as usize } else { row };
                let expert = row_experts[row] as usize % different;
                reference::product(&values[source * k..][..k], &weights[expert * n * k..][..n * k], k)
            };
            let mut sums: Vec<_> = (0..assignment.rows()).into_par_iter().flat_map_iter(of_row).collect();
            if work == Work::Transposed {
                sums.iter_mut().zip(&before_values).for_each(|(sum, addend)| *sum += addend);
            }
            sums
        };

        let source = if work == Work::Tokens { ExpertInput::Tokens(&input) } else { ExpertInput::Rows(&input) };
        type Multiply<'a> = Box<dyn Fn(&Tensor) -> Result<()> + 'a>;
        let multiply: Multiply = if let Some(slot) = self.slot {
            let ring = Arc::new(UploadRing::new(check.device, 2, slot * expert_bytes)?);
            let (mapped, assignment) = (MappedExperts::new(&ring, quant, shape, Some(Box::new(blocks)))?, &assignment);
            Box::new(move |out| mapped.apply(assignment, source, out))
        } else {
            let (slab_bytes, assignment) = (SLAB_BYTES.min(experts.div_ceil(2) * n * k * dtype.size()), &assignment);
            let matrix =
                QuantMatrix::new(check.device, quant, experts * outputs, inputs, &blocks)?.with_slab_bytes(slab_bytes);
            let input = &input;
            Box::new(move |out| match work {
                Work::Transposed => matrix.apply_experts_transposed(assignment, input, Some(out), out),
                _ => matrix.apply_experts(assignment, source, out),
            })
        };
        let rounding = |check: &Check| Rounding::of(check, dtype, work == Work::Transposed, true);
        each_rounding(check, variants, rounding, expected, |check, expected| {
            let out = check.relaid(&before, 8)?;
            multiply(&out)?;
            check.close("out", &out, expected, tolerance(dtype))
        })
    }
}

pub fn cases(suite: Suite) -> Vec<Case> {
    use {DType::*, QuantType::*, Work::*};
    let problem = |quant, dtype, work, choices, shape, slot| Problem { quant, dtype, work, choices, shape, slot };
    let mut problems = Vec::new();
    match suite {
        Suite::Small => {
            for quant in QuantType::ALL {
                let shape = [3, 3, 2 * quant.block_elements()];
                problems.extend([None, Some(2)].map(|slot| problem(quant, F32, Tokens, [1, 2], shape, slot)));
            }
            problems.extend([
                problem(IQ4_NL, BF16, Rows, [2, 2], [4, 35, 544], None),
                problem(IQ4_NL, F16, Tokens, [67, 1], [7, 66, 32], None),
                problem(Q4_K, BF16, Rows, [6, 2], [5, 5, 256], Some(1)),
                problem(Q5_0, BF16, Transposed, [5, 2], [3, 13, 64], None),
                problem(Q8_0, BF16, Tokens, [7, 2], [5, 8, 32], Some(2)),
            ]);
        }
        Suite::Large => {
            let (gate, down) = ([256, 512, 2048], [256, 2048, 512]);
            for (work, shape) in [(Tokens, gate), (Rows, down)] {
                problems.push(problem(IQ4_NL, BF16, work, [1, 8], shape, None));
                problems.extend([None, Some(26)].map(|slot| problem(IQ4_NL, BF16, work, [1024, 8], shape, slot)));
            }
            problems.push(problem(Q4_K, BF16, Transposed, [256, 8], gate, None));
            // gpt-oss's rows are a multiple of 64 long, but not of 128.
            let of_gpt_oss = [(Tokens, 1, None), (Rows, 70, Some(3)), (Transposed, 20, None)];
            problems.extend(
                of_gpt_oss.map(|(work, tokens, slot)| problem(MXFP4, BF16, work, [tokens, 4], [4, 2880, 2880], slot)),
            );
            for quant in QuantType::ALL {
                let of = |(tokens, slot)| problem(quant, F32, Tokens, [tokens, 4], [32, 256, 2048], slot);
                problems.extend([(3, None), (100, Some(3))].map(of));
            }
        }
        Suite::Random(seed) => {
            let mut random = Random::new(seed ^ 0xe8);
            problems.extend([Tokens, Rows, Transposed].map(|work| Problem::random(&mut random, work)));
        }
    }
    let variants = |problem: &Problem| match suite {
        Suite::Small if problem.dtype == F32 => &[VECTOR][..],
        Suite::Small => &[VECTOR, "mma_32", "tile_32"],
        _ => VARIANTS,
    };
    problems.iter().map(|problem| problem.case(variants(problem))).collect()
}
