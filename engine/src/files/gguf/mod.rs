//! A model and its tokenizer in a GGUF file, or an adapter in one.

mod adapter;
mod fused;
mod origin;
mod reader;
mod rope;
pub(crate) mod spaces;
mod splitting;
mod tokenizer;
pub(crate) mod vocabulary;

pub(super) use adapter::GgufAdapter;
pub(super) use reader::GgufModel;
