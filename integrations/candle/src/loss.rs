//! The output head fused with cross-entropy, as a candle op.

use candle_core::{DType, Error, Result, Tensor, bail};

use crate::autograd::{Gradients, record};
use crate::views::{Input, SharedDevice};

/// A language model's output head and its loss, `-log(softmax(hidden @ weight.T)[target])` for each row, with its backward
/// pass. The whole matrix of logits never exists: both passes compute it a chunk of rows at a time.
///
/// `hidden` is `[rows, width]` and `weight` is `[vocabulary, width]`, as in `candle_nn::Linear`. Both are f32, bf16 or f16,
/// with any strides. `targets` is `[rows]` of u32.
///
/// A row whose target lies past the vocabulary, as [`Self::IGNORE`] does, has a loss and a gradient of zero. Its hidden
/// state must still be finite, or the weight's gradient becomes NaN. For the mean over the other rows,
/// divide the losses' sum by their number.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, Var};
/// # use lanefuse_candle::LinearCrossEntropy;
/// let hidden = Tensor::new(&[[1f32], [3.]], &Device::Cpu)?;
/// let weight = Var::zeros((2, 1), DType::F32, &Device::Cpu)?; // Two tokens, equally likely.
/// let targets = Tensor::new(&[0u32, 0], &Device::Cpu)?;
///
/// let loss = LinearCrossEntropy::new(&hidden, &weight, &targets).run()?.mean_all()?;
/// assert!((loss.to_scalar::<f32>()? - 2f32.ln()).abs() < 1e-5);
/// // A step against the gradient makes token 0 likelier.
/// assert!((loss.backward()?.get(&weight).unwrap().to_vec2::<f32>()?[0][0] + 1.0).abs() < 1e-5);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct LinearCrossEntropy<'a> {
    inputs: [&'a Tensor; 3],
    soft_cap: Option<f32>,
}

impl<'a> LinearCrossEntropy<'a> {
    /// The target of a row that has no label.
    pub const IGNORE: u32 = lanefuse::LinearCrossEntropy::IGNORE;

    /// The loss of a head without a bias.
    pub fn new(hidden: &'a Tensor, weight: &'a Tensor, targets: &'a Tensor) -> Self {
        Self { inputs: [hidden, weight, targets], soft_cap: None }
    }

    /// Turns each logit `x` into `cap * tanh(x / cap)`.
    pub fn soft_cap(self, cap: impl Into<Option<f32>>) -> Self {
        Self { soft_cap: cap.into(), ..self }
    }

    /// Each row's loss, as `[rows]` of f32.
    pub fn run(self) -> Result<Tensor> {
        let Self { inputs: [hidden, weight, targets], soft_cap } = self;
        let &[rows, _] = hidden.dims() else {
            bail!("hidden is {:?}, but must be [rows, width]; flatten a batch of sequences first", hidden.dims())
        };
        let inputs = [hidden, weight, &targets.contiguous()?];
        let device = SharedDevice::new(hidden.device())?;
        let losses = device.output(DType::F32, rows)?;
        op(&view_inputs(&device, inputs)?, soft_cap).run(&losses).map_err(Error::wrap)?;
        record("lanefuse's linear cross-entropy", inputs, losses, move |inputs, _, loss_gradients| {
            backward(inputs, soft_cap, loss_gradients)
        })
    }
}

fn backward(
    inputs @ [hidden, weight, _]: [&Tensor; 3],
    soft_cap: Option<f32>,
    loss_gradients: &Tensor,
) -> Result<Gradients> {
    let device = SharedDevice::new(hidden.device())?;
    let of_hidden = device.output(hidden.dtype(), hidden.shape())?;
    // A frozen head, as under LoRA, needs no gradient. lanefuse adds to this one.
    let of_weight = weight.track_op().then(|| device.output(weight.dtype(), weight.shape())).transpose()?;
    of_weight.as_deref().map_or(Ok(()), lanefuse::Tensor::fill_with_zeros).map_err(Error::wrap)?;

    let (views, loss_gradients) = (view_inputs(&device, inputs)?, device.input("loss_gradients", loss_gradients)?);
    op(&views, soft_cap).backward(&loss_gradients, &of_hidden, of_weight.as_deref()).map_err(Error::wrap)?;
    Ok([Some(of_hidden), of_weight, None])
}

fn op<'a>([hidden, weight, targets]: &'a [Input; 3], soft_cap: Option<f32>) -> lanefuse::LinearCrossEntropy<'a> {
    lanefuse::LinearCrossEntropy::new(hidden, weight, targets).soft_cap(soft_cap)
}

fn view_inputs<'a>(device: &SharedDevice, [hidden, weight, targets]: [&'a Tensor; 3]) -> Result<[Input<'a>; 3]> {
    Ok([device.input("hidden", hidden)?, device.input("weight", weight)?, device.input("targets", targets)?])
}
