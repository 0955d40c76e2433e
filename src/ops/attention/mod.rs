//! Flash attention, forward and backward.

mod cpu;
mod plan;
mod sequences;

pub use sequences::Sequences;

use crate::checker::{Checker, ensure};
use crate::dispatch::tunables::ATTENTION;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

pub const VARIANTS: &[&str] = ATTENTION.variants;

/// The head sizes that kernels are built for. A smaller head runs on the next size up, with zeros for the rest.
pub(crate) const HEAD_SIZES: [usize; 4] = [64, 128, 256, 512];
/// Kernels add a position and a reach in 32 bits.
const MAX_TOKENS: usize = 1 << 28;
/// Kernels address a tile of 128 rows of f32 in 32 bits.
const MAX_TOKEN_STRIDE: usize = 1 << 22;

/// `softmax(scale * queries @ keys.T) @ values` for each head, in memory that is linear in the length.
///
/// Tensors are `[tokens, heads, size]`, or `[batch, tokens, heads, size]`, with any strides: a `[batch, heads, tokens,
/// size]` tensor goes in as its [`Tensor::transpose`]. All have one float type. Keys and values may have fewer heads than
/// the queries (grouped-query attention), and another length: the last query then stands at the last key. The head size
/// is a multiple of 8 up to 512. A query that sees no key gives zeros. Every run gives the same bits.
///
/// ```
/// # use lanefuse::{Attention, DType, Device, Tensor};
/// let device = Device::open("auto")?;
/// let shape = [2, 1, 8]; // Two tokens, one head.
/// let zeros = Tensor::zeros(&device, DType::F32, &shape)?;
/// let values = Tensor::from_slice(&device, &shape, [[1f32; 8], [3.; 8]].as_flattened())?;
/// let out = Tensor::empty(&device, DType::F32, &shape)?;
///
/// Attention::new(&zeros, &zeros, &values).causal(true).run(&out)?;
/// assert_eq!(out.to_vec::<f32>()?, [[1.; 8], [2.; 8]].as_flattened());
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run`, `forward` or `backward`"]
pub struct Attention<'a> {
    inputs: [&'a Tensor; 3],
    causal: bool,
    window: Option<usize>,
    pub(crate) scale: Option<f32>,
    soft_cap: Option<f32>,
    sequences: Option<&'a Sequences>,
}

impl<'a> Attention<'a> {
    /// Every query sees every key, at a scale of `1 / sqrt(size)`.
    pub fn new(queries: &'a Tensor, keys: &'a Tensor, values: &'a Tensor) -> Self {
        Self {
            inputs: [queries, keys, values],
            causal: false,
            window: None,
            scale: None,
            soft_cap: None,
            sequences: None,
        }
    }

    /// Hides the keys after each query's own position.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Hides the keys that are `window` or more positions away. With a causal mask a query then sees `window` keys, its
    /// own included.
    pub fn window(self, window: impl Into<Option<usize>>) -> Self {
        Self { window: window.into(), ..self }
    }

    /// What the products of queries and keys are multiplied by.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Turns each scaled product `x` into `cap * tanh(x / cap)`.
    pub fn soft_cap(self, cap: impl Into<Option<f32>>) -> Self {
        Self { soft_cap: cap.into(), ..self }
    }

    /// Cuts the tokens of tensors without a batch axis into sequences that do not see each other.
    pub fn sequences(self, sequences: &'a Sequences) -> Self {
        Self { sequences: Some(sequences), ..self }
    }

    /// Queues the attention. `out` has the queries' shape.
    pub fn run(self, out: &Tensor) -> Result<()> {
        out.device().run(&Pass { args: self, out, log_sums: None, backward: None })
    }

    /// As [`run`](Self::run), and saves what [`backward`](Self::backward) needs in `log_sums`: contiguous f32 of the shape
    /// `[heads, tokens]` or `[batch, heads, tokens]`, which gets the base-2 logarithm of each softmax's denominator.
    pub fn forward(self, out: &Tensor, log_sums: &Tensor) -> Result<()> {
        out.device().run(&Pass { args: self, out, log_sums: Some(log_sums), backward: None })
    }

    /// Overwrites `gradients` with those of the queries, the keys and the values. `out` and `log_sums` are what
    /// [`forward`](Self::forward) gave for the same arguments.
    ///
    /// ```
    /// # use lanefuse::{Attention, DType, Device, Tensor};
    /// # let device = Device::open("auto")?;
    /// let ones = Tensor::from_slice(&device, &[2, 1, 8], &[1f32; 16])?;
    /// let new = |shape| Tensor::empty(&device, DType::F32, shape);
    /// let (out, log_sums) = (new(ones.shape())?, new(&[1, 2])?);
    /// let (of_queries, of_keys, of_values) = (new(ones.shape())?, new(ones.shape())?, new(ones.shape())?);
    ///
    /// let attention = Attention::new(&ones, &ones, &ones).causal(true);
    /// attention.forward(&out, &log_sums)?;
    /// attention.backward(&out, &log_sums, &ones, [&of_queries, &of_keys, &of_values])?;
    /// // The first value is all of the first output and half of the second.
    /// assert!((of_values.to_vec::<f32>()?[0] - 1.5).abs() < 1e-5);
    /// # Ok::<(), lanefuse::Error>(())
    /// ```
    pub fn backward(
        self,
        out: &Tensor,
        log_sums: &Tensor,
        out_gradient: &Tensor,
        gradients: [&Tensor; 3],
    ) -> Result<()> {
        let backward = Some(Backward { out_gradient, gradients });
        out.device().run(&Pass { args: self, out, log_sums: Some(log_sums), backward })
    }

    fn scale_for(&self, head_size: usize) -> f32 {
        self.scale.unwrap_or(1.0 / (head_size as f32).sqrt())
    }

    /// How many keys a query sees before its own position, and after it.
    fn reach(&self) -> [usize; 2] {
        let back = self.window.map_or(MAX_TOKENS, |window| (window - 1).min(MAX_TOKENS));
        [back, if self.causal { 0 } else { back }]
    }
}

#[derive(Clone, Copy)]
struct Backward<'a> {
    out_gradient: &'a Tensor,
    gradients: [&'a Tensor; 3],
}

struct Pass<'a> {
    args: Attention<'a>,
    out: &'a Tensor,
    log_sums: Option<&'a Tensor>,
    backward: Option<Backward<'a>>,
}

#[derive(Clone, Copy)]
struct Sizes {
    batches: usize,
    queries: usize,
    keys: usize,
    heads: usize,
    key_heads: usize,
    head_size: usize,
}

const INPUT_NAMES: [&str; 3] = ["queries", "keys", "values"];
pub(crate) const GRADIENT_NAMES: [&str; 3] = ["the queries' gradient", "the keys' gradient", "the values' gradient"];

impl Pass<'_> {
    fn sizes(&self) -> Result<Sizes> {
        let [queries, keys, _] = self.args.inputs;
        let (batches, [queries, heads, head_size], [keys, key_heads]) = match (queries.shape(), keys.shape()) {
            (&[tokens, heads, size], &[keys, key_heads, _]) => (1, [tokens, heads, size], [keys, key_heads]),
            (&[batches, tokens, heads, size], &[_, keys, key_heads, _]) => {
                (batches, [tokens, heads, size], [keys, key_heads])
            }
            (queries, keys) => {
                return Err(Checker(Self::NAME).invalid(format!(
                    "queries are {queries:?} and keys {keys:?}, but both must be [tokens, heads, size], or both \
                     [batch, tokens, heads, size]"
                )));
            }
        };
        Ok(Sizes { batches, queries, keys, heads, key_heads, head_size })
    }
}

impl Op for Pass<'_> {
    const NAME: &'static str = ATTENTION.op;

    fn operands(&self) -> Operands<'_> {
        let operands = Operands::default().reads("sequences", self.args.sequences.map(Sequences::on_device));
        let operands =
            INPUT_NAMES.into_iter().zip(self.args.inputs).fold(operands, |all, (name, input)| all.reads(name, input));
        let Some(Backward { out_gradient, gradients }) = self.backward else {
            return operands.writes("out", self.out).writes("log_sums", self.log_sums);
        };
        let operands =
            operands.reads("out", self.out).reads("log_sums", self.log_sums).reads("out_gradient", out_gradient);
        GRADIENT_NAMES.into_iter().zip(gradients).fold(operands, |all, (name, gradient)| all.writes(name, gradient))
    }

    fn check(&self, check: Checker) -> Result<()> {
        let Attention { inputs, window, scale, soft_cap, sequences, .. } = self.args;
        let Sizes { batches, queries, keys, heads, key_heads, head_size } = self.sizes()?;
        let (dtype, skip) = (inputs[0].dtype(), 4 - inputs[0].shape().len());
        check.dtype("queries", inputs[0], &DType::FLOATS)?;
        let (of_queries, of_keys) = ([batches, queries, heads, head_size], [batches, keys, key_heads, head_size]);
        let shapes = [&of_queries[skip..], &of_keys[skip..], &of_keys[skip..]];
        let mut tensors: Vec<_> = (0..3).map(|index| (INPUT_NAMES[index], inputs[index], shapes[index])).collect();
        tensors.push(("out", self.out, shapes[0]));
        if let Some(Backward { out_gradient, gradients }) = self.backward {
            tensors.push(("out_gradient", out_gradient, shapes[0]));
            tensors.extend((0..3).map(|index| (GRADIENT_NAMES[index], gradients[index], shapes[index])));
        }
        for (name, tensor, shape) in tensors {
            check.is(name, tensor, dtype, shape)?;
            let stride = if shape[1 - skip] > 1 { tensor.strides()[1 - skip] } else { 0 };
            check.at_most("the stride between tokens", stride, MAX_TOKEN_STRIDE)?;
        }
        if let Some(log_sums) = self.log_sums {
            check.is("log_sums", log_sums, DType::F32, &[batches, heads, queries][skip..])?;
            check.contiguous("log_sums", log_sums)?;
        }
        if let Some(sequences) = sequences {
            let totals = sequences.totals();
            ensure!(check, skip == 1, "packed sequences go with tensors that have no batch axis");
            ensure!(
                check,
                totals == [queries, keys],
                "the sequences hold {totals:?} queries and keys, not {:?}",
                [queries, keys]
            );
        }
        let grouped = key_heads > 0 && heads > 0 && heads.is_multiple_of(key_heads);
        ensure!(check, grouped, "{heads} query heads cannot be shared out evenly among {key_heads} key heads");
        ensure!(check, window != Some(0), "the window must hold at least one key");
        ensure!(check, scale.is_none_or(f32::is_finite), "the scale must be finite");
        ensure!(
            check,
            soft_cap.is_none_or(|cap| cap.is_normal() && cap > 0.0),
            "the soft cap must be finite and positive"
        );
        if head_size == 0 || head_size % 8 != 0 || head_size > HEAD_SIZES[3] {
            return Err(
                check.unsupported(format!("the head size is {head_size}, and must be a multiple of 8 up to 512"))
            );
        }
        check.at_most("the width of all heads", heads * head_size, MAX_TOKEN_STRIDE)?;
        check.at_most("the number of tokens", queries.max(keys), MAX_TOKENS)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        plan::plan(self, self.sizes()?, plan)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        cpu::run(self, self.sizes()?, host)
    }
}
