//! Tokens' choices in the order in which experts compute them.

use crate::ops::embedding::Embedding;
use crate::runtime::Host;
use crate::{DType, Device, Matmul, Result, Tensor};

/// A row for each pair of a token and one of its experts, sorted by expert and then by token.
///
/// A clone is another view of the same memory.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub(crate) tokens: usize,
    pub(crate) chosen: usize,
    pub(crate) experts: usize,
    /// The rest are `u32` views of this, so that one copy moves them all.
    pub(crate) storage: Tensor,
    /// Where each expert's rows start, and the last one's end.
    pub(crate) offsets: Tensor,
    pub(crate) row_tokens: Tensor,
    pub(crate) row_experts: Tensor,
    /// Both are by token and then by choice.
    pub(crate) pair_experts: Tensor,
    pub(crate) pair_rows: Tensor,
}

impl Assignment {
    pub(super) fn empty(device: &Device, tokens: usize, chosen: usize, experts: usize) -> Result<Self> {
        let rows = tokens * chosen;
        let storage = Tensor::empty(device, DType::U32, &[4 * rows + experts + 1])?;
        let part = |index: usize| storage.narrow(0, index * rows, rows);
        Ok(Self {
            tokens,
            chosen,
            experts,
            row_tokens: part(0)?,
            row_experts: part(1)?,
            pair_experts: part(2)?,
            pair_rows: part(3)?,
            offsets: storage.narrow(0, 4 * rows, experts + 1)?,
            storage,
        })
    }

    /// Sets everything from the pairs' experts. The caller is the op that writes `storage`, and holds the device lock.
    pub(super) fn sort(&self, pair_experts: &[u32], host: &Host) {
        let mut pairs: Vec<_> = (0..pair_experts.len() as u32).collect();
        pairs.sort_by_key(|&pair| pair_experts[pair as usize]);
        let mut pair_rows = vec![0u32; pairs.len()];
        pairs.iter().zip(0..).for_each(|(&pair, row)| pair_rows[pair as usize] = row);
        let row_tokens: Vec<_> = pairs.iter().map(|pair| pair / self.chosen as u32).collect();
        let row_experts: Vec<_> = pairs.iter().map(|&pair| pair_experts[pair as usize]).collect();
        let start = |expert| row_experts.partition_point(|&other| other < expert) as u32;
        host.set_elements(&self.offsets, &Vec::from_iter((0..=self.experts as u32).map(start)));
        host.set_elements(&self.row_tokens, &row_tokens);
        host.set_elements(&self.row_experts, &row_experts);
        host.set_elements(&self.pair_experts, pair_experts);
        host.set_elements(&self.pair_rows, &pair_rows);
    }

    /// The number of tokens times the experts that each has.
    pub fn rows(&self) -> usize {
        self.tokens * self.chosen
    }

    /// A copy on another device, once the work queued so far has finished.
    pub fn copy_to(&self, device: &Device) -> Result<Self> {
        let (copy, mut bytes) =
            (Self::empty(device, self.tokens, self.chosen, self.experts)?, vec![0; self.storage.bytes()]);
        self.storage.read_bytes(&mut bytes)?;
        copy.storage.write_bytes(&bytes)?;
        Ok(copy)
    }

    /// Copies each token's row of `input` to its rows of `out`.
    pub fn spread(&self, input: &Tensor, out: &Tensor) -> Result<()> {
        Embedding::new(input, &self.row_tokens).run(out)
    }

    /// Adds each of the rows to its expert's row of `sums`, which makes the gradient of the experts' biases.
    pub fn add_by_expert(&self, rows: &Tensor, sums: &Tensor) -> Result<()> {
        Embedding::new(sums, &self.row_experts).backward(rows, sums)
    }

    /// The product with a group of these rows for each expert, in either of the ways of [`Matmul::grouped`].
    pub fn grouped<'a>(&'a self, product: Matmul<'a>) -> Matmul<'a> {
        self.grouped_by(product, &self.offsets)
    }

    /// The same for some of the experts, whose part of the offsets is given.
    pub(crate) fn grouped_by<'a>(&self, product: Matmul<'a>, offsets: &'a Tensor) -> Matmul<'a> {
        // A token's experts all differ.
        product.grouped(offsets).longest_group(self.tokens)
    }
}
