//! OpenAI's Responses API: `/v1/responses`. Nothing is stored, so each request holds its whole conversation.

mod conversation;
mod request;
mod response;
mod tools;

pub use request::prepare;
pub use response::error;
