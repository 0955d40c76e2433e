//! Other views of the same memory. None of these copies, and none makes two indices name one element.

use super::{CHECK, Layout, Tensor, checked};
use crate::Result;
use crate::checker::ensure;

impl Tensor {
    /// The `length` indices from `start` along `axis`.
    pub fn narrow(&self, axis: usize, start: usize, length: usize) -> Result<Self> {
        let (whole, stride) = self.axis(axis)?;
        ensure!(CHECK, start <= whole && length <= whole - start, "{length} from {start} pass axis {axis} of {self:?}");
        let mut view = self.with_axis_replaced(axis, &[(length, stride)])?;
        // An empty view keeps an address that lies within the memory.
        if !view.is_empty() {
            view.address += start * stride * self.dtype.size();
        }
        Ok(view)
    }

    /// One index of `axis`, without that axis.
    pub fn select(&self, axis: usize, index: usize) -> Result<Self> {
        self.narrow(axis, index, 1)?.with_axis_replaced(axis, &[])
    }

    /// Swaps two axes.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        self.with_axis_replaced(first, &[self.axis(second)?])?.with_axis_replaced(second, &[self.axis(first)?])
    }

    /// Swaps the last two axes.
    pub fn t(&self) -> Result<Self> {
        let rank = self.shape().len();
        ensure!(CHECK, rank >= 2, "transposing needs two axes, but the tensor is {self:?}");
        self.transpose(rank - 2, rank - 1)
    }

    /// Splits `axis` in two, of which the inner has `inner` elements: `[tokens, heads * size]` into
    /// `[tokens, heads, size]`, for one. The tensor need not be contiguous.
    pub fn unflatten(&self, axis: usize, inner: usize) -> Result<Self> {
        let (length, stride) = self.axis(axis)?;
        ensure!(CHECK, inner > 0 && length.is_multiple_of(inner), "{inner} does not divide axis {axis} of {self:?}");
        self.with_axis_replaced(axis, &[(length / inner, stride.saturating_mul(inner)), (inner, stride)])
    }

    /// The same elements in another shape. The tensor must be contiguous.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let layout = checked(Layout::contiguous(shape), shape)?;
        ensure!(CHECK, self.is_contiguous() && layout.len() == self.len(), "cannot view {self:?} as {shape:?}");
        Ok(Self { layout, ..self.clone() })
    }

    /// With leading axes of length one, up to `rank` axes.
    pub(crate) fn with_rank(&self, rank: usize) -> Result<Self> {
        let leading = std::iter::repeat_n((1, 0), rank.saturating_sub(self.shape().len()));
        Ok(Self { layout: checked(Layout::new(leading.chain(self.layout.axes())), self.shape())?, ..self.clone() })
    }

    fn axis(&self, axis: usize) -> Result<(usize, usize)> {
        self.layout.axes().nth(axis).ok_or_else(|| CHECK.invalid(format!("{self:?} has no axis {axis}")))
    }

    fn with_axis_replaced(&self, axis: usize, by: &[(usize, usize)]) -> Result<Self> {
        let axes = self.layout.axes().take(axis).chain(by.iter().copied()).chain(self.layout.axes().skip(axis + 1));
        Ok(Self { layout: checked(Layout::new(axes), self.shape())?, ..self.clone() })
    }
}
