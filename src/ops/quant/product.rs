//! Products with a quantised matrix, and the choice between the matvec and the tiled kernels.

use super::matvec::Matvec;
use super::tiled::Tiled;
use super::{MAX_LENGTH, QuantMatrix};
use crate::checker::{Checker, ensure};
use crate::dispatch::tunables::{QUANT_MATMUL, VECTOR};
use crate::ops::matmul::output::Output;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

pub const VARIANTS: &[&str] = QUANT_MATMUL.variants;

/// Kernels address the rounded input's words in 32 bits.
const MAX_INPUT_ELEMENTS: usize = 1 << 33;

/// The most rows of input that the matvec takes.
pub const MAX_MATVEC_ROWS: usize = 16;

/// A linear layer with quantised weights: `out = input @ matrix.T + bias + addend`, summed in f32.
///
/// `input` is `[m, columns]` of a float type. `out` is `[m, rows]`, of that type or f32, with stride 1 along its rows.
///
/// For speed, one operand is rounded: either the input to 8 bits with a scale for every 32 values, or the weights to the
/// input's type. Which one depends on the device and on `m`. The same call always gives the same bits.
///
/// ```
/// # use lanefuse::{DType, Device, QuantMatmul, QuantMatrix, QuantType, Tensor, f16};
/// let device = Device::open("auto")?;
/// // A block of Q8_0 is a scale and 32 signed bytes.
/// let block = [&f16::from_f32(0.5).to_le_bytes()[..], &[4; 32]].concat();
/// let matrix = QuantMatrix::new(&device, QuantType::Q8_0, 1, 32, &block)?;
/// let input = Tensor::from_slice(&device, &[1, 32], &[1f32; 32])?;
/// let out = Tensor::empty(&device, DType::F32, &[1, 1])?;
///
/// QuantMatmul::new(&input, &matrix).run(&out)?;
/// assert!((out.to_vec::<f32>()?[0] - 64.0).abs() < 0.1);
///
/// // The backward pass, here with `out` as its own gradient.
/// QuantMatmul::input_gradient(&out, &matrix).run(&input)?;
/// assert!((input.to_vec::<f32>()?[0] - 128.0).abs() < 0.2);
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct QuantMatmul<'a> {
    input: &'a Tensor,
    matrix: &'a QuantMatrix,
    bias: Option<&'a Tensor>,
    addend: Option<&'a Tensor>,
    transposed: bool,
}

impl<'a> QuantMatmul<'a> {
    /// `input @ matrix.T`
    pub fn new(input: &'a Tensor, matrix: &'a QuantMatrix) -> Self {
        Self { input, matrix, bias: None, addend: None, transposed: false }
    }

    /// `out_gradient @ matrix`: the gradient of the layer's input, as for training adapters on a frozen model.
    /// `out_gradient` is `[m, rows]`, and the result is `[m, columns]`. It always rounds the weights, and takes no bias.
    pub fn input_gradient(out_gradient: &'a Tensor, matrix: &'a QuantMatrix) -> Self {
        Self { transposed: true, ..Self::new(out_gradient, matrix) }
    }

    /// Adds a contiguous `[rows]` vector of the input's type to every row.
    pub fn bias(self, bias: impl Into<Option<&'a Tensor>>) -> Self {
        Self { bias: bias.into(), ..self }
    }

    /// Adds a tensor that is like `out`. To accumulate, pass `out` itself.
    pub fn addend(self, addend: impl Into<Option<&'a Tensor>>) -> Self {
        Self { addend: addend.into(), ..self }
    }

    /// Queues the product on `out`'s device.
    pub fn run(self, out: &Tensor) -> Result<()> {
        let Self { input, matrix, bias, addend, transposed } = self;
        ensure!(Checker(Product::NAME), !transposed || bias.is_none(), "the input's gradient takes no bias");
        let product = Product { matrix, input, bias, addend, out, transposed };
        let on_gpu = out.device().gpu().is_some();
        let is_one_op = match transposed {
            false => on_gpu || input.shape().first().is_none_or(|&rows| rows <= MAX_MATVEC_ROWS),
            // The kernels read at least one row of weights.
            true => on_gpu && matrix.rows > 0,
        };
        if is_one_op {
            return out.device().run(&product);
        }
        product.check_ahead()?;
        if transposed { matrix.apply_transposed_in_slabs(input, addend, out) } else { matrix.apply_in_slabs(product) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub matrix: &'a QuantMatrix,
    pub input: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub addend: Option<&'a Tensor>,
    pub out: &'a Tensor,
    pub transposed: bool,
}

impl<'a> Product<'a> {
    fn input_name(self) -> &'static str {
        if self.transposed { "out_gradient" } else { "input" }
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

impl Op for Product<'_> {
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
