//! GGUF, llama.cpp's file format: metadata, a table of tensors, and then their data.

mod config;
mod description;
mod file_type;
mod fused;
mod header;
mod origin;
mod place;
mod quantise;
mod reader;
mod tokenizer;
mod types;
pub(crate) mod vocabulary;
pub(crate) mod writer;

pub(super) use config::GgufConfig;
pub(crate) use description::Description;
pub use file_type::FileType;
pub(super) use header::{Settings, is_cut_short as header_is_cut_short};
pub use place::GgufTensor;
pub(crate) use place::{Place, ROPE_DIVISORS};
pub(crate) use quantise::random_blocks;
pub(super) use reader::GgufModel;
pub(crate) use types::{Metadata, TensorInfo, TensorType, Value};

const MAGIC: &[u8; 4] = b"GGUF";
const VERSION: u32 = 3;
/// Where each tensor's data starts, unless `general.alignment` says otherwise.
const ALIGNMENT: usize = 32;
