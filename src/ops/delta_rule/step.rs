//! All that a gated delta net does between its two products, in one launch, for sequences that each decode one token.

use super::DeltaRule;
use crate::checker::{Checker, ensure};
use crate::ops::convolution::Convolution;
use crate::params::recurrent::{DeltaNetStepParams, MAX_STEP_HEADS, TokenRows};
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{Result, Tensor};

/// `silu(z) * norm(rule(convolution(x)))`, with the bits of the separate ops.
#[derive(Clone, Copy)]
pub struct DeltaNetStep<'a> {
    /// Its `qkv` is the convolution's input.
    pub rule: DeltaRule<'a>,
    /// As a [`Convolution`]'s weight.
    pub filter: &'a Tensor,
    /// `[tokens, value_width]`
    pub z: &'a Tensor,
    /// `[value_dim]`, of an RMSNorm of each head.
    pub norm_weight: &'a Tensor,
    /// That norm's epsilon.
    pub eps: f32,
}

impl DeltaNetStep<'_> {
    /// Whether [`run`](Self::run) takes these tokens. The separate ops take any.
    pub fn can_run(&self) -> bool {
        let is_one_kept_token =
            self.rule.spans.whole.runs.iter().all(|run| run.state >= 0 && (run.tokens, run.kept) == (1, 1));
        is_one_kept_token && self.z.device().gpu().is_some() && self.rule.heads.per_key() <= MAX_STEP_HEADS as usize
    }

    /// `history` and `memory` are as for the convolution and the rule. `out` is like `z`.
    pub fn run(self, history: &Tensor, memory: &Tensor, out: &Tensor) -> Result<()> {
        out.device().run(&FusedStep { args: self, history, memory, out })
    }
}

struct FusedStep<'a> {
    args: DeltaNetStep<'a>,
    history: &'a Tensor,
    memory: &'a Tensor,
    out: &'a Tensor,
}

impl Op for FusedStep<'_> {
    const NAME: &'static str = "delta_net_step";

    fn operands(&self) -> Operands<'_> {
        let DeltaNetStep { rule, filter, z, norm_weight, .. } = &self.args;
        let inputs = rule.operands().reads("filter", *filter).reads("z", *z).reads("norm_weight", *norm_weight);
        inputs.writes("history", self.history).writes("memory", self.memory).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let DeltaNetStep { rule: rule @ DeltaRule { heads, spans, .. }, filter, z, norm_weight, eps } = self.args;
        let (dtype, tokens) = rule.check(check)?;
        ensure!(check, self.args.can_run(), "these spans or heads need the separate ops");
        Convolution { x: rule.qkv, weight: filter, spans }.check(check)?;
        spans.check_states(check, "history", Some(self.history), [filter.shape()[1] - 1, heads.channels()])?;
        spans.check_states(check, "memory", Some(self.memory), [heads.value_heads, heads.key_dim * heads.value_dim])?;
        check.chunked_as("norm_weight", norm_weight, dtype, [heads.value_dim])?;
        check.not_negative("eps", eps)?;
        check.chunked_as("z", z, dtype, [tokens, heads.value_width()])?;
        check.chunked_as("out", self.out, dtype, [tokens, heads.value_width()])
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let DeltaNetStep { rule: rule @ DeltaRule { heads, spans, .. }, filter, z, norm_weight, eps } = self.args;
        let params = DeltaNetStepParams {
            problem: rule.problem(&spans.whole, heads.key_heads),
            z: TokenRows::of(z),
            out: TokenRows::of(self.out),
            filter: filter.pointer(),
            norm_weight: norm_weight.pointer(),
            history: self.history.pointer(),
            memory: self.memory.pointer(),
            width: filter.shape()[1] as i32,
            eps,
        };
        plan.moves_bytes(2 * self.out.len() * heads.key_dim * size_of::<f32>());
        plan.launch(plan.kernel_for(Self::NAME, z.dtype())?, [z.shape()[0], heads.key_heads, 1], params)
    }

    fn cpu(&self, _: &Host) -> Result<()> {
        unreachable!("the check refuses the CPU")
    }
}
