//! Tekken, Mistral's byte-level tokenizer. Some releases' `tokenizer.json` split text by another expression than the one that
//! the model was trained with.

use std::sync::Once;

use serde_json::Value;
use tokenizers::PreTokenizerWrapper;

use crate::formats::json::Object;

/// A word ends where a capital follows a small letter. llama.cpp knows the case of ASCII letters alone, so this is the
/// tokenizer's own expression, which the models were trained with.
pub(crate) const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// The tokens by which a tokenizer is known to be Mistral's.
const MARKS: [&str; 3] = ["[INST]", "[AVAILABLE_TOOLS]", "[TOOL_CALLS]"];

/// As in transformers, `fix_mistral_regex` in the `settings` says whether a wrong expression is replaced, and without it
/// there is a warning. Returns whether it was replaced.
pub(super) fn fix_regex(tokenizer: &mut tokenizers::Tokenizer, settings: &Object) -> tokenizers::Result<bool> {
    if MARKS.iter().any(|mark| tokenizer.token_to_id(mark).is_none()) {
        return Ok(false);
    }
    let mut steps = serde_json::to_value(tokenizer.get_pre_tokenizer())?;
    let ignores_case = |regex: &&mut Value| regex.as_str().is_some_and(|regex| !regex.contains(r"\p{Lu}"));
    let Some(regex) = steps.pointer_mut("/pretokenizers/0/pattern/Regex").filter(ignores_case) else {
        return Ok(false);
    };
    let fixes = settings.get("fix_mistral_regex").and_then(Value::as_bool);
    match fixes {
        Some(true) => {
            *regex = TEKKEN.into();
            tokenizer.with_pre_tokenizer(Some(serde_json::from_str::<PreTokenizerWrapper>(&steps.to_string())?));
        }
        Some(false) => {}
        None => {
            // One command may read the tokenizer several times.
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                tracing::warn!(
                    "tokenizer.json splits text by another expression than Mistral's models were trained with, so some \
                     words get the wrong tokens. In a local copy of the model, add \"fix_mistral_regex\": true to \
                     tokenizer_config.json, or false to keep the expression"
                );
            });
        }
    }
    Ok(fixes == Some(true))
}
