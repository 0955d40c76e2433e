//! Problems to time, described by their shapes.

use std::fmt;

use super::{DecodeShape, Job, QuantShape, Work};
use crate::dispatch::Decision;
use crate::ops::fill_normal::fill_normal;
use crate::ops::kv_cache::CacheType;
use crate::ops::quant::QuantType;
use crate::verify::{self, Case};
use crate::{Algorithm, Attention, DType, Device, Matmul, Optimizer, Parameter, Result, Tensor};

/// One call of an op, on random inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Workload {
    Matmul(MatmulShape),
    Attention(AttentionShape),
    Optimizer {
        dtype: DType,
        algorithm: Algorithm,
        parameters: usize,
    },
    /// A few rows times quantised weights, counted in bytes.
    Matvec(QuantShape),
    QuantMatmul(QuantShape),
    DecodeAttention(DecodeShape),
    Copy {
        bytes: usize,
    },
}

/// A product of `[m, k]` and `[k, n]`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the names say it")]
pub struct MatmulShape {
    pub dtype: DType,
    /// `nt`, `nn` or `tn`, where `t` marks an operand that is stored transposed.
    pub layout: &'static str,
    pub batch: usize,
    /// m, n and k.
    pub sizes: [usize; 3],
}

/// Attention's forward pass, or its backward pass alone.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the names say it")]
pub struct AttentionShape {
    pub dtype: DType,
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub queries: usize,
    pub keys: usize,
    pub causal: bool,
    pub backward: bool,
}

impl Workload {
    /// Several times the largest last-level cache.
    pub const UNCACHED_BYTES: usize = 512 << 20;

    /// A single product.
    pub fn matmul(dtype: DType, layout: &'static str, sizes: [usize; 3]) -> Self {
        Self::Matmul(MatmulShape { dtype, layout, batch: 1, sizes })
    }

    /// A product with quantised weights.
    pub fn quant_matmul(quant_type: QuantType, dtype: DType, transposed: bool, sizes: [usize; 3]) -> Self {
        Self::QuantMatmul(QuantShape { quant_type, dtype, transposed, sizes })
    }

    /// The last `queries` of a sequence of `keys` tokens, in a cache of f16.
    pub fn decode_attention(dtype: DType, heads: [usize; 2], head_dim: usize, [queries, keys]: [usize; 2]) -> Self {
        Self::DecodeAttention(DecodeShape { dtype, cache_type: CacheType::F16, heads, head_dim, queries, keys })
    }

    /// Causal attention over one sequence, forward and then backward.
    pub fn attention(dtype: DType, [heads, kv_heads]: [usize; 2], head_dim: usize, tokens: usize) -> [Self; 2] {
        [false, true].map(|backward| {
            let (batch, queries, keys, causal) = (1, tokens, tokens, true);
            Self::Attention(AttentionShape { dtype, batch, heads, kv_heads, head_dim, queries, keys, causal, backward })
        })
    }

    /// Allocates the tensors and draws the inputs.
    pub fn prepare(self, device: &Device) -> Result<Job> {
        let mut inputs = Inputs { device, seed: 0 };
        match self {
            Self::Matmul(shape) => shape.prepare(inputs),
            Self::Attention(shape) => shape.prepare(inputs),
            Self::Matvec(shape) => shape.prepare(inputs, |_, bytes| Work::Bytes(bytes)),
            Self::QuantMatmul(shape) => shape.prepare(inputs, |flops, bytes| Work::Arithmetic { flops, bytes }),
            Self::DecodeAttention(shape) => shape.prepare(inputs),
            Self::Optimizer { dtype, algorithm, parameters } => optimizer_step(inputs, dtype, algorithm, parameters),
            Self::Copy { bytes } => {
                let from = inputs.draw(DType::F32, &[bytes / 4096, 1024])?;
                let to = Tensor::empty(device, DType::F32, from.shape())?;
                Ok(Job::new(device, Work::Bytes(2.0 * from.bytes() as f64), move || to.copy_from(&from)))
            }
        }
    }

    /// Which variant `device` would use, and why; `None` on the CPU and for an op without variants. Nothing is run.
    pub fn decision(self, device: &Device) -> Result<Option<Decision>> {
        let twin = device.dry_twin();
        let Some(gpu) = twin.gpu() else { return Ok(None) };
        gpu.dispatcher.lock().unwrap().decisions = Some(Vec::new());
        self.prepare(&twin)?.time(1)?;
        Ok(gpu.dispatcher.lock().unwrap().decisions.take().and_then(|mut decisions| decisions.pop()))
    }

    /// Holds one variant against the reference, on a problem like this one that the reference can afford.
    pub(super) fn case(self, variant: &'static str) -> Option<Case> {
        // A long length keeps its remainder, so the last tile is as ragged as the real one.
        let cut = |length: usize, limit: usize| length.min(limit + length % 128);
        match self {
            Self::Matmul(MatmulShape { dtype, layout, sizes: [m, n, k], .. }) => {
                let sizes = [cut(m, 256), cut(n, 256), cut(k, 1024)];
                Some(verify::matmul::cases::Problem::plain(dtype, layout, sizes).case(&[variant]))
            }
            Self::Attention(AttentionShape { dtype, heads, kv_heads, head_dim, queries, keys, .. }) => {
                let (lengths, group) = ([cut(queries, 256), cut(keys, 256)], (heads / kv_heads).min(2));
                Some(
                    verify::attention::cases::Problem::causal(dtype, &[lengths], [2 * group, 2], head_dim)
                        .case(&[variant]),
                )
            }
            Self::Matvec(shape) | Self::QuantMatmul(shape) => {
                Some(shape.case(shape.sizes.map(|length| cut(length, 256)), variant))
            }
            Self::DecodeAttention(shape) => Some(DecodeShape { keys: cut(shape.keys, 1024), ..shape }.case(variant)),
            Self::Optimizer { .. } | Self::Copy { .. } => None,
        }
    }
}

pub(super) struct Inputs<'a> {
    pub device: &'a Device,
    seed: u64,
}

impl Inputs<'_> {
    /// Random values, because zeros make a GPU look faster: they draw less power, so it clocks higher.
    pub fn draw(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let tensor = Tensor::empty(self.device, dtype, shape)?;
        self.seed += 1;
        fill_normal(&tensor, 1.0, self.seed)?;
        Ok(tensor)
    }
}

pub(super) fn product(factors: &[usize]) -> f64 {
    factors.iter().map(|&factor| factor as f64).product()
}

impl MatmulShape {
    fn prepare(self, mut inputs: Inputs) -> Result<Job> {
        let Self { dtype, layout, batch, sizes: [m, n, k] } = self;
        let mut operand = |rows, columns, transposed| match transposed {
            true => inputs.draw(dtype, &[batch, columns, rows])?.t(),
            false => inputs.draw(dtype, &[batch, rows, columns]),
        };
        let (a, b) = (operand(m, k, layout.starts_with('t'))?, operand(k, n, layout.ends_with('t'))?);
        let out = Tensor::empty(inputs.device, dtype, &[batch, m, n])?;
        let bytes = [&a, &b, &out].map(|tensor| tensor.bytes() as f64).iter().sum();
        let work = Work::Arithmetic { flops: product(&[2, batch, m, n, k]), bytes };
        Ok(Job::new(inputs.device, work, move || Matmul::new(&a, &b).run(&out)))
    }
}

impl AttentionShape {
    fn prepare(self, mut inputs: Inputs) -> Result<Job> {
        let (Self { dtype, batch, heads, head_dim, causal, .. }, device) = (self, inputs.device);
        let (of_queries, of_keys) =
            ([batch, self.queries, heads, head_dim], [batch, self.keys, self.kv_heads, head_dim]);
        let (queries, keys, values) =
            (inputs.draw(dtype, &of_queries)?, inputs.draw(dtype, &of_keys)?, inputs.draw(dtype, &of_keys)?);
        let new = |shape: &[usize]| Tensor::empty(device, dtype, shape);
        let (out, log_sums) = (new(&of_queries)?, Tensor::empty(device, DType::F32, &[batch, heads, self.queries])?);
        let (flops, bytes) = (self.forward_flops(), 2.0 * (queries.bytes() + keys.bytes()) as f64);
        if !self.backward {
            let forward = move || Attention::new(&queries, &keys, &values).causal(causal).forward(&out, &log_sums);
            return Ok(Job::new(device, Work::Arithmetic { flops, bytes }, forward));
        }
        Attention::new(&queries, &keys, &values).causal(causal).forward(&out, &log_sums)?;
        let out_gradient = inputs.draw(dtype, &of_queries)?;
        let gradients = [new(&of_queries)?, new(&of_keys)?, new(&of_keys)?];
        // The backward pass counts as five products, and the forward pass as two.
        Ok(Job::new(device, Work::Arithmetic { flops: 2.5 * flops, bytes: 2.0 * bytes }, move || {
            let attention = Attention::new(&queries, &keys, &values).causal(causal);
            attention.backward(&out, &log_sums, &out_gradient, gradients.each_ref())
        }))
    }

    /// A causal mask hides half of the square at the end of the keys, and queries before the first key see nothing.
    fn forward_flops(self) -> f64 {
        let square = self.queries.min(self.keys);
        let pairs = match self.causal {
            true => product(&[square, self.keys]) - product(&[square, square]) / 2.0,
            false => product(&[self.queries, self.keys]),
        };
        pairs * product(&[4, self.batch, self.heads, self.head_dim])
    }
}

fn optimizer_step(mut inputs: Inputs, dtype: DType, algorithm: Algorithm, count: usize) -> Result<Job> {
    // Matrices of a small model's size, and a vector for what is left.
    const SIDE: usize = 2048;
    let rows = count / SIDE;
    let matrices = (0..rows).step_by(SIDE).map(|first| vec![SIDE.min(rows - first), SIDE]);
    let shapes = matrices.chain([vec![count % SIDE]]).filter(|shape| shape[0] > 0);
    let parameters = shapes.map(|shape| Ok(Parameter::new(&inputs.draw(dtype, &shape)?, &inputs.draw(dtype, &shape)?)));
    let mut optimizer = Optimizer::new(&parameters.collect::<Result<Vec<_>>>()?, algorithm)?;
    // Weights and state are read and written, and gradients are read.
    let state: usize = optimizer.state().iter().map(|(_, tensor)| tensor.bytes()).sum();
    let bytes = product(&[3, count, dtype.size()]) + product(&[2, state]);
    Ok(Job::new(inputs.device, Work::Bytes(bytes), move || optimizer.step(1e-4, None)))
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let batches = |batch: usize| if batch == 1 { String::new() } else { format!(", batch {batch}") };
        match *self {
            Self::Matmul(MatmulShape { dtype, layout, batch, sizes: [m, n, k] }) => {
                write!(formatter, "matmul {dtype} {layout} {m} x {n} x {k}{}", batches(batch))
            }
            Self::Matvec(QuantShape { quant_type, sizes: [m, n, k], .. }) => {
                write!(formatter, "matvec {quant_type} {m} x {n} x {k}")
            }
            Self::QuantMatmul(QuantShape { quant_type, dtype, transposed, sizes: [m, n, k] }) => {
                let layout = if transposed { "nn" } else { "nt" };
                write!(formatter, "quant_matmul {quant_type} {dtype} {layout} {m} x {n} x {k}")
            }
            Self::DecodeAttention(DecodeShape {
                dtype,
                cache_type,
                heads: [heads, kv_heads],
                head_dim,
                queries,
                keys,
            }) => {
                write!(formatter, "decode_attention {dtype} {heads}/{kv_heads} heads of {head_dim}, ")?;
                write!(formatter, "{queries} x {keys} in {cache_type}")
            }
            Self::Attention(shape) => {
                let AttentionShape { dtype, heads, kv_heads, head_dim, queries, keys, .. } = shape;
                let pass = if shape.backward { "backward" } else { "forward" };
                let (mask, batches) = (if shape.causal { ", causal" } else { "" }, batches(shape.batch));
                write!(formatter, "attention {dtype} {pass} {heads}/{kv_heads} heads of {head_dim}, ")?;
                write!(formatter, "{queries} x {keys}{mask}{batches}")
            }
            Self::Optimizer { dtype, algorithm, parameters } => {
                let name = match algorithm {
                    Algorithm::AdamW(options) if options == options.eight_bit(true) => "adamw_8bit",
                    Algorithm::AdamW(_) => "adamw",
                    Algorithm::Adafactor(_) => "adafactor",
                };
                write!(formatter, "{name} {dtype} {parameters} parameters")
            }
            Self::Copy { bytes } => write!(formatter, "copy {} MiB", bytes >> 20),
        }
    }
}
