//! RoPE's kernels, which also do the norms of heads that some models put before it.

use std::ptr::null_mut;

use super::cpu;
use crate::catalog::Kernel;
use crate::checker::{Checker, ensure};
use crate::ops::column_sum;
use crate::params::decoder::{Heads, Matrix, RopeParams};
use crate::runtime::rowwise::CHUNK;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// A lane holds two chunks of a head, and a head has at most the 32 lanes of a wave.
const LANE_ELEMENTS: usize = 2 * CHUNK;
pub(super) const MAX_HEAD_SIZE: usize = 32 * LANE_ELEMENTS;
/// Kernels number the lanes of all heads in 32 bits.
const MAX_HEADS: usize = 1 << 26;

/// Rotates queries and keys, `[tokens, query heads + key heads, head size]`, by their positions.
///
/// As in transformers, elements `i` and `i + rotated / 2` of a head are rotated as a pair, and those from `rotated` on
/// pass through. `rotated` and the head size are multiples of 16, up to 512.
#[derive(Clone, Copy, Debug)]
pub struct NormedRope<'a> {
    /// `[positions, rotated]` in f32. A row is `rotated / 2` cosines and then as many sines. With no columns, the op is
    /// only the norms.
    pub table: &'a Tensor,
    /// `[tokens]` in `u32`. A position past the table is clamped to its last row.
    pub positions: &'a Tensor,
    /// How many of the heads are queries; they come first.
    pub query_heads: usize,
    /// The `[head size]` weights of an RMSNorm of each query and of each key, which comes before the rotation.
    pub norms: Option<(&'a Tensor, &'a Tensor)>,
    /// Is added to their weights.
    pub norm_offset: f32,
    /// The norms' epsilon.
    pub eps: f32,
}

impl<'a> NormedRope<'a> {
    /// `out` may be the same view as `x`.
    pub fn forward(&self, x: &Tensor, out: &Tensor) -> Result<()> {
        out.device().run(&Forward { rope: *self, x, out })
    }

    /// Turns `gradient` from that of the output into that of `x`, and adds to the norms' gradients. Without norms, `x`
    /// is ignored.
    pub fn backward(&self, x: &Tensor, gradient: &Tensor, norm_gradients: Option<(&Tensor, &Tensor)>) -> Result<()> {
        gradient.device().run(&Backward {
            rope: *self,
            x: self.norms.map(|_| x),
            out_gradient: gradient,
            gradient,
            norm_gradients,
        })
    }

    pub(in crate::ops) fn adding_to(self, operands: Operands<'a>) -> Operands<'a> {
        let (query_norm, key_norm) = self.norms.unzip();
        let operands = operands.reads("table", self.table).reads("positions", self.positions);
        operands.reads("the query norm", query_norm).reads("the key norm", key_norm)
    }

    pub(in crate::ops) fn check(self, check: Checker, name: &str, written: &Tensor, x: Option<&Tensor>) -> Result<()> {
        let (dtype, [tokens, heads, size]) = (written.dtype(), check.chunked(name, written)?);
        check.chunked_as("x", x, dtype, [tokens, heads, size])?;
        check.one_per_row("positions", self.positions, DType::U32, tokens)?;
        check.dtype("table", self.table, &[DType::F32])?;
        let [rows, rotated] = check.chunked("table", self.table)?;
        ensure!(check, rows > 0, "table is empty: {:?}", self.table);
        ensure!(
            check,
            size.is_multiple_of(LANE_ELEMENTS) && rotated.is_multiple_of(LANE_ELEMENTS),
            "the head size ({size}) and the table's width ({rotated}) must be multiples of {LANE_ELEMENTS}"
        );
        ensure!(check, rotated <= size, "the table turns {rotated} elements, but a head has {size}");
        ensure!(check, self.query_heads <= heads, "query_heads is {}, but {name} has {heads} heads", self.query_heads);
        check.at_most("the head size", size, MAX_HEAD_SIZE)?;
        check.at_most("the number of heads of all tokens", tokens * heads, MAX_HEADS)?;
        let Some((query_norm, key_norm)) = self.norms else { return Ok(()) };
        check.chunked_as("the query norm", query_norm, dtype, [size])?;
        check.chunked_as("the key norm", key_norm, dtype, [size])?;
        check.not_negative("eps", self.eps)
    }

    /// The kernel's arguments, and its blocks for queries and for keys.
    pub(in crate::ops) fn params(self, kernel: &Kernel, x: &Tensor, out: &Tensor) -> (RopeParams, [usize; 2]) {
        let [tokens, heads, size] = [0, 1, 2].map(|axis| out.shape()[axis]);
        let (key_heads, lanes) = (heads - self.query_heads, (size / LANE_ELEMENTS).next_power_of_two());
        let blocks = [self.query_heads, key_heads].map(|heads| (tokens * heads * lanes).div_ceil(kernel.tile[0]));
        let (query_norm, key_norm) = self.norms.unzip();
        let params = RopeParams {
            x: Heads::of(x),
            out: Heads::of(out),
            table: Matrix::of(self.table),
            positions: self.positions.pointer(),
            query_norm: Tensor::pointer_or_null(query_norm),
            key_norm: Tensor::pointer_or_null(key_norm),
            block_sums: null_mut(),
            tokens: tokens as u32,
            query_heads: self.query_heads as u32,
            key_heads: key_heads as u32,
            last_position: self.table.shape()[0] as u32 - 1,
            head_size: size as i32,
            rotated: self.table.shape()[1] as i32,
            head_lanes_log2: lanes.ilog2() as i32,
            query_blocks: blocks[0] as i32,
            norm_offset: self.norm_offset,
            eps: self.eps,
        };
        (params, blocks)
    }
}

pub(super) struct Forward<'a> {
    pub rope: NormedRope<'a>,
    pub x: &'a Tensor,
    pub out: &'a Tensor,
}

impl Op for Forward<'_> {
    const NAME: &'static str = "rope";

    fn operands(&self) -> Operands<'_> {
        self.rope.adding_to(Operands::default()).reads_or_is("x", self.x, self.out).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        self.rope.check(check, "out", self.out, Some(self.x))
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let kernel = plan.kernel_for(Self::NAME, self.out.dtype())?;
        let (params, [query_blocks, key_blocks]) = self.rope.params(kernel, self.x, self.out);
        plan.moves([self.x, self.out]);
        plan.launch(kernel, [query_blocks + key_blocks, 1, 1], params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        cpu::forward(self, host);
        Ok(())
    }
}

pub(super) struct Backward<'a> {
    pub rope: NormedRope<'a>,
    /// Present if the norms are.
    pub x: Option<&'a Tensor>,
    /// With norms, this is `gradient` itself.
    pub out_gradient: &'a Tensor,
    /// Gets the gradient of `x`.
    pub gradient: &'a Tensor,
    pub norm_gradients: Option<(&'a Tensor, &'a Tensor)>,
}

impl Op for Backward<'_> {
    const NAME: &'static str = "rope_backward";

    fn operands(&self) -> Operands<'_> {
        let (of_query_norm, of_key_norm) = self.norm_gradients.unzip();
        let operands = self.rope.adding_to(Operands::default()).reads("x", self.x);
        let operands =
            operands.reads_or_is("out_gradient", self.out_gradient, self.gradient).writes("x_gradient", self.gradient);
        operands.writes("the query norm's gradient", of_query_norm).writes("the key norm's gradient", of_key_norm)
    }

    fn check(&self, check: Checker) -> Result<()> {
        self.rope.check(check, "x_gradient", self.gradient, self.x)?;
        check.is("out_gradient", self.out_gradient, self.gradient.dtype(), self.gradient.shape())?;
        check.chunked::<3>("out_gradient", self.out_gradient)?;
        let Some((of_query_norm, of_key_norm)) = self.norm_gradients else { return Ok(()) };
        ensure!(check, self.rope.norms.is_some(), "there are norm_gradients, but no norms");
        let (dtype, size) = (self.gradient.dtype(), self.gradient.shape()[2]);
        check.chunked_as("the query norm's gradient", of_query_norm, dtype, [size])?;
        check.chunked_as("the key norm's gradient", of_key_norm, dtype, [size])
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let kernel = plan.kernel_for(Self::NAME, self.gradient.dtype())?;
        let (params, [query_blocks, key_blocks]) =
            self.rope.params(kernel, self.x.unwrap_or(self.out_gradient), self.gradient);
        let blocks = query_blocks + key_blocks;
        plan.moves([self.out_gradient, self.gradient].into_iter().chain(self.x));
        let Some((of_query_norm, of_key_norm)) = self.norm_gradients else {
            return plan.launch(kernel, [blocks, 1, 1], params);
        };
        let sums = plan.scratch(DType::F32, &[blocks, of_query_norm.len()])?;
        plan.launch(kernel, [blocks, 1, 1], RopeParams { block_sums: sums.pointer(), ..params })?;
        column_sum::plan_sums(plan, &sums.narrow(0, 0, query_blocks)?, None, of_query_norm)?;
        column_sum::plan_sums(plan, &sums.narrow(0, query_blocks, key_blocks)?, None, of_key_norm)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        cpu::backward(self, host);
        Ok(())
    }
}
