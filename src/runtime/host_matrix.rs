//! f32 matrices in the host's memory, and their products by the `gemm-f32` crate.

use std::marker::PhantomData;

use gemm_common::Parallelism;

use super::Host;
use crate::{DType, Tensor};

/// A view with any strides.
#[derive(Clone, Copy)]
pub struct HostMatrix<'a> {
    first: *const f32,
    shape: [usize; 2],
    steps: [usize; 2],
    values: PhantomData<&'a [f32]>,
}

impl<'a> HostMatrix<'a> {
    /// Whole rows, one after the other.
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        let shape = [values.len().checked_div(columns).unwrap_or(0), columns];
        Self { first: values.as_ptr(), shape, steps: [columns, 1], values: PhantomData }
    }

    /// An f32 operand, where it lies.
    pub fn of(tensor: &'a Tensor, _lock: &'a Host) -> Self {
        assert!(tensor.dtype() == DType::F32 && tensor.shape().len() == 2);
        let [shape, steps] = [tensor.shape(), tensor.strides()].map(|axes| [axes[0], axes[1]]);
        Self { first: tensor.pointer(), shape, steps, values: PhantomData }
    }

    pub fn t(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], steps: [self.steps[1], self.steps[0]], ..self }
    }
}

/// `scale * a @ b`
#[derive(Clone, Copy)]
pub struct HostMatmul<'a> {
    pub a: HostMatrix<'a>,
    pub b: HostMatrix<'a>,
    pub scale: f32,
    pub threads: Parallelism,
}

impl HostMatmul<'_> {
    /// Adds it to whole rows.
    pub fn add_to(self, out: &mut [f32]) {
        if self.a.shape.contains(&0) || self.b.shape.contains(&0) {
            return;
        }
        assert_eq!(out.len(), self.a.shape[0] * self.b.shape[1]);
        // SAFETY: the slice is of the product's size.
        unsafe { self.write(out.as_mut_ptr(), self.b.shape[1], true) };
    }

    /// Writes it to `out`, or with `accumulate` adds it.
    ///
    /// # Safety
    ///
    /// `out` must be of the product's size, with dense rows `stride` apart, and nothing else may use it meanwhile.
    pub unsafe fn write(self, out: *mut f32, stride: usize, accumulate: bool) {
        let Self { a, b, scale, threads } = self;
        assert_eq!(a.shape[1], b.shape[0]);
        // The kernels write columns best, so they get the transposed problem: out' = b' a'.
        // SAFETY: each operand covers its shape with its steps, and the caller vouches for `out`.
        #[rustfmt::skip]
        unsafe {
            gemm_f32::gemm::f32::get_gemm_fn()(
                b.shape[1], a.shape[0], a.shape[1],
                out, stride as isize, 1, accumulate,
                b.first, b.steps[0] as isize, b.steps[1] as isize,
                a.first, a.steps[0] as isize, a.steps[1] as isize,
                1.0, scale,
                false, false, false, threads,
            )
        };
    }
}
