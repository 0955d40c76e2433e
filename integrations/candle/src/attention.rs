//! Flash attention as a candle op.

use candle_core::{DType, Error, Result, Tensor, bail};

use crate::autograd::{Gradients, record};
use crate::views::{Input, SharedDevice};

/// `softmax(scale * queries @ keys.T) @ values` for each head, with its backward pass, in memory that is linear in the
/// length.
///
/// Tensors are `[batch, tokens, heads, size]` or `[tokens, heads, size]`, with any strides: a `[batch, heads, tokens,
/// size]` tensor goes in as its `transpose(1, 2)`. All are f32, bf16 or f16. Keys and values may have fewer heads than
/// the queries, and another length: the last query then stands at the last key. [`lanefuse::Attention`] has the limits.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, Var};
/// # use lanefuse_candle::Attention;
/// let zeros = Tensor::zeros((2, 1, 8), DType::F32, &Device::Cpu)?; // Two tokens, one head.
/// let values = Var::new(&[[[1f32; 8]], [[3.; 8]]], &Device::Cpu)?;
///
/// let out = Attention::new(&zeros, &zeros, &values).causal(true).run()?;
/// assert_eq!(out.to_vec3::<f32>()?, [[[1.; 8]], [[2.; 8]]]);
/// // The first value is all of the first output and half of the second.
/// let gradients = out.sum_all()?.backward()?;
/// assert!((gradients.get(&values).unwrap().to_vec3::<f32>()?[0][0][0] - 1.5).abs() < 1e-5);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct Attention<'a> {
    inputs: [&'a Tensor; 3],
    options: Options,
}

#[derive(Clone, Copy, Debug, Default)]
struct Options {
    causal: bool,
    window: Option<usize>,
    scale: Option<f32>,
    soft_cap: Option<f32>,
}

impl<'a> Attention<'a> {
    /// Every query sees every key, at a scale of `1 / sqrt(size)`.
    pub fn new(queries: &'a Tensor, keys: &'a Tensor, values: &'a Tensor) -> Self {
        Self { inputs: [queries, keys, values], options: Options::default() }
    }

    /// Hides the keys after each query's own position.
    pub fn causal(mut self, causal: bool) -> Self {
        self.options.causal = causal;
        self
    }

    /// Hides the keys that are `window` or more positions away. With a causal mask a query then sees `window` keys, its
    /// own included.
    pub fn window(mut self, window: impl Into<Option<usize>>) -> Self {
        self.options.window = window.into();
        self
    }

    /// What the products of queries and keys are multiplied by.
    pub fn scale(mut self, scale: f32) -> Self {
        self.options.scale = Some(scale);
        self
    }

    /// Turns each scaled product `x` into `cap * tanh(x / cap)`.
    pub fn soft_cap(mut self, cap: impl Into<Option<f32>>) -> Self {
        self.options.soft_cap = cap.into();
        self
    }

    /// The result is contiguous, and has the queries' shape and type.
    pub fn run(self) -> Result<Tensor> {
        let Self { inputs: inputs @ [queries, ..], options } = self;
        let log_sums_shape = match *queries.dims() {
            [tokens, heads, _] => vec![heads, tokens],
            [batch, tokens, heads, _] => vec![batch, heads, tokens],
            ref dims => {
                bail!("the queries are {dims:?}, but must be [batch, tokens, heads, size] or [tokens, heads, size]")
            }
        };
        let device = SharedDevice::new(queries.device())?;
        let views = view_inputs(&device, inputs)?;
        let (out, log_sums) =
            (device.output(queries.dtype(), queries.shape())?, device.output(DType::F32, log_sums_shape)?);
        options.op(&views).forward(&out, &log_sums).map_err(Error::wrap)?;
        drop(views);

        let log_sums = log_sums.into_tensor()?;
        record("lanefuse's attention", inputs, out, move |inputs, out, out_gradient| {
            options.backward(inputs, out, &log_sums, out_gradient)
        })
    }
}

impl Options {
    fn op<'a>(self, [queries, keys, values]: &'a [Input; 3]) -> lanefuse::Attention<'a> {
        let op = lanefuse::Attention::new(queries, keys, values).causal(self.causal);
        let op = op.window(self.window).soft_cap(self.soft_cap);
        self.scale.map_or(op, |scale| op.scale(scale))
    }

    fn backward(
        self,
        inputs: [&Tensor; 3],
        out: &Tensor,
        log_sums: &Tensor,
        out_gradient: &Tensor,
    ) -> Result<Gradients> {
        let device = SharedDevice::new(out.device())?;
        let [of_queries, of_keys, of_values] = inputs.map(|input| device.output(input.dtype(), input.shape()));
        let gradients = [of_queries?, of_keys?, of_values?];
        let (out, log_sums) = (device.input("out", out)?, device.input("log_sums", log_sums)?);
        let (views, out_gradient) = (view_inputs(&device, inputs)?, device.input("out_gradient", out_gradient)?);
        let written = gradients.each_ref().map(|gradient| &**gradient);
        self.op(&views).backward(&out, &log_sums, &out_gradient, written).map_err(Error::wrap)?;
        Ok(gradients.map(Some))
    }
}

fn view_inputs<'a>(device: &SharedDevice, [queries, keys, values]: [&'a Tensor; 3]) -> Result<[Input<'a>; 3]> {
    Ok([device.input("queries", queries)?, device.input("keys", keys)?, device.input("values", values)?])
}
