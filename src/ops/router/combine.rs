//! From the experts' rows back to tokens.

use std::iter::zip;

use rayon::prelude::*;

use super::{Assignment, Routing, finite};
use crate::checker::{Checker, ensure};
use crate::params::decoder::Chunks;
use crate::params::router::{CombineBackwardParams, CombineParams};
use crate::runtime::host::{Rows, dot};
use crate::runtime::maths::exp;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{Result, Tensor};

impl Routing {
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

    fn check_shared(&self, check: Checker, shared: Option<&Tensor>) -> Result<()> {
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
        let inputs = Operands::default().reads("the routing", &self.assignment.storage).reads("rows", self.rows);
        let inputs = inputs.reads("logits", self.routing.map(|routing| &routing.logits)).reads("shared", self.shared);
        inputs.reads_or_is("addend", self.addend, self.out).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        self.routing.map_or(Ok(()), |routing| routing.check_shared(check, self.shared))?;
        let of_tokens = [("shared", self.shared), ("addend", self.addend), ("out", Some(self.out))];
        self.assignment.check_rows(check, self.rows, &of_tokens)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let params = CombineParams {
            choices: self.routing.map_or_else(|| self.assignment.params(), Routing::params),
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
        let weights = self.routing.map_or_else(|| vec![1.0; pair_rows.len()], |routing| host.floats(&routing.weights));
        host.write_rows(self.out, |token, out| {
            out.fill(0.0);
            let mut add = |weight: f32, tensor, row| {
                zip(&mut *out, host.rows(tensor).get(row)).for_each(|(sum, value)| *sum += weight * value);
            };
            (token * chosen..(token + 1) * chosen)
                .for_each(|pair| add(weights[pair], self.rows, pair_rows[pair] as usize));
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
        let inputs = Operands::default().reads("the routing", &self.routing.logits).reads("gradient", self.gradient);
        inputs.writes("rows", self.rows).writes("shared", self.shared).writes("logit_gradient", self.logit_gradient)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let Self { routing, gradient, rows, shared, logit_gradient } = *self;
        routing.check_shared(check, shared)?;
        routing.assignment.check_rows(check, rows, &[("gradient", Some(gradient)), ("shared", shared)])?;
        check.is("logit_gradient", logit_gradient, rows.dtype(), routing.logits.shape())?;
        check.contiguous("logit_gradient", logit_gradient)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let params = CombineBackwardParams {
            choices: self.routing.params(),
            gradient: self.gradient.pointer(),
            rows: self.rows.pointer(),
            shared: Tensor::pointer_or_null(self.shared),
            logit_gradient: self.logit_gradient.pointer(),
            width: self.rows.shape()[1] as u32,
        };
        let kernel = plan.kernel_for(Self::NAME, self.rows.dtype())?;
        plan.launch(kernel, [self.routing.assignment.tokens.div_ceil(kernel.tile[0]), 1, 1], params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let Routing { router, logits, weights, assignment } = self.routing;
        let [experts, rows] = [&assignment.pair_experts, &assignment.pair_rows].map(|of| host.elements::<u32>(of));
        let (gradients, weights) = (host.floats(self.gradient), host.floats(weights));
        let width = self.rows.shape()[1];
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
            let slope = |(&row, &weight)| back_through(host.rows(self.rows), row as usize, weight);
            let slopes: Vec<_> = zip(rows, weights).map(slope).collect();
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
            out
        };
        let all: Vec<_> = (0..assignment.tokens).into_par_iter().flat_map_iter(of_token).collect();
        host.set_floats(self.logit_gradient, &all);
        Ok(())
    }
}
