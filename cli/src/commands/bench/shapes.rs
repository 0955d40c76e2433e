//! The flags that describe one op's problem.

use anyhow::ensure;
use clap::{Args, ValueEnum};
use lanefuse::internal::{AttentionShape, MAX_MATVEC_ROWS, MatmulShape, QuantShape, Workload};
use lanefuse::{Adafactor, AdamW, DType, QuantType};

use crate::values::{Float, count};

/// Past any op's own limit, and small enough that no size overflows.
const LONGEST: u64 = 1 << 28;

#[derive(Args)]
pub struct Matmul {
    /// Rows of the result
    #[arg(long, default_value_t = 4096, value_parser = count(LONGEST))]
    m: usize,
    /// Columns of the result
    #[arg(long, default_value_t = 4096, value_parser = count(LONGEST))]
    n: usize,
    /// The length of each sum
    #[arg(long, default_value_t = 4096, value_parser = count(LONGEST))]
    k: usize,
    /// How the operands are stored
    #[arg(long, value_enum, default_value_t = Layout::Nt)]
    layout: Layout,
    /// Products in one launch
    #[arg(long, default_value_t = 1, value_parser = count(LONGEST))]
    batch: usize,
    /// The type of the operands and the result
    #[arg(long, value_enum, default_value_t = Float::Bf16)]
    dtype: Float,
    /// Keep the second operand quantised, in a tensor type such as q4_k
    #[arg(long = "type", value_name = "TYPE", value_parser = tensor_type)]
    quant_type: Option<QuantType>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Layout {
    /// The second is transposed: a linear layer's forward pass
    Nt,
    /// Neither is: the gradient of its input
    Nn,
    /// The first is: the gradient of its weight
    Tn,
}

impl TryFrom<Matmul> for Workload {
    type Error = anyhow::Error;

    fn try_from(Matmul { m, n, k, layout, batch, dtype, quant_type }: Matmul) -> anyhow::Result<Self> {
        let (dtype, sizes) = (dtype.into(), [m, n, k]);
        let Some(quant_type) = quant_type else {
            return Ok(Self::Matmul(MatmulShape { dtype, layout: ["nt", "nn", "tn"][layout as usize], batch, sizes }));
        };
        ensure!(layout != Layout::Tn, "quantised weights have no gradient, so --type takes --layout nt or nn");
        ensure!(batch == 1, "a quantised product has no batches; leave out --batch or --type");
        Ok(Self::quant_matmul(quant_type, dtype, layout == Layout::Nn, sizes))
    }
}

#[derive(Args)]
pub struct Matvec {
    /// Rows of input
    #[arg(long, default_value_t = 1, value_parser = count(MAX_MATVEC_ROWS as u64))]
    m: usize,
    /// Rows of the matrix
    #[arg(long, default_value_t = 16384, value_parser = count(LONGEST))]
    n: usize,
    /// The length of each sum
    #[arg(long, default_value_t = 4096, value_parser = count(LONGEST))]
    k: usize,
    /// The matrix's tensor type, such as q8_0 or iq4_nl
    #[arg(long = "type", value_name = "TYPE", default_value = "q4_0", value_parser = tensor_type)]
    quant_type: QuantType,
}

pub fn tensor_type(name: &str) -> Result<QuantType, String> {
    let found = QuantType::all().find(|kind| kind.to_string().eq_ignore_ascii_case(name));
    found.ok_or_else(|| format!("use one of {}", tensor_types()))
}

pub fn tensor_types() -> String {
    Vec::from_iter(QuantType::all().map(|kind| kind.to_string().to_lowercase())).join(", ")
}

impl From<Matvec> for Workload {
    fn from(Matvec { m, n, k, quant_type }: Matvec) -> Self {
        Self::Matvec(QuantShape { quant_type, dtype: DType::BF16, transposed: false, sizes: [m, n, k] })
    }
}

#[derive(Args)]
pub struct Attention {
    /// Query heads
    #[arg(long, default_value_t = 32, value_parser = count(LONGEST))]
    heads: usize,
    /// Key and value heads [default: as many as --heads]
    #[arg(long, value_parser = count(LONGEST))]
    kv_heads: Option<usize>,
    /// The size of a head
    #[arg(long, default_value_t = 128, value_parser = count(LONGEST))]
    head_dim: usize,
    /// Queries in a sequence
    #[arg(long, default_value_t = 2048, value_parser = count(LONGEST))]
    queries: usize,
    /// Keys in a sequence [default: as many as --queries]
    #[arg(long, value_parser = count(LONGEST))]
    keys: Option<usize>,
    /// Sequences
    #[arg(long, default_value_t = 1, value_parser = count(LONGEST))]
    batch: usize,
    /// Hide the keys after each query
    #[arg(long)]
    causal: bool,
    /// Time the backward pass, and not the forward
    #[arg(long)]
    backward: bool,
    /// The type of every tensor
    #[arg(long, value_enum, default_value_t = Float::Bf16)]
    dtype: Float,
}

impl From<Attention> for Workload {
    fn from(flags: Attention) -> Self {
        let Attention { heads, head_dim, queries, batch, causal, backward, .. } = flags;
        let (dtype, kv_heads, keys) =
            (flags.dtype.into(), flags.kv_heads.unwrap_or(heads), flags.keys.unwrap_or(queries));
        Self::Attention(AttentionShape { dtype, batch, heads, kv_heads, head_dim, queries, keys, causal, backward })
    }
}

#[derive(Args)]
pub struct Optimizer {
    /// The rule
    #[arg(long, value_enum, default_value_t = OptimizerName::Adamw)]
    optim: OptimizerName,
    /// Weights in all tensors together
    #[arg(long, default_value_t = 1 << 26, value_parser = count(1 << 37))]
    parameters: usize,
    /// The type of the weights and their gradients
    #[arg(long, value_enum, default_value_t = Float::Bf16)]
    dtype: Float,
}

#[derive(Clone, Copy, ValueEnum)]
enum OptimizerName {
    Adamw,
    #[value(name = "adamw_8bit")]
    Adamw8Bit,
    Adafactor,
}

impl From<Optimizer> for Workload {
    fn from(Optimizer { optim, parameters, dtype }: Optimizer) -> Self {
        let algorithm = match optim {
            OptimizerName::Adamw => AdamW::new().into(),
            OptimizerName::Adamw8Bit => AdamW::new().eight_bit(true).into(),
            OptimizerName::Adafactor => Adafactor::new().into(),
        };
        Self::Optimizer { dtype: dtype.into(), algorithm, parameters }
    }
}
