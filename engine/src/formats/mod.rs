//! The containers that weights and settings are kept in: safetensors, GGUF and JSON. Nothing here knows what a model is.

pub mod atomic;
pub(crate) mod convention;
mod floats;
pub(crate) mod gguf;
pub(crate) mod json;
pub(crate) mod packed_experts;
pub(crate) mod weights;
pub(crate) mod weights_writer;

pub use floats::Floats;
pub(crate) use floats::stored_names;
pub use json::{decoded, read_text};
pub use weights::{Mapped, Rows, Tensor, Weights};
pub use weights_writer::{SHARD_BYTES, TensorSpec, write_model_weights, write_safetensors};

/// The file that describes a model in transformers' layout.
pub(crate) const CONFIG: &str = "config.json";
