//! Matrix products: plain, batched, or grouped for experts.

mod cpu;
pub mod output;
mod plan;

use crate::checker::{Checker, ensure};
use crate::dispatch::tunables::MATMUL;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

pub const VARIANTS: &[&str] = MATMUL.variants;

/// Kernels address a tile's bytes in 32 bits.
pub const MAX_LENGTH: usize = 1 << 22;
const MAX_BATCHES: usize = 65_535;

/// `out = scale * a @ b + bias + addend`, summed in f32.
///
/// `a` is `[m, k]`, `b` is `[k, n]` and `out` is `[m, n]`; pass [`Tensor::t`] for a transposed operand. With a leading
/// axis on `out` the product is batched, and an operand without that axis is shared by all batches. `a` and `b` have one
/// float type, and `out` has that type or f32. Any size works, up to 4,194,304 for each length and each row's stride.
///
/// ```
/// # use lanefuse::{DType, Device, Matmul, Tensor};
/// let device = Device::open("auto")?;
/// let input = Tensor::from_slice(&device, &[1, 2], &[1f32, 2.])?;
/// let weight = Tensor::from_slice(&device, &[3, 2], &[1f32, 0., 0., 1., 1., 1.])?;
/// let bias = Tensor::from_slice(&device, &[3], &[10f32, 20., 30.])?;
/// let out = Tensor::empty(&device, DType::F32, &[1, 3])?;
///
/// Matmul::new(&input, &weight.t()?).bias(&bias).run(&out)?;
/// assert_eq!(out.to_vec::<f32>()?, [11., 22., 33.]);
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct Matmul<'a> {
    a: &'a Tensor,
    b: &'a Tensor,
    scale: f32,
    bias: Option<&'a Tensor>,
    addend: Option<&'a Tensor>,
    offsets: Option<&'a Tensor>,
    longest_group: usize,
}

impl<'a> Matmul<'a> {
    /// The product of `a` and `b`.
    pub fn new(a: &'a Tensor, b: &'a Tensor) -> Self {
        Self { a, b, scale: 1.0, bias: None, addend: None, offsets: None, longest_group: usize::MAX }
    }

    /// Multiplies the product, before anything is added.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Adds an `[n]` vector of `a`'s type to every row.
    pub fn bias(self, bias: &'a Tensor) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Adds a tensor of `out`'s shape and type. To accumulate, pass `out` itself.
    pub fn addend(self, addend: &'a Tensor) -> Self {
        Self { addend: Some(addend), ..self }
    }

    /// Gives each of several experts its own tokens. `offsets` holds `groups + 1` ascending `u32` boundaries, and stays on
    /// the device; one that lies past the end counts as the end.
    ///
    /// - With `b` as `[groups, k, n]`, the rows of `a` from `offsets[g]` up to `offsets[g + 1]` meet `b[g]`. Rows of `out`
    ///   that belong to no group are left as they are.
    /// - With `out` as `[groups, m, n]`, `out[g]` sums over that range of `k` alone: the gradient of the weights above.
    pub fn grouped(self, offsets: &'a Tensor) -> Self {
        Self { offsets: Some(offsets), ..self }
    }

    /// Bounds the rows in a group, so that a grouping by rows launches far fewer idle blocks. A group's rows beyond
    /// `rows` may be left unwritten.
    pub(crate) fn longest_group(self, rows: usize) -> Self {
        Self { longest_group: rows, ..self }
    }

    /// Queues the product on `out`'s device.
    pub fn run(self, out: &Tensor) -> Result<()> {
        out.device().run(&MatmulOp { args: self, out })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Grouping {
    None,
    Rows,
    Depth,
}

#[derive(Clone, Copy, Debug)]
struct Sizes {
    /// Batches, or groups.
    batches: usize,
    m: usize,
    n: usize,
    k: usize,
    grouping: Grouping,
}

struct MatmulOp<'a> {
    args: Matmul<'a>,
    out: &'a Tensor,
}

impl MatmulOp<'_> {
    fn sizes(&self) -> Result<Sizes> {
        let (check, Matmul { a, b, offsets, .. }) = (Checker(Self::NAME), self.args);
        let split = |name: &str, tensor: &Tensor| match *tensor.shape() {
            [rows, columns] => Ok((None, rows, columns)),
            [batches, rows, columns] => Ok((Some(batches), rows, columns)),
            _ => Err(check.invalid(format!("{name} must have 2 or 3 axes, but has shape {:?}", tensor.shape()))),
        };
        let ((of_a, m, k), (of_b, b_rows, n)) = (split("a", a)?, split("b", b)?);
        let (of_out, out_rows, out_columns) = split("out", self.out)?;
        let shapes = || format!("a is {:?}, b is {:?} and out is {:?}", a.shape(), b.shape(), self.out.shape());
        ensure!(check, (b_rows, out_rows, out_columns) == (k, m, n), "{}, not [m, k], [k, n] and [m, n]", shapes());
        let (batches, grouping) = match (offsets, of_a, of_b, of_out) {
            (Some(_), None, Some(groups), None) => (groups, Grouping::Rows),
            (Some(_), None, None, Some(groups)) => (groups, Grouping::Depth),
            (Some(_), ..) => return Err(check.invalid(format!("{}, but just b or out must have groups", shapes()))),
            (None, ..) => {
                let agree = [of_a, of_b].iter().all(|batches| batches.is_none() || *batches == of_out);
                ensure!(check, agree, "{}, and their batches differ", shapes());
                (of_out.unwrap_or(1), Grouping::None)
            }
        };
        Ok(Sizes { batches, m, n, k, grouping })
    }
}

impl Op for MatmulOp<'_> {
    const NAME: &'static str = MATMUL.op;

    fn operands(&self) -> Operands<'_> {
        let Matmul { a, b, bias, addend, offsets, .. } = self.args;
        let inputs = Operands::default().reads("a", a).reads("b", b).reads("bias", bias).reads("offsets", offsets);
        inputs.reads_or_is("addend", addend, self.out).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let (Matmul { a, b, bias, addend, offsets, .. }, out) = (self.args, self.out);
        let Sizes { batches, m, n, k, .. } = self.sizes()?;
        check.dtype("a", a, &DType::FLOATS)?;
        check.dtype("b", b, &[a.dtype()])?;
        check.dtype("out", out, &[a.dtype(), DType::F32][usize::from(a.dtype() == DType::F32)..])?;
        check.dense_rows("out", out)?;
        if let Some(bias) = bias {
            check.is("bias", bias, a.dtype(), &[n])?;
            check.contiguous("bias", bias)?;
        }
        if let Some(addend) = addend {
            check.is("addend", addend, out.dtype(), out.shape())?;
            check.dense_rows("addend", addend)?;
        }
        if let Some(offsets) = offsets {
            check.is("offsets", offsets, DType::U32, &[batches + 1])?;
            check.contiguous("offsets", offsets)?;
        }
        let matrix_axes = [a, b, out].into_iter().chain(addend).flat_map(|tensor| tensor.layout().axes().rev().take(2));
        let strides = matrix_axes.filter(|&(length, _)| length > 1).map(|(_, stride)| stride);
        check.at_most("the longest of m, n and k", m.max(n).max(k), MAX_LENGTH)?;
        check.at_most("the stride between rows", strides.max().unwrap_or(0), MAX_LENGTH)?;
        check.at_most("the number of batches or groups", batches, MAX_BATCHES)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        if self.out.is_empty() { Ok(()) } else { plan::plan(self, self.sizes()?, plan) }
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        if self.out.is_empty() { Ok(()) } else { cpu::run(self, self.sizes()?, host) }
    }
}
