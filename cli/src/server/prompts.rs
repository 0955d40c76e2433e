//! A request's prompts or inputs, of which it may have several.

use lanefuse_engine::cancel;
use lanefuse_engine::generate::check_prompt;
use serde::Deserialize;
use serde_json::Value;

use super::Server;
use super::error::{ApiError, Result};

/// The most replies or embeddings that one request may ask for.
const MAX_RESULTS: usize = 2048;
/// The most tokens of all their prompts together.
const MAX_TOKENS: usize = 1 << 23;

/// What is to be made of each prompt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// So many replies.
    Replies(usize),
    Embedding,
}

impl Server {
    /// The tokens of each prompt in the member `name`.
    ///
    /// As in llama-server, a list that holds a token id is one prompt, and any other is a list of prompts.
    pub fn prompts(&self, name: &str, given: &Value, purpose: Purpose) -> Result<Vec<Vec<u32>>> {
        let choices = if let Purpose::Replies(count) = purpose { count } else { 1 };
        let listed = given.as_array().filter(|items| !items.is_empty() && !items.iter().any(Value::is_number));
        let listed = listed.map_or(std::slice::from_ref(given), Vec::as_slice);
        let results = listed.len() * choices;
        if results > MAX_RESULTS {
            return Err(ApiError::invalid(format!(
                "`{name}` asks for {results} results, and the limit is {MAX_RESULTS}"
            )));
        }
        let (mut prompts, mut tokens) = (Vec::new(), 0);
        for (index, prompt) in listed.iter().enumerate() {
            cancel::check()?;
            let prompt = self.prompt(name, prompt, purpose).map_err(|error| match listed.len() {
                1 => error,
                _ => ApiError { message: format!("`{name}[{index}]`: {}", error.message), ..error },
            })?;
            tokens += choices * prompt.len();
            if tokens > MAX_TOKENS {
                return Err(ApiError::invalid(format!("`{name}` is over the limit of {MAX_TOKENS} tokens in all")));
            }
            prompts.push(prompt);
        }
        Ok(prompts)
    }

    /// Text, or a list of token ids and texts.
    fn prompt(&self, name: &str, prompt: &Value, purpose: Purpose) -> Result<Vec<u32>> {
        if prompt.as_array().is_some_and(Vec::is_empty) {
            return Err(ApiError::invalid(format!("the list is empty, but `{name}` needs a text or token ids")));
        }
        let wrong = || ApiError::invalid(format!("`{name}` must be a text, a list of token ids, or a list of those"));
        let mut tokens = Vec::new();
        for (index, part) in prompt.as_array().map_or(std::slice::from_ref(prompt), Vec::as_slice).iter().enumerate() {
            match part {
                Value::String(text) => {
                    tokens.extend(self.encode(text, index == 0, tokens.len())?);
                    if index == 0 && purpose == Purpose::Embedding {
                        tokens.extend(self.tokenizer.omitted_closing(text)?);
                    }
                }
                id => tokens.push(u32::deserialize(id).map_err(|_| wrong())?),
            }
        }
        check_prompt(&tokens, self.budget.context(), self.config.vocabulary)?;
        Ok(tokens)
    }
}
