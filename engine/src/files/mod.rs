//! The files of a model or an adapter: a folder in transformers' or peft's layout, or a GGUF file, here or on the hub.

mod adapter;
mod base_model;
mod checkpoint;
mod folder;
pub(crate) mod gguf;
mod lora_config;
mod lora_targets;
mod pooling;
mod sampling;
mod side_files;
mod switchable;

pub use adapter::{Adapter, LoraWeights};
pub use folder::ModelFolder;
pub use lora_config::LoraConfig;
pub(crate) use lora_targets::ExpertTarget;
pub use pooling::Pooling;
pub use sampling::SamplingDefaults;
pub use side_files::SideFiles;
pub use switchable::SwitchableAdapter;
