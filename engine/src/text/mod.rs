//! From conversations to token ids, and back to text.

mod message;
mod python;
mod template;
mod tokenizer;
pub(crate) mod turns;

pub use message::{Conversation, Message, Role, ToolCall};
pub use template::ChatTemplate;
pub use tokenizer::{StreamDecoder, Tokenizer};
