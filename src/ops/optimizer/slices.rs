//! Contiguous tensors as slices, for the optimisers' CPU versions.

use std::slice;

use crate::runtime::Host;
use crate::{Element, Tensor};

fn start_of<T: Element>(tensor: &Tensor, start: usize, count: usize) -> *mut T {
    assert!(T::DTYPE == tensor.dtype() && tensor.is_contiguous() && start + count <= tensor.len());
    tensor.pointer::<T>().wrapping_add(start)
}

/// # Safety
///
/// The tensor must be on the host's device, and nothing may write it while the slice lives.
pub unsafe fn whole<'a, T: Element>(_: &'a Host, tensor: &'a Tensor) -> &'a [T] {
    // SAFETY: the range lies within the tensor, host memory is initialised, and the caller excludes writers.
    unsafe { slice::from_raw_parts(start_of(tensor, 0, tensor.len()), tensor.len()) }
}

/// # Safety
///
/// The tensor must be on the host's device, and nothing else may touch this range while the slice lives.
#[expect(clippy::mut_from_ref, reason = "tensors are written through shared references")]
pub unsafe fn part_mut<'a, T: Element>(_: &'a Host, tensor: &'a Tensor, start: usize, count: usize) -> &'a mut [T] {
    // SAFETY: the range lies within the tensor, host memory is initialised, and the caller has it to themselves.
    unsafe { slice::from_raw_parts_mut(start_of(tensor, start, count), count) }
}
