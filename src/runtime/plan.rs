//! The launches that an op turns into.

use std::any::Any;

use super::copy::Copy;
use super::{Op, watchdog};
use crate::catalog::{Kernel, Module};
use crate::checker::Checker;
use crate::device::{Cost, Gpu};
use crate::dispatch::Key;
use crate::{DType, Device, Result, Tensor};

pub enum Step {
    Launch { module: &'static Module, kernel: &'static Kernel, grid: [u32; 3], params: Box<dyn Any>, cost: Cost },
    Clear(Tensor),
}

pub struct Plan<'a> {
    device: &'a Device,
    gpu: &'a Gpu,
    checker: Checker,
    steps: Vec<Step>,
    scratch: Vec<Tensor>,
    next_cost: Cost,
}

impl<'a> Plan<'a> {
    pub fn new(device: &'a Device, gpu: &'a Gpu, checker: Checker) -> Self {
        Self { device, gpu, checker, steps: Vec::new(), scratch: Vec::new(), next_cost: Cost::default() }
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    pub fn compute_units(&self) -> usize {
        // A GPU that is not present has none.
        self.gpu.properties.compute_units.max(1)
    }

    pub fn kernel(&self, name: &str) -> Result<&'static Kernel> {
        let missing = || self.checker.unsupported(format!("{} has no kernel {name}", self.gpu.build.target));
        self.gpu.kernels.get(name).map(|&(_, kernel)| kernel).ok_or_else(missing)
    }

    /// Picks one of `variants`. A variant is legal if this GPU has the kernel that `kernel_name` gives for it.
    pub fn choose(
        &self,
        key: &Key,
        variants: impl IntoIterator<Item = &'static str>,
        kernel_name: impl Fn(&str) -> String,
    ) -> Result<&'static str> {
        let built = |variant: &&str| self.gpu.kernels.contains_key(kernel_name(variant).as_str());
        let legal: Vec<_> = variants.into_iter().filter(built).collect();
        self.gpu.dispatcher.lock().unwrap().choose(key, &legal)
    }

    /// Memory that lives until the plan has been queued.
    pub fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let tensor = Tensor::empty(self.device, dtype, shape)?;
        self.scratch.push(tensor.clone());
        Ok(tensor)
    }

    /// Zeroes a contiguous tensor.
    pub fn clear(&mut self, tensor: &Tensor) {
        self.steps.push(Step::Clear(tensor.clone()));
    }

    /// The tensor itself if kernels can read its rows 16 bytes at a time; otherwise a copy whose rows are padded to that
    /// with zeros. One extra pass over an odd operand is what keeps element-wise loads out of every tiled kernel.
    pub fn with_wide_rows(&mut self, tensor: &Tensor) -> Result<Tensor> {
        if tensor.has_rows_aligned_to(16) && !tensor.is_empty() {
            return Ok(tensor.clone());
        }
        // Even an empty operand has 16 bytes to read.
        let mut shape: Vec<_> = tensor.shape().iter().map(|&length| length.max(1)).collect();
        let last = shape.len() - 1;
        shape[last] = shape[last].next_multiple_of(16 / tensor.dtype().size());
        let padded = self.scratch(tensor.dtype(), &shape)?;
        if shape != tensor.shape() {
            self.clear(&padded);
        }
        if !tensor.is_empty() {
            Copy { from: tensor, to: &padded.narrow(last, 0, tensor.shape()[last])? }.plan(self)?;
        }
        Ok(padded)
    }

    /// Adds a launch with the grid `blocks`, unless that is empty. `params` is the kernel's argument struct from
    /// `src/params/`.
    pub fn launch<P: Any>(&mut self, kernel: &'static Kernel, blocks: [usize; 3], params: P) -> Result<()> {
        assert_eq!(size_of::<P>(), kernel.params_bytes, "{} takes another struct; run ci/bindings", kernel.name);
        let cost = std::mem::take(&mut self.next_cost);
        if blocks.contains(&0) {
            return Ok(());
        }
        // HIP counts threads in 32 bits along x, and blocks in 16 along y and z.
        for (count, limit) in blocks.into_iter().zip([u32::MAX as usize / kernel.threads, 65_535, 65_535]) {
            self.checker.at_most("the number of blocks", count, limit)?;
        }
        let (module, _) = self.gpu.kernels[kernel.name];
        self.steps.push(Step::Launch {
            module,
            kernel,
            grid: blocks.map(|count| count as u32),
            params: Box::new(params),
            cost,
        });
        Ok(())
    }

    /// The same for a grid that could run into the [watchdog](super::watchdog), and so is cut along x into several launches.
    /// No block takes more multiply-adds than the product of `block_work`. `params` takes the x of a launch's first block.
    pub fn launch_in_parts<P: Any>(
        &mut self,
        kernel: &'static Kernel,
        [x, y, z]: [usize; 3],
        block_work: &[usize],
        params: impl Fn(u32) -> P,
    ) -> Result<()> {
        self.checker.at_most("the number of blocks", x, u32::MAX as usize / kernel.threads)?;
        let part = (watchdog::most_blocks(self.gpu, kernel, flops(block_work)) / (y * z).max(1)).max(1);
        (0..x.max(1))
            .step_by(part)
            .try_for_each(|first| self.launch(kernel, [part.min(x - first), y, z], params(first as u32)))
    }

    /// Notes that the next launch reads or writes all of these.
    pub fn moves<'t>(&mut self, tensors: impl IntoIterator<Item = &'t Tensor>) {
        self.moves_bytes(tensors.into_iter().map(Tensor::bytes).sum());
    }

    pub fn moves_bytes(&mut self, bytes: usize) {
        self.next_cost.bytes += bytes as f64;
    }

    /// Notes that the next launch takes as many multiply-adds as the product of these.
    pub fn multiplies(&mut self, factors: &[usize]) {
        self.next_cost.flops += flops(factors);
    }
}

/// The operations in as many multiply-adds as the product of `factors`.
fn flops(factors: &[usize]) -> f64 {
    factors.iter().fold(2.0, |product, &factor| product * factor as f64)
}
