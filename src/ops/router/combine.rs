//! From the experts' rows back to tokens.

use std::iter::zip;

use rayon::prelude::*;

use super::{Assignment, Routing, finite};
use crate::checker::{Checker, ensure};
use crate::params::decoder::Chunks;
use crate::params::router::{CombineBackwardParams, CombineParams, ExpertOutputs, ScaleGradientParams};
use crate::runtime::host::{Rows, dot};
use crate::runtime::maths::{add, exp};
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

impl Routing {
    /// Multiplies each expert's weight by its entry in `scales`, which is `[experts]` of the rows' type. The backward pass
    /// adds to their `gradient`.
    pub fn with_scales(self, scales: &Tensor, gradient: Option<&Tensor>) -> Self {
        Self { scales: Some(scales.clone()), scale_gradient: gradient.cloned(), ..self }
    }

    /// Adds to each row its expert's row of `biases`, before it is weighted. Their gradient is that of the rows,
    /// [added up by expert](Assignment::add_by_expert).
    pub fn with_biases(self, biases: &Tensor) -> Self {
        Self { biases: Some(biases.clone()), ..self }
    }

    /// `out[t] = sum(weight * rows[row]) + sigmoid(gate) * shared[t] + addend[t]`, over the token's rows, summed in f32.
    ///
    /// All are contiguous and of one float type. `shared` is given if the router has a shared expert. `addend` may be `out`.
    pub fn combine(&self, rows: &Tensor, shared: Option<&Tensor>, addend: Option<&Tensor>, out: &Tensor) -> Result<()> {
        out.device().run(&Combine { assignment: &self.assignment, routing: Some(self), rows, shared, addend, out })
    }

    /// Given the gradient of [`combine`](Self::combine)'s output, overwrites `rows` and `shared` with theirs, and writes
    /// the logits' gradient in the same type.
    pub fn combine_backward(
        &self,
        gradient: &Tensor,
        rows: &Tensor,
        shared: Option<&Tensor>,
        logit_gradient: &Tensor,
    ) -> Result<()> {
        rows.device().run(&Backward { routing: self, gradient, rows, shared, logit_gradient })
    }

    fn operands_of_combine(&self) -> Operands<'_> {
        let inputs = Operands::default().reads("logits", &self.logits);
        inputs.reads("the scales", self.scales.as_ref()).reads("the biases", self.biases.as_ref())
    }

    fn outputs(routing: Option<&Self>) -> ExpertOutputs {
        ExpertOutputs {
            scales: Tensor::pointer_or_null(routing.and_then(|routing| routing.scales.as_ref())),
            biases: Tensor::pointer_or_null(routing.and_then(|routing| routing.biases.as_ref())),
        }
    }

    fn scales_on_cpu(&self, host: &Host) -> Vec<f32> {
        self.scales.as_ref().map_or_else(|| vec![1.0; self.router.experts], |scales| host.floats(scales))
    }

    /// `rows` has been checked.
    fn check_for(&self, check: Checker, rows: &Tensor, shared: Option<&Tensor>) -> Result<()> {
        for (name, tensor) in [("the scales", &self.scales), ("the scales' gradient", &self.scale_gradient)] {
            tensor.iter().try_for_each(|tensor| check.one_per_row(name, tensor, rows.dtype(), self.router.experts))?;
        }
        if let Some(biases) = &self.biases {
            check.chunked_as("the biases", biases, rows.dtype(), [self.router.experts, rows.shape()[1]])?;
            check.contiguous("the biases", biases)?;
        }
        let wanted =
            if self.router.shared { "must be given, since the router has" } else { "is given, but the router lacks" };
        ensure!(check, shared.is_some() == self.router.shared, "shared {wanted} a shared expert");
        Ok(())
    }

    fn gate(&self, logits: &[f32]) -> f32 {
        1.0 / (1.0 + exp(-logits[self.router.experts]))
    }
}

impl Assignment {
    /// `out[t] = sum(rows[row]) + addend[t]`: the backward pass of [`spread`](Self::spread). The tensors are as for
    /// [`Routing::combine`].
    pub fn sum(&self, rows: &Tensor, addend: Option<&Tensor>, out: &Tensor) -> Result<()> {
        out.device().run(&Combine { assignment: self, routing: None, rows, shared: None, addend, out })
    }

    /// Checks `rows`, and the tensors that have a row like those for each token.
    fn check_rows(&self, check: Checker, rows: &Tensor, of_tokens: &[(&str, Option<&Tensor>)]) -> Result<()> {
        let [_, width] = check.chunked("rows", rows)?;
        check.is("rows", rows, rows.dtype(), &[self.rows(), width])?;
        check.contiguous("rows", rows)?;
        of_tokens.iter().try_for_each(|&(name, tensor)| {
            check.chunked_as(name, tensor, rows.dtype(), [self.tokens, width])?;
            tensor.map_or(Ok(()), |tensor| check.contiguous(name, tensor))
        })
    }
}

struct Combine<'a> {
    assignment: &'a Assignment,
    /// Without it, every weight is one.
    routing: Option<&'a Routing>,
    rows: &'a Tensor,
    shared: Option<&'a Tensor>,
    addend: Option<&'a Tensor>,
    out: &'a Tensor,
}

impl Op for Combine<'_> {
    const NAME: &'static str = "combine_experts";

    fn operands(&self) -> Operands<'_> {
        let inputs = self.routing.map_or_else(Operands::default, Routing::operands_of_combine);
        let inputs =
            inputs.reads("the routing", &self.assignment.storage).reads("rows", self.rows).reads("shared", self.shared);
        inputs.reads_or_is("addend", self.addend, self.out).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let of_tokens = [("shared", self.shared), ("addend", self.addend), ("out", Some(self.out))];
        self.assignment.check_rows(check, self.rows, &of_tokens)?;
        self.routing.map_or(Ok(()), |routing| routing.check_for(check, self.rows, self.shared))
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let params = CombineParams {
            choices: self.routing.map_or_else(|| self.assignment.params(), Routing::params),
            outputs: Routing::outputs(self.routing),
            rows: self.rows.pointer(),
            shared: Tensor::pointer_or_null(self.shared),
            addend: Tensor::pointer_or_null(self.addend),
            out: self.out.pointer(),
            width: self.out.shape()[1] as u32,
        };
        let kernel = plan.kernel_for(Self::NAME, self.out.dtype())?;
        plan.moves([self.rows, self.out]);
        plan.launch(kernel, Chunks::of(self.out).blocks(kernel), params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let (pair_rows, chosen) = (host.elements::<u32>(&self.assignment.pair_rows), self.assignment.chosen);
        let experts = host.elements::<u32>(&self.assignment.pair_experts);
        let scaled_weights = |routing: &Routing| {
            let scales = routing.scales_on_cpu(host);
            zip(host.floats(&routing.weights), &experts).map(|(weight, &of)| weight * scales[of as usize]).collect()
        };
        let weights: Vec<_> = self.routing.map_or_else(|| vec![1.0; pair_rows.len()], scaled_weights);
        host.write_rows(self.out, |token, out| {
            out.fill(0.0);
            let mut add = |weight: f32, tensor, row| {
                zip(&mut *out, host.rows(tensor).get(row)).for_each(|(sum, value)| *sum += weight * value);
            };
            for pair in token * chosen..(token + 1) * chosen {
                add(weights[pair], self.rows, pair_rows[pair] as usize);
                if let Some(biases) = self.routing.and_then(|routing| routing.biases.as_ref()) {
                    add(weights[pair], biases, experts[pair] as usize);
                }
            }
            if let Some((routing, shared)) = self.routing.zip(self.shared) {
                add(routing.gate(&host.rows(&routing.logits).get(token)), shared, token);
            }
            if let Some(addend) = self.addend {
                add(1.0, addend, token);
            }
        });
        Ok(())
    }
}

struct Backward<'a> {
    routing: &'a Routing,
    gradient: &'a Tensor,
    rows: &'a Tensor,
    shared: Option<&'a Tensor>,
    logit_gradient: &'a Tensor,
}

impl Op for Backward<'_> {
    const NAME: &'static str = "combine_experts_backward";

    fn operands(&self) -> Operands<'_> {
        let inputs = self.routing.operands_of_combine().reads("gradient", self.gradient);
        let inputs = inputs.writes("the scales' gradient", self.routing.scale_gradient.as_ref());
        inputs.writes("rows", self.rows).writes("shared", self.shared).writes("logit_gradient", self.logit_gradient)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let Self { routing, gradient, rows, shared, logit_gradient } = *self;
        routing.assignment.check_rows(check, rows, &[("gradient", Some(gradient)), ("shared", shared)])?;
        routing.check_for(check, rows, shared)?;
        check.is("logit_gradient", logit_gradient, rows.dtype(), routing.logits.shape())?;
        check.contiguous("logit_gradient", logit_gradient)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let Routing { assignment, scale_gradient, .. } = self.routing;
        let terms = scale_gradient.as_ref().map(|_| plan.scratch(DType::F32, &[assignment.rows()])).transpose()?;
        let params = CombineBackwardParams {
            choices: self.routing.params(),
            outputs: Routing::outputs(Some(self.routing)),
            scale_terms: Tensor::pointer_or_null(terms.as_ref()),
            gradient: self.gradient.pointer(),
            rows: self.rows.pointer(),
            shared: Tensor::pointer_or_null(self.shared),
            logit_gradient: self.logit_gradient.pointer(),
            width: self.rows.shape()[1] as u32,
        };
        let kernel = plan.kernel_for(Self::NAME, self.rows.dtype())?;
        plan.launch(kernel, [assignment.tokens.div_ceil(kernel.tile[0]), 1, 1], params)?;
        let Some(gradient) = scale_gradient else { return Ok(()) };
        let params = ScaleGradientParams {
            offsets: assignment.offsets.pointer(),
            scale_terms: params.scale_terms,
            gradient: gradient.pointer(),
            expert_count: assignment.experts as u32,
        };
        let kernel = plan.kernel_for("expert_scale_gradient", gradient.dtype())?;
        plan.launch(kernel, [assignment.experts.div_ceil(kernel.tile[0]), 1, 1], params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let Routing { router, logits, weights, assignment, scale_gradient, biases, .. } = self.routing;
        let [experts, rows] = [&assignment.pair_experts, &assignment.pair_rows].map(|of| host.elements::<u32>(of));
        let (gradients, weights) = (host.floats(self.gradient), host.floats(weights));
        let (width, scales) = (self.rows.shape()[1], self.routing.scales_on_cpu(host));
        let of_token = |token: usize| {
            let (gradient, logits) = (&gradients[token * width..][..width], host.rows(logits).get(token));
            let back_through = |matrix: Rows, row: usize, weight: f32| {
                if width == 0 {
                    return 0.0;
                }
                let slope = dot(gradient, &matrix.get(row));
                // SAFETY: a row belongs to one token, and each token goes to one task.
                unsafe { matrix.write(row, &Vec::from_iter(gradient.iter().map(|value| weight * value))) };
                slope
            };
            let pairs = token * router.chosen..(token + 1) * router.chosen;
            let (experts, rows, weights) = (&experts[pairs.clone()], &rows[pairs.clone()], &weights[pairs]);
            let unscaled = |choice: usize| {
                let expert = experts[choice] as usize;
                let of_bias =
                    biases.as_ref().filter(|_| width > 0).map(|all| dot(gradient, &host.rows(all).get(expert)));
                back_through(host.rows(self.rows), rows[choice] as usize, weights[choice] * scales[expert])
                    + of_bias.unwrap_or(0.0)
            };
            let unscaled: Vec<_> = (0..router.chosen).map(unscaled).collect();
            let slopes: Vec<_> =
                zip(&unscaled, experts).map(|(slope, &expert)| slope * scales[expert as usize]).collect();
            let mean = dot(weights, &slopes);
            let factor = if router.normalise { 0.0 } else { -mean * weights[0] };
            let largest = finite(logits[experts[0] as usize]);
            let mut out: Vec<_> = logits.iter().map(|&logit| factor * exp(finite(logit) - largest)).collect();
            for (&expert, (weight, slope)) in zip(experts, zip(weights, slopes)) {
                out[expert as usize] = weight * (slope - mean);
            }
            if let Some(shared) = self.shared {
                let gate = self.routing.gate(&logits);
                out[router.experts] = back_through(host.rows(shared), token, gate) * gate * (1.0 - gate);
            }
            (out, unscaled)
        };
        let (of_logits, unscaled): (Vec<_>, Vec<_>) = (0..assignment.tokens).into_par_iter().map(of_token).unzip();
        host.set_floats(self.logit_gradient, &of_logits.concat());
        if let Some(gradient) = scale_gradient {
            let mut sums = vec![0.0; router.experts];
            for (&expert, (weight, slope)) in zip(&experts, zip(&weights, unscaled.concat())) {
                sums[expert as usize] += weight * slope;
            }
            add(&mut sums, &host.floats(gradient));
            host.set_floats(gradient, &sums);
        }
        Ok(())
    }
}
