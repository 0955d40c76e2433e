//! OpenAI's chat and text completions, with llama-server's extensions and its own `/completion`, which takes the same
//! members.

mod call_arguments;
mod conversation;
mod fields;
mod request;
mod response;

pub use request::prepare;
pub use response::Api;
