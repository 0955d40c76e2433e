//! A tensor times a number, plus another.

use crate::checker::Checker;
use crate::params::decoder::{Chunks, Matrix, ScaleParams};
use crate::runtime::maths::add;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{Result, Tensor};

/// `out = factor * x + addend`. Either may be the same view as `out`.
pub fn scale(x: &Tensor, factor: f32, addend: Option<&Tensor>, out: &Tensor) -> Result<()> {
    out.device().run(&Scale { x, factor, addend, out })
}

struct Scale<'a> {
    x: &'a Tensor,
    factor: f32,
    addend: Option<&'a Tensor>,
    out: &'a Tensor,
}

impl Op for Scale<'_> {
    const NAME: &'static str = "scale";

    fn operands(&self) -> Operands<'_> {
        let inputs = Operands::default().reads_or_is("x", self.x, self.out);
        inputs.reads_or_is("addend", self.addend, self.out).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let (dtype, shape) = (self.out.dtype(), check.chunked::<2>("out", self.out)?);
        check.chunked_as("x", self.x, dtype, shape)?;
        check.chunked_as("addend", self.addend, dtype, shape)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let (kernel, chunks) = (plan.kernel_for(Self::NAME, self.out.dtype())?, Chunks::of(self.out));
        let (x, addend, out) = (Matrix::of(self.x), Matrix::of(self.addend), Matrix::of(self.out));
        plan.moves([self.x, self.out].into_iter().chain(self.addend));
        plan.launch(kernel, chunks.blocks(kernel), ScaleParams { x, addend, out, chunks, factor: self.factor })
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let (x, addend) = (host.rows(self.x), self.addend.map(|addend| host.rows(addend)));
        host.write_rows(self.out, |row, values| {
            x.read(row, values);
            values.iter_mut().for_each(|value| *value *= self.factor);
            if let Some(addend) = addend {
                add(values, &addend.get(row));
            }
        });
        Ok(())
    }
}
