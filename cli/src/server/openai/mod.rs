//! OpenAI's chat and text completions, with llama-server's extensions and its own `/completion`, which takes the same
//! members.

mod conversation;
mod infill;
mod logprobs;
mod request;
mod response;

pub use self::infill::infill_layout;
pub use conversation::apply_template;
pub use request::prepare;
pub use response::Api;
