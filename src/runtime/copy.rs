//! Copies between strided views, converting floats on the way.

use rayon::prelude::*;

use super::host::Rows;
use super::{Host, Op, Operands, Plan};
use crate::checker::{Checker, ensure};
use crate::params::copy::CopyParams;
use crate::tensor::MAX_RANK;
use crate::{Result, Tensor};

/// The kernel counts elements in 32 bits.
const ELEMENTS_PER_LAUNCH: usize = 1 << 31;

pub struct Copy<'a> {
    pub from: &'a Tensor,
    pub to: &'a Tensor,
}

impl Copy<'_> {
    /// The two views as one row each, if both are contiguous, whatever the length of their own rows.
    fn flattened(&self) -> Result<(Tensor, Tensor)> {
        let flat = self.from.is_contiguous() && self.to.is_contiguous();
        let view = |tensor: &Tensor| if flat { tensor.reshape(&[tensor.len()]) } else { Ok(tensor.clone()) };
        Ok((view(self.from)?, view(self.to)?))
    }
}

impl Op for Copy<'_> {
    const NAME: &'static str = "copy";

    fn operands(&self) -> Operands<'_> {
        Operands::default().reads("the source", self.from).writes("the destination", self.to)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let (from, to) = (self.from.dtype(), self.to.dtype());
        ensure!(check, from == to || (from.is_float() && to.is_float()), "cannot convert {from} to {to}");
        check.is("the source", self.from, from, self.to.shape())
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let (from, to) = self.flattened()?;
        if to.len() > ELEMENTS_PER_LAUNCH {
            let (axis, &length) =
                to.shape().iter().enumerate().max_by_key(|&(_, length)| length).expect("not a scalar");
            let halves = [(0, length / 2), (length / 2, length - length / 2)];
            return halves.into_iter().try_for_each(|(start, length)| {
                Copy { from: &from.narrow(axis, start, length)?, to: &to.narrow(axis, start, length)? }.plan(plan)
            });
        }
        let wide = [&from, &to].iter().all(|tensor| tensor.has_rows_aligned_to(8 * tensor.dtype().size()));
        let width = if wide { 8 } else { 1 };
        let types = match (from.dtype(), to.dtype()) {
            (from, to) if from == to => format!("u{0}_u{0}", 8 * to.size()),
            (from, to) => format!("{from}_{to}"),
        };
        let kernel = plan.kernel(&format!("copy_{types}_x{width}"))?;
        let (from, to) = (from.with_rank(MAX_RANK)?, to.with_rank(MAX_RANK)?);
        let step = |axis: usize| if axis == MAX_RANK - 1 { width } else { 1 };
        let strides = |tensor: &Tensor| std::array::from_fn(|axis| (tensor.strides()[axis] * step(axis)) as i64);
        let params = CopyParams {
            from: from.pointer(),
            to: to.pointer(),
            from_strides: strides(&from),
            to_strides: strides(&to),
            shape: std::array::from_fn(|axis| (to.shape()[axis] / step(axis)) as u32),
            count: (to.len() / width) as u32,
        };
        plan.moves([self.from, self.to]);
        plan.launch(kernel, [(to.len() / width).div_ceil(kernel.threads), 1, 1], params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let (from, to) = (host.rows(self.from), host.rows(self.to));
        match (self.from.dtype() == self.to.dtype(), self.to.dtype().size()) {
            (false, _) => host.write_rows(self.to, |row, values| from.read(row, values)),
            (true, 1) => copy_bits::<u8>(from, to),
            (true, 2) => copy_bits::<u16>(from, to),
            (true, _) => copy_bits::<u32>(from, to),
        }
        Ok(())
    }
}

fn copy_bits<T>(from: Rows, to: Rows) {
    (0..to.count).into_par_iter().with_min_len(to.per_task()).for_each(|row| {
        let (source, destination) = (from.start::<T>(row), to.start::<T>(row));
        // SAFETY: both rows lie within their tensors, which do not overlap, and each row goes to one task.
        unsafe {
            if from.step == 1 && to.step == 1 {
                return destination.copy_from_nonoverlapping(source, to.width);
            }
            for column in 0..to.width {
                destination.add(column * to.step).write(source.add(column * from.step).read());
            }
        }
    });
}
