//! White space beside special tokens, of which GGUF can say less than `tokenizer.json`.

use serde_json::Value as Json;

use crate::text::{Message, Role, Tokenizer};

/// Phi-3's marks swallow the white space after them. No key says so: llama.cpp looks for these in the model's name.
const PHI3_NAMES: [&str; 2] = ["phi3", "phi-3"];
/// The added tokens that leave the white space alone even then.
const PHI3_EXCEPTIONS: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];
const PHI3_MARKS: [&str; 3] = ["<|user|>", "<|assistant|>", "<|end|>"];
const MAX_LISTED_TOKENS: usize = 4;

/// Whether the model's `general.name` switches on Phi-3's rule.
pub(super) fn names_phi3(name: &str) -> bool {
    PHI3_NAMES.iter().any(|part| name.to_ascii_lowercase().contains(part))
}

/// Whether an added token swallows the white space after it under that rule.
pub(super) fn strips_in_phi3(token: &str) -> bool {
    !PHI3_EXCEPTIONS.contains(&token)
}

/// The `general.name` for a model called `name`: one that switches on Phi-3's rule exactly if `tokenizer` is Phi-3's. It
/// warns of tokens that will treat white space otherwise than they do now.
pub(crate) fn model_name(name: &str, tokenizer: Option<&Tokenizer>) -> String {
    let is_phi3 = tokenizer.is_some_and(is_phi3);
    let added = tokenizer.into_iter().flat_map(Tokenizer::added_definitions);
    let changed = added.filter(|token| token.lstrip || token.rstrip != (is_phi3 && strips_in_phi3(&token.content)));
    let mut changed = Vec::from_iter(changed.map(|token| token.content.as_str()));
    if !changed.is_empty() {
        changed.sort_unstable();
        tracing::warn!(
            "GGUF cannot store `lstrip` and `rstrip`, so white space beside {} of the added tokens, such as {}, is \
             tokenised differently in the file. Keep white space away from them in prompts, or serve the folder",
            changed.len(),
            changed[..changed.len().min(MAX_LISTED_TOKENS)].join(" ")
        );
    }
    if is_phi3 {
        return if names_phi3(name) { name.into() } else { format!("{name} (phi3)") };
    }
    let mut name = name.to_string();
    for part in PHI3_NAMES {
        while let Some(at) = name.to_ascii_lowercase().find(part) {
            name.replace_range(at + "phi".len()..at + part.len(), "_3");
        }
    }
    name
}

fn is_phi3(tokenizer: &Tokenizer) -> bool {
    // Under Phi-3's name, llama.cpp does not load a model that lacks one of these.
    let loads = PHI3_EXCEPTIONS.into_iter().chain(["</s>"]).all(|token| tokenizer.token_id(token).is_some());
    let strips = |mark| tokenizer.added_definitions().any(|token| token.content == mark && token.rstrip);
    loads && PHI3_MARKS.into_iter().all(strips)
}

/// `add_space_prefix`, for a tokenizer with these steps of normalising and splitting.
///
/// With it, llama.cpp puts a space at the start of the text and after every special token. The scheme `first` puts one at the
/// start alone, so either value changes some texts. The one that keeps conversations as they are is taken.
pub(super) fn adds_prefix(tokenizer: &Tokenizer, normalizers: &[Json], splits: &[Json]) -> bool {
    if normalizers.iter().any(|step| step["type"] == "Prepend") {
        return true;
    }
    match splits.iter().find_map(|step| step["prepend_scheme"].as_str()) {
        None | Some("never") => false,
        Some("first") if chats_open_with_added_token(tokenizer) => {
            tracing::warn!(
                "GGUF cannot store the tokenizer's `prepend_scheme` of \"first\". Conversations keep their tokens, but \
                 plain text no longer gets a space before it; start such a prompt with a space"
            );
            false
        }
        Some("first") => {
            tracing::warn!(
                "GGUF cannot store the tokenizer's `prepend_scheme` of \"first\", so text after a special token gets a \
                 space before it. Send such a prompt as token ids, or serve the folder"
            );
            true
        }
        Some(_) => true,
    }
}

fn chats_open_with_added_token(tokenizer: &Tokenizer) -> bool {
    let ids = tokenizer.encode_prompt(&vec![Message::new(Role::User, "?")].into()).unwrap_or_default();
    ids.first().is_some_and(|&first| tokenizer.added_ids().any(|id| id == first))
}
