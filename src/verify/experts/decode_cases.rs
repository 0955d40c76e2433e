//! A layer of experts in three launches. Each launch is held against the reference on what the one before it really left,
//! since a value that rounds the other way to 8 bits would be off by far more than the tolerance.

use std::iter::zip;

use rayon::prelude::*;

use crate::ops::gated_activation::Activation;
use crate::ops::quant::experts::{ExpertLayer, ExpertOptions, GatedWeights};
use crate::ops::quant::{NormedInput, PostNorm, QuantMatrix, QuantType};
use crate::ops::rms_norm::RmsNormLayer;
use crate::ops::router::Router;
use crate::random::Random;
use crate::verify::quant::cases::random_blocks;
use crate::verify::quant::reference;
use crate::verify::{Case, Check, Suite, added, gated_activation, router, tolerance};
use crate::{DType, Result, Tensor};

/// The experts' weights repeat after this many, which keeps the reference small even at a real model's size.
const DIFFERENT_EXPERTS: usize = 5;

/// Which options a layer has.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    Plain,
    /// As in gpt-oss: the clamped activation, and a bias on every product.
    Biased,
    /// As in Gemma 4: GELU, a post norm, three norms, scales, and a shared expert with its own output.
    BesideDense,
}

#[derive(Clone, Copy, Debug)]
struct Problem {
    dtype: DType,
    tokens: usize,
    hidden: usize,
    router: Router,
    /// Of the routed experts and of the shared one: the types of the gates and the downs, and the width.
    kinds: [(QuantType, QuantType, usize); 2],
    ups_lie_apart: bool,
    style: Style,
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
            style: Style::Plain,
        };
    let styled = |style, dtype, sizes, counts, kinds| Problem {
        style,
        ..problem(dtype, sizes, counts, kinds, [true, false, style == Style::Biased])
    };
    let problems = match suite {
        Suite::Small => vec![
            problem(DType::BF16, [2, 32], [35, 2], [(Q4_0, Q5_1, 32), (Q8_0, IQ4_NL, 64)], [true, true, true]),
            problem(DType::F16, [1, 64], [3, 3], [(IQ4_NL, Q8_0, 32); 2], [true, false, false]),
            problem(DType::F32, [1, 32], [4, 1], [(Q5_0, Q4_1, 64), (Q4_0, Q4_0, 32)], [false, true, false]),
            styled(Style::Biased, DType::BF16, [2, 32], [5, 2], [(MXFP4, MXFP4, 32); 2]),
            styled(Style::Biased, DType::F32, [1, 32], [3, 2], [(Q4_0, Q8_0, 32); 2]),
            styled(Style::BesideDense, DType::F16, [1, 32], [5, 2], [(Q4_0, Q5_0, 32), (Q8_0, Q8_0, 64)]),
            styled(Style::BesideDense, DType::BF16, [2, 32], [3, 1], [(Q4_0, Q5_0, 32); 2]),
        ],
        Suite::Large => vec![
            problem(DType::BF16, [3, 2048], [256, 8], [(Q4_K, Q6_K, 512), (Q8_0, Q8_0, 512)], [true; 3]),
            problem(DType::F32, [1, 4352], [512, 10], [(IQ3_S, Q2_K, 256); 2], [false; 3]),
            styled(Style::Biased, DType::BF16, [2, 2880], [32, 4], [(MXFP4, MXFP4, 2880), (Q8_0, Q8_0, 32)]),
            styled(Style::BesideDense, DType::BF16, [1, 2816], [128, 8], [(Q4_K, Q5_0, 704), (Q4_K, Q8_0, 2112)]),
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

    fn gates_and_ups(&self, expert: usize, input: &[f64]) -> Vec<f64> {
        [&self.gates].into_iter().chain(&self.ups).flat_map(|stack| stack.apply(expert, input)).collect()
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
        let Self { dtype, tokens, hidden, router, kinds, style, .. } = self;
        let (is_biased, is_beside, width) = (style == Style::Biased, style == Style::BesideDense, kinds[0].2);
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
            shared: (router.shared || is_beside).then(|| shared.weights()),
        };
        check.that("just a GPU has the fused layer", layer.can_decode(&input) == check.device.gpu().is_some());
        if !layer.can_decode(&input) {
            return Ok(());
        }
        // Small enough to hide no error in the experts' sum.
        let (out, mut expected) = check.normal_slice(dtype, &[tokens, hidden], 1e-4)?;

        // A tensor that the style lacks has the values that change nothing.
        let mut draw = |is_present: bool, shape: &[usize], deviation: f64, neutral: f64| -> Result<_> {
            let drawn = is_present.then(|| check.normal(dtype, shape, deviation)).transpose()?.unzip();
            Ok((drawn.0, drawn.1.unwrap_or_else(|| vec![neutral; shape.iter().product()])))
        };
        let (router_bias, router_bias_values) = draw(is_biased, &[router.logits()], 1.0, 0.0)?;
        let (gate_up_biases, gate_up_bias_values) = draw(is_biased, &[router.experts, 2 * width], 5.0, 0.0)?;
        let (down_biases, down_bias_values) = draw(is_biased, &[router.experts, hidden], 5.0, 0.0)?;
        let (scales, scale_values) = draw(is_beside, &[router.experts], 1.0, 1.0)?;
        let [router_norm, shared_norm] =
            [draw(is_beside, &[hidden], 0.2, 0.0)?.0, draw(is_beside, &[hidden], 0.2, 0.0)?.0];
        let [x, residual, shared_out] = [(); 3].map(|()| draw(is_beside, &[tokens, hidden], 2.0, 0.0));
        let (x, residual, shared_out) = (x?.0, residual?.0, shared_out?.0);
        let halves =
            gate_up_biases.map(|both| Result::<_>::Ok([both.narrow(1, 0, width)?, both.narrow(1, width, width)?]));
        let halves = halves.transpose()?;
        let options = ExpertOptions {
            activation: match style {
                Style::Plain => Activation::Silu,
                Style::Biased => Activation::ClampedSwiglu,
                Style::BesideDense => Activation::GeluTanh,
            },
            post_norm: x.as_ref().zip(residual.as_ref()).map(|(x, residual)| PostNorm {
                norm,
                x,
                residual,
                scale: 1.0,
            }),
            router_norm: router_norm.as_ref(),
            shared_norm: shared_norm.as_ref(),
            logit_scale: if is_beside { 0.75 } else { 1.0 },
            router_bias: router_bias.as_ref(),
            scales: scales.as_ref(),
            gate_up_biases: halves.as_ref().map(<[Tensor; 2]>::each_ref),
            down_biases: down_biases.as_ref(),
            shared_out: shared_out.as_ref(),
        };
        let between = layer.decode_with_intermediates(&options, &input, Some(&out), &out)?;
        if let Some(post_norm) = options.post_norm {
            let apart = check.poisoned(dtype, &[tokens, hidden])?;
            post_norm.run(&apart)?;
            check.that("the post norm has its own kernel's bits", check.values(&input)? == check.values(&apart)?);
        }

        let normed = |own: Option<&Tensor>| {
            let norm = RmsNormLayer { weight: own.unwrap_or(&weight), ..norm };
            check.values(&NormedInput { norm, input: &input, post_norm: None }.compute()?)
        };
        let [for_router, for_routed, for_shared] =
            [normed(options.router_norm)?, normed(None)?, normed(options.shared_norm)?];
        let products = reference::product(&for_router, &router_values, hidden);
        let logits = zip(products, router_bias_values.iter().cycle());
        let logits = Vec::from_iter(logits.map(|(product, bias)| product * f64::from(options.logit_scale) + bias));
        check.close("the logits", &between.logits, &logits, tolerance(DType::F32))?;

        let (logits, found) = (check.values(&between.logits)?, check.values(&between.activations)?);
        let (mut choices, mut weights, mut activations, mut of_shared) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (token, (logits, expected)) in zip(logits.chunks(router.logits()), expected.chunks_mut(hidden)).enumerate()
        {
            let chosen = router::reference::choose(router, logits);
            let of_slots = router::reference::weights(router, logits, &chosen);
            let mut output_of = |experts: &Experts, expert: usize, both: Vec<f64>| {
                let ((gates, ups), start) = (both.split_at(both.len() / 2), activations.len());
                let activate = |(&gate, &up)| gated_activation::reference::value(options.activation, gate, up);
                activations.extend(zip(gates, ups).map(activate));
                experts.downs.apply(expert, &found[start..activations.len()])
            };
            let mut add = |weight: f64, output: Vec<f64>| {
                zip(&mut *expected, output).for_each(|(sum, output)| *sum += weight * output);
            };
            for (&expert, weight) in zip(&chosen, &of_slots) {
                let both = routed.gates_and_ups(expert, &for_routed[token * hidden..][..hidden]);
                let output =
                    output_of(&routed, expert, added(&both, &gate_up_bias_values[expert * 2 * width..][..2 * width]));
                add(weight * scale_values[expert], added(&output, &down_bias_values[expert * hidden..][..hidden]));
                choices.push(expert as u32);
                weights.push(weight * scale_values[expert]);
            }
            if layer.shared.is_some() {
                let output = output_of(&shared, 0, shared.gates_and_ups(0, &for_shared[token * hidden..][..hidden]));
                match of_slots.get(router.chosen) {
                    Some(&gate) => add(gate, output),
                    None => of_shared.extend(output),
                }
            }
        }
        check.that("each token has its likeliest experts", between.experts.to_vec::<u32>()? == choices);
        check.close("the weights", &between.weights, &weights, tolerance(DType::F32))?;
        check.close("the activations", &between.activations, &activations, tolerance(DType::F32))?;
        if let Some(shared_out) = &shared_out {
            check.close("the shared expert's output", shared_out, &of_shared, tolerance(dtype))?;
        }
        check.close("out", &out, &expected, tolerance(dtype))
    }
}
