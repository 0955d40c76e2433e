//! The delta rule's launches. Decoding takes one, a prompt two, and the backward pass four for each slab of heads.

use std::ptr::null_mut;

use super::{Backward, DeltaRule, Forward};
use crate::ops::spans::Runs;
use crate::params::recurrent::{
    ChunkTerms, DeltaGradientParams, DeltaParams, DeltaProblem, DeltaWeightParams, FLOAT_BF16, FLOAT_F16, FLOAT_F32,
    ScanTrace, TokenRows,
};
use crate::runtime::Plan;
use crate::{DType, Result, Tensor};

const SCAN: &str = "delta_rule_scan";

pub(super) fn forward(op: &Forward, plan: &mut Plan) -> Result<()> {
    let (rule, spans, key_heads) = (op.rule, op.rule.spans, op.rule.heads.key_heads);
    let (memory, out) = (Tensor::pointer_or_null(op.memory), TokenRows::of(op.out));
    let chunked = DeltaParams { memory, out, ..rule.with_terms(plan, key_heads)? };
    rule.prepare(plan, key_heads, chunked)?;
    plan.multiplies(&[3, op.out.len(), rule.heads.key_dim]);
    rule.along_runs(plan, SCAN, &spans.chunked, key_heads, chunked)?;
    // Draft tokens go on from the state that the chunks left.
    let stepped = DeltaParams { problem: rule.problem(&spans.stepped, key_heads), ..chunked };
    rule.along_runs(plan, "delta_rule_step", &spans.stepped, key_heads, stepped)
}

pub(super) fn backward(op: &Backward, plan: &mut Plan) -> Result<()> {
    let (rule, heads, runs, slab) = (op.rule, op.rule.heads, &op.rule.spans.chunked, op.rule.slab(plan)?);
    let (mut common, chunks) = (rule.with_terms(plan, slab)?, runs.chunks.len());
    let (forward, backward) = (rule.trace(plan, slab)?, rule.trace(plan, slab)?);
    let weight_sums = plan.scratch(DType::F32, &[chunks, 2, heads.value_heads])?.pointer();
    let [out_gradient, qkv_gradient, gates_gradient] =
        [op.out_gradient, op.gradients.qkv, op.gradients.gates].map(TokenRows::of);
    for first in (0..heads.key_heads).step_by(slab) {
        common.problem.first_key_head = first as i32;
        let (problem, key_heads) = (common.problem, slab.min(heads.key_heads - first));
        rule.prepare(plan, key_heads, common)?;
        rule.along_runs(plan, SCAN, runs, key_heads, DeltaParams { trace: forward, ..common })?;
        let params = DeltaParams { trace: backward, out: out_gradient, qkv_gradient, ..common };
        rule.along_runs(plan, "delta_rule_scan_backward", runs, key_heads, params)?;
        let params =
            DeltaGradientParams { problem, forward, backward, out_gradient, qkv_gradient, gates_gradient, weight_sums };
        plan.launch(plan.kernel("delta_rule_gradients")?, [chunks, key_heads, 1], params)?;
    }

    let Some((a_log, dt_bias)) = op.gradients.weights else { return Ok(()) };
    let kernel = plan.kernel("delta_rule_weight_gradients")?;
    let params = DeltaWeightParams {
        weight_sums,
        a_log_gradient: a_log.pointer(),
        dt_bias_gradient: dt_bias.pointer(),
        type_: common.problem.type_,
        chunks: chunks as i32,
        value_heads: common.problem.value_heads,
    };
    plan.launch(kernel, [heads.value_heads.div_ceil(kernel.threads), 2, 1], params)
}

impl DeltaRule<'_> {
    /// How many key heads go through the backward pass together. Once they fill the device, more would only take more
    /// memory.
    fn slab(self, plan: &Plan) -> Result<usize> {
        let blocks_per_key = self.heads.per_key() * self.heads.value_dim.div_ceil(plan.kernel(SCAN)?.tile[1]);
        let enough = (2 * plan.compute_units()).div_ceil(blocks_per_key).max(1);
        Ok(self.heads.key_heads.div_ceil(self.heads.key_heads.div_ceil(enough)))
    }

    pub(super) fn problem(self, runs: &Runs, slab: usize) -> DeltaProblem {
        let (runs, chunks) = self.spans.tables(runs);
        let float_type = match self.qkv.dtype() {
            DType::BF16 => FLOAT_BF16,
            DType::F16 => FLOAT_F16,
            _ => FLOAT_F32,
        };
        DeltaProblem {
            runs,
            chunks,
            qkv: TokenRows::of(self.qkv),
            gates: TokenRows::of(self.gates),
            a_log: self.a_log.pointer(),
            dt_bias: self.dt_bias.pointer(),
            type_: float_type as i32,
            key_heads: self.heads.key_heads as i32,
            value_heads: self.heads.value_heads as i32,
            key_dim: self.heads.key_dim as i32,
            value_dim: self.heads.value_dim as i32,
            first_key_head: 0,
            slab_heads: (slab * self.heads.per_key()) as i32,
        }
    }

    /// The arguments that all kernels of the chunked form share, with scratch memory for a slab's terms.
    fn with_terms(self, plan: &mut Plan, slab: usize) -> Result<DeltaParams> {
        let shape = [self.spans.chunked.chunks.len(), slab * self.heads.per_key(), size_of::<ChunkTerms>()];
        Ok(DeltaParams {
            problem: self.problem(&self.spans.chunked, slab),
            terms: plan.scratch(DType::U8, &shape)?.pointer(),
            memory: null_mut(),
            out: TokenRows::of(None),
            qkv_gradient: TokenRows::of(None),
            trace: ScanTrace { states: null_mut(), corrections: null_mut() },
        })
    }

    fn trace(self, plan: &mut Plan, slab: usize) -> Result<ScanTrace> {
        let (columns, chunks) = (slab * self.heads.per_key() * self.heads.value_dim, self.spans.chunked.chunks.len());
        Ok(ScanTrace {
            states: plan.scratch(DType::F32, &[chunks, columns, self.heads.key_dim])?.pointer(),
            corrections: plan.scratch(DType::F32, &[self.qkv.shape()[0], columns])?.pointer(),
        })
    }

    fn prepare(self, plan: &mut Plan, key_heads: usize, params: DeltaParams) -> Result<()> {
        let (kernel, chunks) = (plan.kernel("delta_rule_prepare")?, self.spans.chunked.chunks.len());
        plan.launch(kernel, [chunks, key_heads, self.heads.per_key().div_ceil(kernel.tile[1])], params)
    }

    /// Launches a kernel whose blocks each take some columns of one head through one run.
    fn along_runs(self, plan: &mut Plan, name: &str, runs: &Runs, key_heads: usize, params: DeltaParams) -> Result<()> {
        let kernel = plan.kernel(name)?;
        let slices = self.heads.value_dim.div_ceil(kernel.tile[1]);
        plan.launch(kernel, [runs.runs.len(), slices, key_heads * self.heads.per_key()], params)
    }
}
