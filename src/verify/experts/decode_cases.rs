//! A layer of experts in three launches. Each launch is held against the reference on what the one before it really left,
//! since a value that rounds the other way to 8 bits would be off by far more than the tolerance.

use rayon::prelude::*;

use crate::ops::quant::experts::{ExpertLayer, GatedWeights};
use crate::ops::quant::{NormedInput, QuantMatrix, QuantType};
use crate::ops::rms_norm::RmsNormLayer;
use crate::ops::router::Router;
use crate::random::Random;
use crate::verify::quant::cases::random_blocks;
use crate::verify::quant::reference;
use crate::verify::router;
use crate::verify::{Case, Check, Suite, tolerance};
use crate::{DType, Result};

/// The experts' weights repeat after this many, which keeps the reference small even at a real model's size.
const DIFFERENT_EXPERTS: usize = 5;

#[derive(Clone, Copy, Debug)]
struct Problem {
    dtype: DType,
    tokens: usize,
    hidden: usize,
    router: Router,
    /// Of the routed experts and of the shared one: the types of the gates and the downs, and the width.
    kinds: [(QuantType, QuantType, usize); 2],
    ups_lie_apart: bool,
}

pub fn cases(suite: Suite) -> Vec<Case> {
    use QuantType::*;
    let problem =
        |dtype, [tokens, hidden]: [usize; 2], [experts, chosen]: [usize; 2], kinds, options: [bool; 3]| Problem {
            dtype,
            tokens,
            hidden,
            router: Router { experts, chosen, normalise: options[0], shared: options[1] },
            kinds,
            ups_lie_apart: options[2],
        };
    let problems = match suite {
        Suite::Small => vec![
            problem(DType::BF16, [2, 32], [35, 2], [(Q4_0, Q5_1, 32), (Q8_0, IQ4_NL, 64)], [true, true, true]),
            problem(DType::F16, [1, 64], [3, 3], [(IQ4_NL, Q8_0, 32); 2], [true, false, false]),
            problem(DType::F32, [1, 32], [4, 1], [(Q5_0, Q4_1, 64), (Q4_0, Q4_0, 32)], [false, true, false]),
        ],
        Suite::Large => vec![
            problem(DType::BF16, [3, 2048], [256, 8], [(Q4_K, Q6_K, 512), (Q8_0, Q8_0, 512)], [true; 3]),
            problem(DType::F32, [1, 4352], [512, 10], [(IQ3_S, Q2_K, 256); 2], [false; 3]),
        ],
        Suite::Random(seed) => {
            let mut random = Random::new(seed ^ 0xdec0);
            let mut kind = || {
                let [gates, downs] = [(); 2].map(|()| random.pick(&QuantType::ALL));
                (gates, downs, random.range(1..100).next_multiple_of(downs.block_elements()))
            };
            let (kinds, experts) = ([kind(), kind()], random.range(1..40));
            let (sizes, chosen) = ([random.range(1..3), 256], random.range(1..experts.min(3) + 1));
            vec![problem(random.pick(&DType::FLOATS), sizes, [experts, chosen], kinds, [(); 3].map(|()| random.flip()))]
        }
    };
    let case = |problem: Problem| Case::new(format!("decode_experts {problem:?}"), move |check| problem.run(check));
    problems.into_iter().map(case).collect()
}

/// A matrix for each expert, one below the other, and their values.
struct Stack {
    matrix: QuantMatrix,
    values: Vec<Vec<f64>>,
}

impl Stack {
    fn draw(check: &mut Check, quant: QuantType, [experts, rows, columns]: [usize; 3]) -> Result<Self> {
        let blocks = Vec::from_iter(
            (0..experts.min(DIFFERENT_EXPERTS)).map(|_| random_blocks(quant, rows * columns, &mut check.random)),
        );
        let all = Vec::from_iter(blocks.iter().cycle().take(experts).flatten().copied());
        let values = blocks.par_iter().map(|blocks| reference::weights(quant, blocks)).collect();
        Ok(Self { matrix: QuantMatrix::new(check.device, quant, experts * rows, columns, &all)?, values })
    }

    fn apply(&self, expert: usize, input: &[f64]) -> Vec<f64> {
        reference::product(&reference::rounded_input(input), &self.values[expert % DIFFERENT_EXPERTS], input.len())
    }
}

struct Experts {
    gates: Stack,
    ups: Option<Stack>,
    downs: Stack,
}

impl Experts {
    fn weights(&self) -> GatedWeights<'_> {
        GatedWeights {
            gates: &self.gates.matrix,
            ups: self.ups.as_ref().map(|ups| &ups.matrix),
            downs: &self.downs.matrix,
        }
    }

    fn activations(&self, expert: usize, input: &[f64]) -> Vec<f64> {
        let both =
            Vec::from_iter([&self.gates].into_iter().chain(&self.ups).flat_map(|stack| stack.apply(expert, input)));
        let (gates, ups) = both.split_at(both.len() / 2);
        gates.iter().zip(ups).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
    }
}

impl Problem {
    fn experts(
        self,
        check: &mut Check,
        count: usize,
        (of_gates, of_downs, width): (QuantType, QuantType, usize),
    ) -> Result<Experts> {
        let shape = [count, if self.ups_lie_apart { width } else { 2 * width }, self.hidden];
        Ok(Experts {
            gates: Stack::draw(check, of_gates, shape)?,
            ups: self.ups_lie_apart.then(|| Stack::draw(check, of_gates, shape)).transpose()?,
            downs: Stack::draw(check, of_downs, [count, self.hidden, width])?,
        })
    }

    fn run(self, check: &mut Check) -> Result<()> {
        let Self { dtype, tokens, hidden, router, kinds, .. } = self;
        let (routed, shared) = (self.experts(check, router.experts, kinds[0])?, self.experts(check, 1, kinds[1])?);
        let (input, weight) =
            (check.normal_slice(dtype, &[tokens, hidden], 3.0)?.0, check.normal(dtype, &[hidden], 0.2)?.0);
        let (router_weights, router_values) =
            check.normal(dtype, &[router.logits(), hidden], 4.0 / (hidden as f64).sqrt())?;
        let norm = RmsNormLayer { weight: &weight, offset: 0.1, eps: 0.5 };
        let layer = ExpertLayer {
            norm,
            router,
            router_weights: &router_weights,
            routed: routed.weights(),
            shared: router.shared.then(|| shared.weights()),
        };
        check.that("just a GPU has the fused layer", layer.can_decode(&input) == check.device.gpu().is_some());
        if !layer.can_decode(&input) {
            return Ok(());
        }
        // Small enough to hide no error in the experts' sum.
        let (out, mut expected) = check.normal_slice(dtype, &[tokens, hidden], 1e-4)?;
        let between = layer.decode_with_intermediates(&input, Some(&out), &out)?;

        let normed = check.values(&NormedInput { norm, input: &input, post_norm: None }.compute()?)?;
        check.close(
            "the logits",
            &between.logits,
            &reference::product(&normed, &router_values, hidden),
            tolerance(DType::F32),
        )?;
        let (logits, found) = (check.values(&between.logits)?, check.values(&between.activations)?);
        let (mut choices, mut weights, mut activations) = (Vec::new(), Vec::new(), Vec::new());
        for ((logits, normed), expected) in
            logits.chunks(router.logits()).zip(normed.chunks(hidden)).zip(expected.chunks_mut(hidden))
        {
            let chosen = router::reference::choose(router, logits);
            let of_slots = router::reference::weights(router, logits, &chosen);
            let slots = chosen.iter().map(|&expert| (&routed, expert)).chain([(&shared, 0)]);
            for ((experts, expert), weight) in slots.zip(&of_slots) {
                let start = activations.len();
                activations.extend(experts.activations(expert, normed));
                let outputs = experts.downs.apply(expert, &found[start..activations.len()]);
                expected.iter_mut().zip(outputs).for_each(|(sum, output)| *sum += weight * output);
            }
            choices.extend(chosen.iter().map(|&expert| expert as u32));
            weights.extend(&of_slots[..router.chosen]);
        }
        check.that("each token has its likeliest experts", between.experts.to_vec::<u32>()? == choices);
        check.close("the weights", &between.weights, &weights, tolerance(DType::F32))?;
        check.close("the activations", &between.activations, &activations, tolerance(DType::F32))?;
        check.close("out", &out, &expected, tolerance(dtype))
    }
}
