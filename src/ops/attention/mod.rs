//! Flash attention, forward and backward.

mod cpu;
mod offsets;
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
    /// How many keys a query may see to its left, and to its right.
    sides: [Option<usize>; 2],
    pub(crate) scale: Option<f32>,
    soft_cap: Option<f32>,
    sequences: Option<&'a Sequences>,
    sinks: Option<&'a Tensor>,
    natural_log: bool,
}

impl<'a> Attention<'a> {
    /// Every query sees every key, at a scale of `1 / sqrt(size)`.
    pub fn new(queries: &'a Tensor, keys: &'a Tensor, values: &'a Tensor) -> Self {
        Self {
            inputs: [queries, keys, values],
            causal: false,
            window: None,
            sides: [None; 2],
            scale: None,
            soft_cap: None,
            sequences: None,
            sinks: None,
            natural_log: false,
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

    /// Lets a query see at most `keys` keys before its own position. With [`right_window`](Self::right_window) this is
    /// flash-attn's `window_size`. A key is seen only if every mask that is set allows it.
    pub fn left_window(self, keys: impl Into<Option<usize>>) -> Self {
        Self { sides: [keys.into(), self.sides[1]], ..self }
    }

    /// Lets a query see at most `keys` keys after its own position. Zero is the causal mask.
    pub fn right_window(self, keys: impl Into<Option<usize>>) -> Self {
        Self { sides: [self.sides[0], keys.into()], ..self }
    }

    /// Adds a learnt score to every softmax of each head, as gpt-oss does. It takes its share of the weight, and has no
    /// value. `sinks` is contiguous f32 of the shape `[heads]`, and is neither scaled nor capped.
    ///
    /// ```
    /// # use lanefuse::{Attention, DType, Device, Tensor};
    /// let device = Device::open("auto")?;
    /// let zeros = Tensor::zeros(&device, DType::F32, &[1, 1, 8])?;
    /// let values = Tensor::from_slice(&device, &[1, 1, 8], &[6f32; 8])?;
    /// let (sinks, out) = (Tensor::zeros(&device, DType::F32, &[1])?, Tensor::empty(&device, DType::F32, &[1, 1, 8])?);
    ///
    /// // The only key and the sink have the same score.
    /// Attention::new(&zeros, &zeros, &values).sinks(&sinks).run(&out)?;
    /// assert_eq!(out.to_vec::<f32>()?, [3.; 8]);
    /// # Ok::<(), lanefuse::Error>(())
    /// ```
    pub fn sinks(self, sinks: impl Into<Option<&'a Tensor>>) -> Self {
        Self { sinks: sinks.into(), ..self }
    }

    /// Makes `log_sums` natural logarithms, as flash-attn's and PyTorch's are, in both passes.
    pub fn natural_log(self, natural_log: bool) -> Self {
        Self { natural_log, ..self }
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
    /// `[heads, tokens]` or `[batch, heads, tokens]`, which gets the logarithm of each softmax's denominator. Its base is
    /// 2, unless [`natural_log`](Self::natural_log) is set.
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
        let backward = Some(Backward { out_gradient, gradients, of_sinks: None });
        out.device().run(&Pass { args: self, out, log_sums: Some(log_sums), backward })
    }

    /// As [`backward`](Self::backward), and overwrites a fourth gradient: that of the [`sinks`](Self::sinks), with their
    /// type and shape.
    pub fn backward_with_sinks(
        self,
        out: &Tensor,
        log_sums: &Tensor,
        out_gradient: &Tensor,
        [of_queries, of_keys, of_values, of_sinks]: [&Tensor; 4],
    ) -> Result<()> {
        let gradients = [of_queries, of_keys, of_values];
        let backward = Some(Backward { out_gradient, gradients, of_sinks: Some(of_sinks) });
        out.device().run(&Pass { args: self, out, log_sums: Some(log_sums), backward })
    }

    /// What turns a base-2 log sum into a stored one.
    fn log_sum_unit(&self) -> f32 {
        if self.natural_log { std::f32::consts::LN_2 } else { 1.0 }
    }

    fn scale_for(&self, head_size: usize) -> f32 {
        self.scale.unwrap_or(1.0 / (head_size as f32).sqrt())
    }

    /// How many keys a query sees before its own position, and after it.
    fn reach(&self) -> [usize; 2] {
        let both = self.window.map_or(MAX_TOKENS, |window| (window - 1).min(MAX_TOKENS));
        let [back, forward] = self.sides.map(|side| side.map_or(both, |keys| keys.min(both)));
        [back, if self.causal { 0 } else { forward }]
    }
}

#[derive(Clone, Copy)]
struct Backward<'a> {
    out_gradient: &'a Tensor,
    gradients: [&'a Tensor; 3],
    of_sinks: Option<&'a Tensor>,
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
const SINKS_GRADIENT: &str = "the sinks' gradient";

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
        let bounds = self.args.sequences.map_or(&[][..], Sequences::tensors);
        let operands = Operands::default().reads("sequences", bounds.first()).reads("sequences", bounds.get(1));
        let operands = operands.reads("sinks", self.args.sinks);
        let operands =
            INPUT_NAMES.into_iter().zip(self.args.inputs).fold(operands, |all, (name, input)| all.reads(name, input));
        let Some(Backward { out_gradient, gradients, of_sinks }) = self.backward else {
            return operands.writes("out", self.out).writes("log_sums", self.log_sums);
        };
        let operands =
            operands.reads("out", self.out).reads("log_sums", self.log_sums).reads("out_gradient", out_gradient);
        let operands = operands.writes(SINKS_GRADIENT, of_sinks);
        GRADIENT_NAMES.into_iter().zip(gradients).fold(operands, |all, (name, gradient)| all.writes(name, gradient))
    }

    fn check(&self, check: Checker) -> Result<()> {
        let Attention { inputs, window, scale, soft_cap, sequences, sinks, .. } = self.args;
        let Sizes { batches, queries, keys, heads, key_heads, head_size } = self.sizes()?;
        let (dtype, skip) = (inputs[0].dtype(), 4 - inputs[0].shape().len());
        check.dtype("queries", inputs[0], &DType::FLOATS)?;
        let (of_queries, of_keys) = ([batches, queries, heads, head_size], [batches, keys, key_heads, head_size]);
        let shapes = [&of_queries[skip..], &of_keys[skip..], &of_keys[skip..]];
        let mut tensors: Vec<_> = (0..3).map(|index| (INPUT_NAMES[index], inputs[index], shapes[index])).collect();
        tensors.push(("out", self.out, shapes[0]));
        if let Some(Backward { out_gradient, gradients, .. }) = self.backward {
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
            ensure!(check, skip == 1, "packed sequences go with tensors that have no batch axis");
            sequences.check(check, [queries, keys])?;
        }
        let of_sinks = self.backward.and_then(|backward| backward.of_sinks);
        ensure!(check, sinks.is_some() || of_sinks.is_none(), "{SINKS_GRADIENT} is asked for, but there are no sinks");
        for (name, tensor) in [("sinks", sinks), (SINKS_GRADIENT, of_sinks)] {
            tensor.map_or(Ok(()), |tensor| {
                check.is(name, tensor, DType::F32, &[heads]).and(check.contiguous(name, tensor))
            })?;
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
