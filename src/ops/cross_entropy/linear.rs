//! The output head fused with the loss, a chunk of rows at a time.

use super::cross_entropy;
use crate::checker::{Checker, ensure};
use crate::ops::matmul::MAX_LENGTH;
use crate::ops::quant::QuantMatrix;
use crate::ops::weights::Weights;
use crate::runtime::Operands;
use crate::{DType, Matmul, Result, Tensor};

const CHECK: Checker = Checker("linear_cross_entropy");

/// The most logits that exist at a time: 1,024 tokens of a vocabulary of 152,000 in bf16.
const CHUNK_BYTES: usize = 320_000_000;
/// A chunk is a whole number of matmul tiles.
const CHUNK_UNIT: usize = 128;

/// The rows that [`LinearCrossEntropy`] takes at a time, unless it is told otherwise.
pub fn head_chunk(vocabulary: usize, dtype: DType) -> usize {
    (CHUNK_BYTES / vocabulary.max(1) / dtype.size() / CHUNK_UNIT).max(1) * CHUNK_UNIT
}

/// A language model's output head and its loss: `-log(softmax(hidden @ weight.T)[target])` for each row.
///
/// The rows go through in chunks, so the whole matrix of logits never exists. `hidden` is `[rows, width]` and `weight` is
/// `[vocabulary, width]`, of one float type, to which the logits are rounded too. `targets` is `[rows]` of u32.
///
/// A row whose target lies past the vocabulary is ignored: its loss and its gradient are zero. [`Self::IGNORE`] is such a
/// target, and so is PyTorch's -100 when cast to u32. Its hidden state must still be finite, or the weight's gradient
/// becomes NaN. In any other row, a logit that is not finite makes the loss NaN.
///
/// ```
/// # use lanefuse::{DType, Device, LinearCrossEntropy, Tensor};
/// let device = Device::open("auto")?;
/// let hidden = Tensor::from_slice(&device, &[2, 1], &[1f32, 2.])?;
/// let weight = Tensor::zeros(&device, DType::F32, &[4, 1])?; // Four tokens, all equally likely.
/// let targets = Tensor::from_slice(&device, &[2], &[3, LinearCrossEntropy::IGNORE])?;
/// let losses = Tensor::empty(&device, DType::F32, &[2])?;
///
/// LinearCrossEntropy::new(&hidden, &weight, &targets).run(&losses)?;
/// let losses = losses.to_vec::<f32>()?;
/// assert!((losses[0] - 4f32.ln()).abs() < 1e-5 && losses[1] == 0.0);
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run`, `backward` or `forward_and_backward`"]
pub struct LinearCrossEntropy<'a> {
    hidden: &'a Tensor,
    weight: Weights<'a>,
    targets: &'a Tensor,
    soft_cap: Option<f32>,
    chunk_rows: Option<usize>,
}

#[derive(Clone, Copy)]
struct Gradients<'a> {
    of_losses: &'a Tensor,
    of_hidden: &'a Tensor,
    of_weight: Option<&'a Tensor>,
}

impl<'a> LinearCrossEntropy<'a> {
    /// The target of a row that has no label.
    pub const IGNORE: u32 = u32::MAX;

    /// The loss of a head without a bias.
    pub fn new(hidden: &'a Tensor, weight: &'a Tensor, targets: &'a Tensor) -> Self {
        Self { hidden, weight: Weights::Floats(weight), targets, soft_cap: None, chunk_rows: None }
    }

    /// The same for a quantised head.
    pub fn quantised(hidden: &'a Tensor, weight: &'a QuantMatrix, targets: &'a Tensor) -> Self {
        Self { hidden, weight: Weights::Quantised(weight), targets, soft_cap: None, chunk_rows: None }
    }

    /// Turns each logit `x` into `cap * tanh(x / cap)`.
    pub fn soft_cap(self, cap: impl Into<Option<f32>>) -> Self {
        Self { soft_cap: cap.into(), ..self }
    }

    /// How many rows' logits exist at a time. By default they take a few hundred megabytes at most, or 128 rows if that
    /// is more. Another number may round differently.
    pub fn chunk_rows(self, rows: usize) -> Self {
        Self { chunk_rows: Some(rows), ..self }
    }

    /// Queues the loss. `losses` is `[rows]` of f32.
    pub fn run(self, losses: &Tensor) -> Result<()> {
        self.in_chunks(Some(losses), None)
    }

    /// Overwrites `hidden_gradient` and adds to `weight_gradient`. It computes the logits again, and so needs nothing
    /// from [`run`](Self::run).
    ///
    /// `loss_gradients` is `[rows]` of f32, with any stride: how much each row's loss counts. For a mean, that is one
    /// over the number of labelled rows. The logits' gradient is rounded to `hidden`'s type, so in f16 these need the
    /// usual loss scaling.
    ///
    /// `hidden_gradient` is like `hidden`, and may be `hidden` itself. `weight_gradient` has the weight's shape, and
    /// `hidden`'s type or f32; it is rounded once for each chunk.
    pub fn backward(
        self,
        loss_gradients: &Tensor,
        hidden_gradient: &Tensor,
        weight_gradient: Option<&Tensor>,
    ) -> Result<()> {
        let gradients = Gradients { of_losses: loss_gradients, of_hidden: hidden_gradient, of_weight: weight_gradient };
        self.in_chunks(None, Some(gradients))
    }

    /// [`run`](Self::run) and [`backward`](Self::backward) for the cost of the latter, where `loss_gradients` does not
    /// depend on the losses.
    ///
    /// ```
    /// # use lanefuse::{DType, Device, LinearCrossEntropy, Tensor};
    /// # let device = Device::open("auto")?;
    /// let zeros = |shape| Tensor::zeros(&device, DType::F32, shape);
    /// let (hidden, weight) = (Tensor::from_slice(&device, &[2, 1], &[1f32, 3.])?, zeros(&[2, 1])?);
    /// let targets = Tensor::from_slice(&device, &[2], &[0u32, 0])?;
    /// let for_the_mean = Tensor::from_slice(&device, &[2], &[0.5f32; 2])?;
    /// let (losses, of_hidden, of_weight) = (zeros(&[2])?, zeros(&[2, 1])?, zeros(&[2, 1])?);
    ///
    /// let head = LinearCrossEntropy::new(&hidden, &weight, &targets);
    /// head.forward_and_backward(&losses, &for_the_mean, &of_hidden, Some(&of_weight))?;
    /// // A step against the gradient makes token 0 likelier.
    /// assert!((of_weight.to_vec::<f32>()?[0] + 1.0).abs() < 1e-5);
    /// # Ok::<(), lanefuse::Error>(())
    /// ```
    pub fn forward_and_backward(
        self,
        losses: &Tensor,
        loss_gradients: &Tensor,
        hidden_gradient: &Tensor,
        weight_gradient: Option<&Tensor>,
    ) -> Result<()> {
        let gradients = Gradients { of_losses: loss_gradients, of_hidden: hidden_gradient, of_weight: weight_gradient };
        self.in_chunks(Some(losses), Some(gradients))
    }

    /// Each chunk of logits is overwritten with its own gradient, and goes straight back through the head.
    fn in_chunks(self, losses: Option<&Tensor>, gradients: Option<Gradients>) -> Result<()> {
        let [rows, vocabulary] = self.check(losses, gradients)?;
        let (device, dtype) = (self.hidden.device(), self.hidden.dtype());
        let chunk = self.chunk_rows.unwrap_or(head_chunk(vocabulary, dtype)).min(MAX_LENGTH);
        let buffer = Tensor::empty(device, dtype, &[chunk.min(rows), vocabulary])?;
        let losses = losses.map_or_else(|| Tensor::empty(device, DType::F32, &[rows]), |losses| Ok(losses.clone()))?;
        let contiguous = |of: &Tensor| if of.is_contiguous() { Ok(of.clone()) } else { of.to_dtype(DType::F32) };
        let loss_gradients = gradients.map(|gradients| contiguous(gradients.of_losses)).transpose()?;

        for first in (0..rows).step_by(chunk) {
            let count = chunk.min(rows - first);
            let part = |tensor: &Tensor| tensor.narrow(0, first, count);
            let (hidden, logits) = (part(self.hidden)?, buffer.narrow(0, 0, count)?);
            self.weight.apply(&hidden, &logits)?;
            let of_losses = loss_gradients.as_ref().map(part).transpose()?;
            cross_entropy(&logits, &part(self.targets)?, self.soft_cap, of_losses.as_ref(), &part(&losses)?)?;
            let Some(Gradients { of_hidden, of_weight, .. }) = gradients else { continue };
            if let Some(of_weight) = of_weight {
                Matmul::new(&logits.t()?, &hidden).addend(of_weight).run(of_weight)?;
            }
            self.weight.apply_transposed(&logits, &part(of_hidden)?)?;
        }
        Ok(())
    }

    /// Makes the checks of every chunk's ops up front, so that none fails with the results half written. Gives the
    /// number of rows and the vocabulary.
    fn check(self, losses: Option<&Tensor>, gradients: Option<Gradients>) -> Result<[usize; 2]> {
        let Self { hidden, weight, targets, soft_cap, chunk_rows } = self;
        let operands = Operands::default().reads("weight", weight.memory()).reads("targets", targets);
        let operands = match gradients {
            None => operands.reads("hidden", hidden),
            Some(Gradients { of_losses, of_hidden, of_weight }) => operands
                .reads_or_is("hidden", hidden, of_hidden)
                .reads("loss_gradients", of_losses)
                .writes("hidden_gradient", of_hidden)
                .writes("weight_gradient", of_weight),
        };
        CHECK.operands(hidden.device(), &operands.writes("losses", losses))?;

        let (dtype, [rows, width]) = (hidden.dtype(), CHECK.rank("hidden", hidden)?);
        let [vocabulary, columns] = weight.shape(CHECK, "weight")?;
        CHECK.dtype("hidden", hidden, &DType::FLOATS)?;
        ensure!(CHECK, columns == width, "the rows of hidden are {width} wide, but those of weight are {columns}");
        CHECK.at_most("the vocabulary", vocabulary, MAX_LENGTH)?;
        CHECK.at_most("the width", width, MAX_LENGTH)?;
        check_strides("hidden", hidden)?;
        if let Weights::Floats(weight) = weight {
            CHECK.dtype("weight", weight, &[dtype])?;
            check_strides("weight", weight)?;
        }
        CHECK.one_per_row("targets", targets, DType::U32, rows)?;
        losses.map_or(Ok(()), |losses| CHECK.one_per_row("losses", losses, DType::F32, rows))?;
        ensure!(CHECK, chunk_rows != Some(0), "chunk_rows must be at least 1");
        CHECK.positive("soft_cap", soft_cap)?;
        if let Some(Gradients { of_losses, of_hidden, of_weight }) = gradients {
            CHECK.is("loss_gradients", of_losses, DType::F32, &[rows])?;
            check_gradient("hidden_gradient", of_hidden, &[dtype], [rows, width])?;
            let types = &[dtype, DType::F32][usize::from(dtype == DType::F32)..];
            of_weight.map_or(Ok(()), |of| check_gradient("weight_gradient", of, types, [vocabulary, width]))?;
        }
        Ok([rows, vocabulary])
    }
}

fn check_gradient(name: &str, gradient: &Tensor, types: &[DType], shape: [usize; 2]) -> Result<()> {
    CHECK.dtype(name, gradient, types)?;
    CHECK.is(name, gradient, gradient.dtype(), &shape)?;
    CHECK.dense_rows(name, gradient)?;
    check_strides(name, gradient)
}

fn check_strides(name: &str, matrix: &Tensor) -> Result<()> {
    CHECK.at_most(&format!("a stride of {name}"), matrix.step(0).max(matrix.step(1)) as usize, MAX_LENGTH)
}
