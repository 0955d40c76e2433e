//! Anthropic's Messages API: `/v1/messages` and `/v1/messages/count_tokens`.

mod conversation;
mod request;
mod response;

pub use request::{count_tokens, prepare};
pub use response::error;
