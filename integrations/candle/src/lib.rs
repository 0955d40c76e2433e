#![doc = include_str!("../README.md")]

mod attention;
mod autograd;
mod backend;
mod loss;
mod optimizer;
mod views;

pub use attention::Attention;
pub use loss::LinearCrossEntropy;
pub use optimizer::{Adafactor, AdamW, ParamsAdafactor};
