//! The code shared by the ops that walk along rows, a chunk of eight columns at a time: the host's side of
//! `hip/rowwise.h`.

use super::Plan;
use crate::catalog::Kernel;
use crate::checker::{Checker, ensure};
use crate::params::decoder::{CHUNK_COLUMNS, Chunks, Heads, Matrix};
use crate::{DType, Result, Tensor};

pub const CHUNK: usize = CHUNK_COLUMNS as usize;
/// These limits let a grid have a block for each row, and let a `u32` number every chunk.
pub const MAX_ROWS: usize = 1 << 22;
const MAX_WIDTH: usize = 1 << 21;
const MAX_ELEMENTS: usize = 1 << 34;

impl Checker {
    /// The shape of a float tensor whose rows can be read in chunks.
    pub fn chunked<const RANK: usize>(self, name: &str, tensor: &Tensor) -> Result<[usize; RANK]> {
        let shape = self.rank::<RANK>(name, tensor)?;
        let width = shape[RANK - 1];
        self.dtype(name, tensor, &DType::FLOATS)?;
        self.dense_rows(name, tensor)?;
        ensure!(self, width.is_multiple_of(CHUNK), "the width of {name} must be a multiple of {CHUNK}, but is {width}");
        ensure!(
            self,
            tensor.is_empty() || tensor.has_rows_aligned_to(16),
            "each row of {name} must start on a multiple of 16 bytes, but it is {tensor:?} at {:p}",
            tensor.as_ptr()
        );
        self.at_most("a row's width", width, MAX_WIDTH)?;
        self.at_most("the number of rows", shape[0], MAX_ROWS)?;
        self.at_most("the number of elements", tensor.len(), MAX_ELEMENTS)?;
        Ok(shape)
    }

    /// The same, for a tensor whose type and shape follow from other arguments.
    pub fn chunked_as<'a, const RANK: usize>(
        self,
        name: &str,
        tensor: impl Into<Option<&'a Tensor>>,
        dtype: DType,
        shape: [usize; RANK],
    ) -> Result<()> {
        let Some(tensor) = tensor.into() else { return Ok(()) };
        self.is(name, tensor, dtype, &shape)?;
        self.chunked::<RANK>(name, tensor).map(drop)
    }

    /// A contiguous vector with one element for each row.
    pub fn one_per_row(self, name: &str, tensor: &Tensor, dtype: DType, rows: usize) -> Result<()> {
        self.is(name, tensor, dtype, &[rows])?;
        self.contiguous(name, tensor)
    }

    pub fn not_negative(self, name: &str, value: f32) -> Result<()> {
        ensure!(self, value.is_finite() && value >= 0.0, "{name} must be finite and not negative, but is {value}");
        Ok(())
    }

    /// An option that is not set passes.
    pub fn positive(self, name: &str, value: impl Into<Option<f32>>) -> Result<()> {
        let Some(value) = value.into() else { return Ok(()) };
        ensure!(self, value.is_normal() && value > 0.0, "{name} must be finite and positive, but is {value}");
        Ok(())
    }
}

impl Matrix {
    pub fn of<'a>(tensor: impl Into<Option<&'a Tensor>>) -> Self {
        let tensor = tensor.into();
        Self { start: Tensor::pointer_or_null(tensor), stride: tensor.map_or(0, |tensor| tensor.strides()[0] as i64) }
    }
}

impl Heads {
    /// The tensor has three axes.
    pub fn of(tensor: &Tensor) -> Self {
        Self {
            start: tensor.pointer(),
            token_stride: tensor.strides()[0] as i64,
            head_stride: tensor.strides()[1] as i64,
        }
    }
}

impl Chunks {
    pub fn new(rows: usize, width: usize) -> Self {
        Self { count: (rows * (width / CHUNK)) as u32, per_row: (width / CHUNK) as u32 }
    }

    pub fn of(matrix: &Tensor) -> Self {
        Self::new(matrix.shape()[0], matrix.shape()[1])
    }

    /// The grid that has a thread for each chunk.
    pub fn blocks(self, kernel: &Kernel) -> [usize; 3] {
        [(self.count as usize).div_ceil(kernel.threads), 1, 1]
    }
}

impl Plan<'_> {
    /// One of the kernels that `KERNEL_FOR_FLOATS` makes.
    pub fn kernel_for(&self, name: &str, dtype: DType) -> Result<&'static Kernel> {
        self.kernel(&format!("{name}_{dtype}"))
    }
}
