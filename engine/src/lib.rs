//! Fine-tunes and runs language models.

pub mod data;
mod error;
pub mod export;
pub mod formats;
pub mod text;

pub use error::{Error, Result};
