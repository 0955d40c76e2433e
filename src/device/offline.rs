//! A stand-in for a GPU that need not be present.

use super::open::no_kernels;
use super::{Device, Executor, Gpu, Pool};
use crate::catalog::Build;
use crate::driver::Properties;
use crate::{Error, Result};

impl Build {
    /// The real kernels for `target`, or an error that says how to build them.
    pub fn require(target: &str) -> Result<&'static Self> {
        let missing = || Error::Unsupported { op: "kernels", reason: no_kernels(target).to_string() };
        Self::find(target, false).ok_or_else(missing)
    }

    /// A device that chooses as this build's shipped table does, and runs nothing. With zero `compute_units`, none of
    /// the user's tables applies, because no card has that number.
    pub fn offline_device(&'static self, compute_units: usize) -> Result<Device> {
        let (name, target) = ("not present".into(), self.target.into());
        let properties = Properties { ordinal: 0, name, target, memory: 0, compute_units, integrated: false };
        Ok(Device::new(
            self.target.into(),
            Some(Gpu::new(self, properties)?),
            Executor::dry(),
            Pool::new(usize::MAX, true),
        ))
    }
}
