//! Fine-tunes and runs language models, for the `lanefuse` command.
//!
//! The command is what is promised to stay: any release may change any of this crate.

#![doc(hidden)]

pub mod architecture;
pub mod cancel;
pub mod data;
mod error;
pub mod export;
pub mod files;
pub mod formats;
pub mod generate;
pub mod hub;
pub mod loader;
pub mod memory;
pub mod model;
mod remedy;
pub mod reply;
mod system;
pub mod text;
pub mod train;

pub use error::{Error, Result};
pub use remedy::{Bytes, Change, Remedy, Setting, Shortage};
