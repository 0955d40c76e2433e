//! From conversations to token ids, and back to text.

mod history;
mod long_text;
mod message;
mod python;
mod template;
mod tokenizer;
mod tokenizer_config;
pub(crate) mod training_template;
pub(crate) mod turns;

pub use long_text::Encoded;
pub use message::{Conversation, MAX_MESSAGES, Message, Role, ToolCall, wrapped_tool};
pub use template::{ChatTemplate, TemplateSources};
pub use tokenizer::{StreamDecoder, Tokenizer};
