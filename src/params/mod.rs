//! The kernels' argument structs. `ci/bindings` generates this folder from `hip/params/`.

pub mod activation;
pub mod attention;
pub mod copy;
pub mod decoder;
pub mod experts;
pub mod kv_cache;
pub mod lora;
pub mod matmul;
pub mod optimizer;
pub mod quant;
pub mod recurrent;
pub mod router;
pub mod sample;
