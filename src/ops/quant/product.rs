//! Products with a quantised matrix, and the choice between the matvec and the tiled kernels.

use super::matvec::Matvec;
use super::tiled::Tiled;
use super::{MAX_LENGTH, QuantMatrix};
use crate::checker::Checker;
use crate::dispatch::tunables::{QUANT_MATMUL, VECTOR};
use crate::ops::matmul::output::Output;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

pub const VARIANTS: &[&str] = QUANT_MATMUL.variants;

/// Kernels address the rounded input's words in 32 bits.
const MAX_INPUT_ELEMENTS: usize = 1 << 33;

impl QuantMatrix {
    /// The most rows of input that the matvec takes.
    pub const MAX_MATVEC_ROWS: usize = 16;

    /// `out = input @ self' + bias + addend`, summed in f32.
    ///
    /// `input` is `[m, columns]` floats, and `bias` is `[rows]` of the same type. `out` is `[m, rows]` with dense rows, of
    /// that type or f32. `addend` is like `out`, and may be `out` itself.
    ///
    /// The matvec and the tile path round the input to 8 bits, with a scale for every 32 values. The MMA path, and the CPU
    /// beyond [`MAX_MATVEC_ROWS`](Self::MAX_MATVEC_ROWS), round the weights to the input's type.
    pub fn apply(&self, input: &Tensor, bias: Option<&Tensor>, addend: Option<&Tensor>, out: &Tensor) -> Result<()> {
        let product = QuantMatmul { matrix: self, input, bias, addend, out, transposed: false };
        if out.device().gpu().is_some() || input.shape().first().is_none_or(|&rows| rows <= Self::MAX_MATVEC_ROWS) {
            return out.device().run(&product);
        }
        product.check_ahead()?;
        self.apply_in_slabs(product)
    }

    /// `out = gradient @ self + addend`, summed in f32, with the weights rounded to the gradient's type.
    ///
    /// `gradient` is `[m, rows]` and `out` is `[m, columns]`; the rest is as for [`apply`](Self::apply).
    pub fn apply_transposed(&self, gradient: &Tensor, addend: Option<&Tensor>, out: &Tensor) -> Result<()> {
        let product = QuantMatmul { matrix: self, input: gradient, bias: None, addend, out, transposed: true };
        // The kernels read at least one row of weights.
        if out.device().gpu().is_some() && self.rows > 0 {
            return out.device().run(&product);
        }
        product.check_ahead()?;
        self.apply_transposed_in_slabs(gradient, addend, out)
    }
}

#[derive(Clone, Copy)]
pub(super) struct QuantMatmul<'a> {
    pub matrix: &'a QuantMatrix,
    pub input: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub addend: Option<&'a Tensor>,
    pub out: &'a Tensor,
    pub transposed: bool,
}

impl<'a> QuantMatmul<'a> {
    fn input_name(self) -> &'static str {
        if self.transposed { "gradient" } else { "input" }
    }

    pub fn all_but_input(self) -> Operands<'a> {
        let inputs = Operands::default().reads("the matrix", &self.matrix.storage).reads("bias", self.bias);
        inputs.reads_or_is("addend", self.addend, self.out).writes("out", self.out)
    }

    /// `outer` is the width of `out`.
    pub fn check_with_width(self, check: Checker, outer: usize) -> Result<()> {
        let (Self { matrix, input, out, .. }, name) = (self, self.input_name());
        let inner = if self.transposed { matrix.rows } else { matrix.columns };
        let [m, _] = check.rank(name, input)?;
        check.dtype(name, input, &DType::FLOATS)?;
        check.is(name, input, input.dtype(), &[m, inner])?;
        check_output(check, input, self.addend, out, [m, outer])?;
        self.bias.map_or(Ok(()), |bias| check.one_per_row("bias", bias, input.dtype(), outer))
    }

    /// Makes the runner's checks up front for a product that takes several ops, so that it cannot fail with `out` half
    /// written.
    fn check_ahead(self) -> Result<()> {
        let check = Checker(Self::NAME);
        check.operands(self.out.device(), &self.operands())?;
        self.check(check)
    }
}

/// Checks `out` and `addend` against a float matrix `input`, and all three against what the kernels can address.
pub(super) fn check_output(
    check: Checker,
    input: &Tensor,
    addend: Option<&Tensor>,
    out: &Tensor,
    shape: [usize; 2],
) -> Result<()> {
    check.dtype("out", out, &[input.dtype(), DType::F32][usize::from(input.dtype() == DType::F32)..])?;
    for (name, tensor) in [("out", out), ("addend", addend.unwrap_or(out))] {
        check.is(name, tensor, out.dtype(), &shape)?;
        check.dense_rows(name, tensor)?;
    }
    let strides = [input, out].into_iter().chain(addend).map(|tensor| tensor.step(0) as usize);
    check.at_most("the stride between rows", strides.max().unwrap_or(0), MAX_LENGTH)?;
    check.at_most("the number of rows", shape[0], MAX_LENGTH)?;
    check.at_most("the number of elements that the rows of input have", shape[0] * input.shape()[1], MAX_INPUT_ELEMENTS)
}

impl Op for QuantMatmul<'_> {
    const NAME: &'static str = QUANT_MATMUL.op;

    fn operands(&self) -> Operands<'_> {
        self.all_but_input().reads(self.input_name(), self.input)
    }

    fn check(&self, check: Checker) -> Result<()> {
        self.check_with_width(check, if self.transposed { self.matrix.columns } else { self.matrix.rows })
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let Self { matrix, input, bias, addend, out, transposed } = *self;
        if out.is_empty() {
            return Ok(());
        }
        let output = Output { out, scale: 1.0, bias, addend };
        let tiled = Tiled { matrix, input, row_tokens: None, output, transposed, experts: None };
        match tiled.choose(plan)? {
            VECTOR => Matvec::plain(*self).plan(plan),
            variant => tiled.plan(plan, variant),
        }
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        Matvec::plain(*self).cpu(host)
    }
}
