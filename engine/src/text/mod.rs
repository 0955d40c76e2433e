//! From conversations to token ids, and back to text.

mod call_ids;
pub(crate) mod harmony;
pub(crate) mod history;
pub(crate) mod infill;
mod long_text;
mod message;
mod python;
mod stops;
pub(crate) mod tekken;
mod template;
mod thoughts;
mod tokenizer;
mod tokenizer_config;
pub(crate) mod tool_schema;
pub(crate) mod training_template;
pub(crate) mod turns;

pub use infill::{Gap, InfillLayout, Infiller};
pub use long_text::Encoded;
pub use message::{Conversation, MAX_MESSAGES, Message, Role, ToolCall, wrapped_tool};
pub use stops::StopStrings;
pub(crate) use stops::before_partial;
pub use template::{ChatTemplate, TemplateSources};
pub use thoughts::{Thinking, ThoughtFormat};
pub use tokenizer::{StreamDecoder, Tokenizer};
