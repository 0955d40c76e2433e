//! A model and its tokenizer in a GGUF file.

mod fused;
mod origin;
mod reader;
mod rope;
pub(crate) mod spaces;
mod splitting;
mod tokenizer;
pub(crate) mod vocabulary;

pub(super) use reader::GgufModel;
