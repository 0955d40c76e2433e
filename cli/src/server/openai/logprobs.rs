//! The probabilities of a choice's tokens, in the two shapes that clients read.

use lanefuse_engine::generate::{Logprobs, Token, Vocabulary};
use serde_json::{Map, Value, json};

/// A token with its probabilities. Only the first of an echoed prompt has none.
struct Entry {
    id: u32,
    logprobs: Option<Logprobs>,
    /// The characters of the choice's text before it.
    offset: usize,
    is_echo: bool,
}

/// Those of the tokens that have not been sent.
#[derive(Default)]
pub struct Entries(Vec<Entry>);

impl Entries {
    pub fn add(&mut self, token: Token, offset: usize, is_echo: bool) {
        self.0.push(Entry { id: token.id, logprobs: token.logprobs, offset, is_echo });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The reply's tokens, as OpenAI's chat route and all of llama-server's list them.
    pub fn content(&self, vocabulary: &Vocabulary) -> Value {
        let describe = |id: u32, logprob: f32| {
            let bytes = bytes_of(id, vocabulary);
            json!({"id": id, "token": String::from_utf8_lossy(bytes), "bytes": bytes, "logprob": finite(logprob)})
        };
        let of_reply = self.0.iter().filter(|entry| !entry.is_echo);
        let items = of_reply.filter_map(|entry| {
            let Logprobs { drawn, top } = entry.logprobs.as_ref()?;
            let mut item = describe(entry.id, *drawn);
            item["top_logprobs"] = top.iter().map(|&(id, logprob)| describe(id, logprob)).collect();
            Some(item)
        });
        items.collect()
    }

    /// All tokens, in the four lists of OpenAI's plain completions. A token is among its own alternatives.
    pub fn lists(&self, vocabulary: &Vocabulary) -> Value {
        let list = |item: &dyn Fn(&Entry) -> Value| Value::from_iter(self.0.iter().map(item));
        let alternatives = |entry: &Entry| {
            let Logprobs { drawn, top } = entry.logprobs.as_ref()?;
            let mut by_name = Map::new();
            // Of tokens that are spelt alike, the likeliest counts.
            for &(id, logprob) in top.iter().chain(&[(entry.id, *drawn)]) {
                by_name.entry(name_of(id, vocabulary)).or_insert(finite(logprob).into());
            }
            Some(by_name)
        };
        let mut lists = json!({});
        lists["tokens"] = list(&|entry| name_of(entry.id, vocabulary).into());
        lists["token_logprobs"] = list(&|entry| entry.logprobs.as_ref().map(|own| finite(own.drawn)).into());
        lists["top_logprobs"] = list(&|entry| alternatives(entry).into());
        lists["text_offset"] = list(&|entry| entry.offset.into());
        lists
    }
}

/// A request for probabilities has been refused if the vocabulary cannot be read.
fn bytes_of(id: u32, vocabulary: &Vocabulary) -> &[u8] {
    vocabulary.bytes(id).unwrap_or_default()
}

/// As OpenAI spells a token: one that is not whole characters is `bytes:\xe2\x82`.
fn name_of(id: u32, vocabulary: &Vocabulary) -> String {
    let bytes = bytes_of(id, vocabulary);
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), String::from)
}

/// JSON has no infinity.
fn finite(logprob: f32) -> f32 {
    logprob.max(f32::MIN)
}
