//! How a tiled product's sums reach its output: at once, or in parts along k that a second kernel adds up.

use crate::params::matmul::{Epilogue, SplitSumParams};
use crate::runtime::Plan;
use crate::{DType, Result, Tensor};

/// A shorter split spends more on its partial sums than it saves. It is a multiple of every variant's step.
const MIN_SPLIT_DEPTH: usize = 256;

/// `out = scale * sums + bias + addend`
#[derive(Clone, Copy)]
pub struct Output<'a> {
    pub out: &'a Tensor,
    pub scale: f32,
    pub bias: Option<&'a Tensor>,
    pub addend: Option<&'a Tensor>,
}

/// How k is shared out among blocks.
#[derive(Clone, Copy)]
pub struct Splits {
    pub count: usize,
    pub depth: usize,
}

impl Splits {
    /// At least one, and at most `wanted`.
    pub fn new(k: usize, wanted: usize) -> Self {
        let depth = k.div_ceil(wanted.max(1)).max(1).next_multiple_of(MIN_SPLIT_DEPTH);
        Self { count: k.div_ceil(depth).max(1), depth }
    }
}

impl Output<'_> {
    /// `multiply` plans the product of operands of `dtype`, with the epilogue that it is given.
    pub fn plan(
        self,
        plan: &mut Plan,
        dtype: DType,
        splits: Splits,
        multiply: impl FnOnce(&mut Plan, Epilogue) -> Result<()>,
    ) -> Result<()> {
        if splits.count == 1 {
            return multiply(plan, self.epilogue()?);
        }
        let out = self.out.with_rank(3)?;
        let [batches, m, n] = [0, 1, 2].map(|axis| out.shape()[axis]);
        let partial_sums = plan.scratch(DType::F32, &[batches * splits.count, m, n])?;
        multiply(plan, Output { out: &partial_sums, scale: 1.0, bias: None, addend: None }.epilogue()?)?;
        let kernel = plan.kernel_for("split_sum", dtype)?;
        let params = SplitSumParams {
            partial_sums: partial_sums.pointer(),
            m: m as i32,
            n: n as i32,
            splits: splits.count as i32,
            epilogue: self.epilogue()?,
        };
        plan.moves([&partial_sums, self.out].into_iter().chain(self.addend));
        plan.launch(kernel, [(m * n).div_ceil(kernel.threads), batches, 1], params)
    }

    fn epilogue(self) -> Result<Epilogue> {
        let in_eights =
            |tensor: &Tensor| tensor.has_rows_aligned_to(16) && tensor.shape().last().is_some_and(|n| n % 8 == 0);
        let aligned = [Some(self.out), self.bias, self.addend].into_iter().flatten().all(in_eights);
        let (out, addend) = (self.out.with_rank(3)?, self.addend.unwrap_or(self.out).with_rank(3)?);
        Ok(Epilogue {
            out: out.pointer(),
            bias: Tensor::pointer_or_null(self.bias),
            addend: Tensor::pointer_or_null(self.addend),
            out_batch_stride: out.step(0),
            addend_batch_stride: addend.step(0),
            out_stride: out.step(1) as i32,
            addend_stride: addend.step(1) as i32,
            scale: self.scale,
            out_is_f32: (out.dtype() == DType::F32).into(),
            aligned: aligned.into(),
        })
    }
}
