//! Runs and fine-tunes language models on [`lanefuse`]'s kernels. This is the engine of the `lanefuse` command.
//!
//! | To | Use | Example in `examples/` |
//! |---|---|---|
//! | Open a model | [`LanguageModel::open`], or [`ModelOptions`] for an adapter | `open_model.rs` |
//! | Stream a reply | [`LanguageModel::chat`] or [`LanguageModel::complete`] | `stream_reply.rs` |
//! | Fine-tune, in full or with LoRA | [`FineTune`] | `fine_tune.rs` |
//!
//! ```no_run
//! use lanefuse::Device;
//! use lanefuse_engine::{ChatMessage, LanguageModel, Piece, ReplyOptions};
//!
//! let mut model = LanguageModel::open(&Device::open("auto")?, "Qwen/Qwen3-0.6B")?;
//! for piece in model.chat(&[ChatMessage::user("Why is the sky blue?")], &ReplyOptions::new())? {
//!     if let Piece::Text(text) = piece? {
//!         print!("{text}");
//!     }
//! }
//! # Ok::<(), lanefuse_engine::Error>(())
//! ```
//!
//! # What is promised
//!
//! What these pages show stays, and so do the files that training writes. All else in the crate is hidden from them:
//! it serves the command, and any release may change it.
//!
//! Settings have the defaults of the command's flags and, for the most part, their names. The command has many more, so
//! the advice in an error or a warning may name a setting that is not here.
//!
//! # Warnings
//!
//! What is worth knowing but stops nothing goes to the `tracing` crate: that rows of the data were cut, say, or that a
//! part of the model runs on the CPU. Install a subscriber, such as `tracing-subscriber`'s, to see it.
//!
//! # Memory
//!
//! A model or a run is fitted into the memory that is free when it starts. A limit from
//! [`Device::set_memory_limit`](lanefuse::Device::set_memory_limit) still holds, but is not planned for: what would pass
//! it fails with an error that [is out of memory](Error::is_out_of_memory).

mod api;
mod error;
mod remedy;
mod system;

pub use api::{
    ChatMessage, FineTune, FinishReason, LanguageModel, ModelOptions, Piece, Reply, ReplyOptions, TrainingEnd,
    TrainingStep,
};
pub use error::{Error, Result};

// The rest is for the `lanefuse` command alone.
#[doc(hidden)]
pub mod architecture;
#[doc(hidden)]
pub mod cancel;
#[doc(hidden)]
pub mod data;
#[doc(hidden)]
pub mod devices;
#[doc(hidden)]
pub mod export;
#[doc(hidden)]
pub mod files;
#[doc(hidden)]
pub mod formats;
#[doc(hidden)]
pub mod generate;
#[doc(hidden)]
pub mod hub;
#[doc(hidden)]
pub mod loader;
#[doc(hidden)]
pub mod memory;
#[doc(hidden)]
pub mod model;
#[doc(hidden)]
pub mod reply;
#[doc(hidden)]
pub mod text;
#[doc(hidden)]
pub mod train;

#[doc(hidden)]
pub use remedy::{Bytes, Change, Remedy, Setting, Shortage};
