//! Checks on an op's tensors, with errors that name the op and the argument.

use crate::checker::{Checker, ensure};
use crate::{DType, Device, Result, Tensor};

/// An op's tensors, by name.
#[derive(Default)]
pub struct Operands<'a> {
    read: Vec<(&'static str, &'a Tensor)>,
    written: Vec<(&'static str, &'a Tensor)>,
}

impl<'a> Operands<'a> {
    pub fn reads(mut self, name: &'static str, tensor: impl Into<Option<&'a Tensor>>) -> Self {
        self.read.extend(tensor.into().map(|tensor| (name, tensor)));
        self
    }

    /// For a tensor that is written, whether or not it is read first.
    pub fn writes(mut self, name: &'static str, tensor: impl Into<Option<&'a Tensor>>) -> Self {
        self.written.extend(tensor.into().map(|tensor| (name, tensor)));
        self
    }

    /// For an input that may be the very same view as `output`, because each element is read before it is written.
    pub fn reads_or_is(self, name: &'static str, tensor: impl Into<Option<&'a Tensor>>, output: &Tensor) -> Self {
        self.reads(
            name,
            tensor.into().filter(|tensor| tensor.device() != output.device() || !tensor.is_same_view(output)),
        )
    }
}

impl Checker {
    pub fn operands(self, device: &Device, Operands { read, written }: &Operands) -> Result<()> {
        for (name, tensor) in read.iter().chain(written) {
            let (found, wanted) = (tensor.device().name(), device.name());
            let hint = if found == wanted { ", which was opened separately" } else { "" };
            ensure!(self, tensor.device() == device, "{name} is on {found}, but the op runs on {wanted}{hint}");
        }
        for (index, (name, tensor)) in written.iter().enumerate() {
            ensure!(self, !tensor.layout().may_repeat_elements(), "{name} is written, but overlaps itself: {tensor:?}");
            for (other_name, other) in read.iter().chain(&written[..index]) {
                ensure!(self, !tensor.may_overlap(other), "{name} is written, but overlaps {other_name}");
            }
        }
        Ok(())
    }

    /// The shape, which must have `RANK` axes.
    pub fn rank<const RANK: usize>(self, name: &str, tensor: &Tensor) -> Result<[usize; RANK]> {
        let shape = tensor.shape();
        shape.try_into().map_err(|_| self.invalid(format!("{name} must have {RANK} axes, but has shape {shape:?}")))
    }

    pub fn is(self, name: &str, tensor: &Tensor, dtype: DType, shape: &[usize]) -> Result<()> {
        ensure!(self, tensor.shape() == shape, "{name} must have shape {shape:?}, but has {:?}", tensor.shape());
        self.dtype(name, tensor, &[dtype])
    }

    pub fn dtype(self, name: &str, tensor: &Tensor, allowed: &[DType]) -> Result<()> {
        let names = || allowed.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(" or ");
        ensure!(self, allowed.contains(&tensor.dtype()), "{name} must be {}, but is {}", names(), tensor.dtype());
        Ok(())
    }

    pub fn contiguous(self, name: &str, tensor: &Tensor) -> Result<()> {
        ensure!(self, tensor.is_contiguous(), "{name} must be contiguous, but is {tensor:?}");
        Ok(())
    }

    pub fn dense_rows(self, name: &str, tensor: &Tensor) -> Result<()> {
        ensure!(self, tensor.has_dense_rows(), "{name} must have stride 1 along its last axis, but is {tensor:?}");
        Ok(())
    }

    pub fn at_most(self, what: &str, value: usize, limit: usize) -> Result<()> {
        if value <= limit {
            Ok(())
        } else {
            Err(self.unsupported(format!("{what} is {value}, and the limit is {limit}")))
        }
    }
}
