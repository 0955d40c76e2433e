//! The API that is promised to other programs: a thin layer over what the `lanefuse` command runs.

mod fine_tune;
mod language_model;
mod reply_options;
mod reply_stream;

pub use fine_tune::{FineTune, TrainingEnd, TrainingStep};
pub use language_model::{ChatMessage, LanguageModel, ModelOptions};
pub use reply_options::ReplyOptions;
pub use reply_stream::{FinishReason, Piece, Reply};
