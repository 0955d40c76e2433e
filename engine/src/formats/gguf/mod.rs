//! GGUF, llama.cpp's file format: metadata, a table of tensors, and then their data.

pub(crate) mod header;
mod quantise;
mod types;
pub(crate) mod writer;

pub(crate) use header::{Settings, is_cut_short as header_is_cut_short};
pub(crate) use quantise::random_blocks;
pub(crate) use types::{Metadata, TensorInfo, TensorType, Value};

const MAGIC: &[u8; 4] = b"GGUF";
const VERSION: u32 = 3;
/// Where each tensor's data starts, unless `general.alignment` says otherwise.
const ALIGNMENT: usize = 32;
