//! The operations. Each has its arguments and their checks, its launch plan, and its version for the CPU. Its f64
//! reference and its test cases are in the folder of the same name under `verify`.

pub(crate) mod attention;
pub(crate) mod column_sum;
pub(crate) mod convolution;
pub(crate) mod cross_entropy;
pub(crate) mod decode_attention;
pub(crate) mod delta_rule;
pub(crate) mod dropout;
pub(crate) mod embedding;
pub(crate) mod fill_normal;
pub(crate) mod gated_activation;
pub(crate) mod kv_cache;
pub(crate) mod lora;
pub(crate) mod matmul;
pub(crate) mod optimizer;
pub(crate) mod quant;
pub(crate) mod rms_norm;
pub(crate) mod rope;
pub(crate) mod router;
pub(crate) mod sample;
pub(crate) mod scale;
pub(crate) mod soft_cap;
pub(crate) mod spans;
mod weights;
