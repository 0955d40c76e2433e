//! The files that models and adapters are kept in.

mod adapter;
pub mod atomic;
mod base_model;
mod checkpoint;
mod config;
mod config_json;
mod convention;
mod dtype;
mod families;
mod folder;
pub(crate) mod gguf;
mod hub;
pub(crate) mod json;
mod lora_config;
mod rope;
mod sampling;
mod shapes;
mod side_files;
mod weights;
mod weights_writer;

pub use adapter::{Adapter, LoraWeights};
pub use config::{ModelConfig, Projection};
pub use dtype::Dtype;
pub use families::Family;
pub use folder::ModelFolder;
pub use gguf::GgufTensor;
pub use hub::{HubOptions, Quantisation};
pub use json::{decoded, read_text};
pub use lora_config::LoraConfig;
pub use rope::{Rope, RopeScaling};
pub use sampling::SamplingDefaults;
pub use shapes::{AttentionShape, DeltaNetShape, DenseShape, ExpertsShape, FeedForward, Mixer};
pub use side_files::SideFiles;
pub use weights::{Mapped, Rows, Tensor, Weights};
pub use weights_writer::{SHARD_BYTES, TensorSpec, write_model_weights, write_safetensors};
