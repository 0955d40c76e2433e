//! A tokenizer in transformers' layout: `tokenizer.json`, and what `tokenizer_config.json` adds to it.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use tokenizers::AddedToken;

use super::{TemplateSources, Tokenizer, tekken};
use crate::formats::json::{self, Object};
use crate::{Error, Result};

impl Tokenizer {
    /// Reads a `tokenizer.json`. `settings` are those of `tokenizer_config.json`, and `rows` are the embedding's.
    /// `templates` take the place of those in the settings.
    pub(crate) fn read(
        path: &Path,
        settings: &Object,
        rows: usize,
        templates: Option<TemplateSources>,
        eos_tokens: Vec<u32>,
    ) -> Result<Self> {
        let damaged = |cause| Error::file(path, format!("is not a valid tokenizer ({cause}); download it again"));
        let mut inner: tokenizers::Tokenizer = json::read_text(path)?.parse().map_err(damaged)?;
        // A tokenizer that was saved after use remembers how that run cut and padded its rows.
        inner.with_padding(None).with_truncation(None).map_err(damaged)?;
        let named = settings.iter().filter(|(name, _)| name.ends_with("_token"));
        let extra = settings.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
        let named =
            Vec::from_iter(named.chain(extra).filter_map(|(name, token)| Some((name, added_token(token, true)?))));

        let before = inner.get_added_tokens_decoder();
        let listed = listed_tokens(settings).map_err(|problem| Error::file(path, problem))?;
        inner
            .add_tokens(listed.into_iter().filter(|token| !before.values().any(|known| known == token)))
            .map_err(damaged)?;
        let unnamed = ["additional_special_tokens", "extra_special_tokens"].map(|key| settings.get(key)?.as_array());
        let unnamed = unnamed.into_iter().flatten().flatten().filter_map(|token| added_token(token, true));
        for token in named.iter().map(|(_, token)| token.clone()).chain(unnamed) {
            let is_added = inner.get_added_vocabulary().get_vocab().contains_key(&token.content);
            // transformers gives a new one the next id even if the model has no row for it, and fails once it is used.
            if !is_added && (inner.token_to_id(&token.content).is_some() || inner.get_vocab_size(true) < rows) {
                inner.add_tokens([AddedToken { special: true, ..token }]).map_err(damaged)?;
            }
        }
        let splits_special_tokens = settings.get("split_special_tokens") == Some(&Value::Bool(true));
        inner.set_encode_special_tokens(splits_special_tokens);
        let is_fixed = tekken::fix_regex(&mut inner, settings).map_err(damaged)?;
        let is_amended = splits_special_tokens || is_fixed || inner.get_added_tokens_decoder() != before;

        let special_tokens = named.into_iter().map(|(name, token)| (name.clone(), token.content)).collect();
        let templates = templates.unwrap_or_else(|| listed_templates(settings));
        let mut tokenizer = Self::new(inner, special_tokens, templates, "", eos_tokens);
        tokenizer.is_amended = is_amended;
        Ok(tokenizer)
    }
}

/// Those of `added_tokens_decoder`. As in transformers, their ids only order them.
fn listed_tokens(settings: &Object) -> Result<Vec<AddedToken>, String> {
    let listed: Object = json::optional(settings, "added_tokens_decoder")?.unwrap_or_default();
    let parse = |(id, token): (&String, &Value)| {
        let parsed = id.parse::<u32>().ok().zip(added_token(token, false));
        parsed.ok_or_else(|| format!("the entry {id:?} of `added_tokens_decoder` in tokenizer_config.json is no token"))
    };
    Ok(listed.iter().map(parse).collect::<Result<BTreeMap<_, _>, _>>()?.into_values().collect())
}

/// From a token's text, or from an object with its `content` and its switches.
fn added_token(token: &Value, is_special: bool) -> Option<AddedToken> {
    let switch = |name: &str| token[name].as_bool();
    let special = switch("special").unwrap_or(is_special);
    Some(AddedToken {
        content: token.get("content").unwrap_or(token).as_str()?.into(),
        single_word: switch("single_word").unwrap_or(false),
        lstrip: switch("lstrip").unwrap_or(false),
        rstrip: switch("rstrip").unwrap_or(false),
        normalized: switch("normalized").unwrap_or(!special),
        special,
    })
}

fn listed_templates(settings: &Object) -> TemplateSources {
    match settings.get("chat_template") {
        Some(Value::Array(named)) => {
            named.iter().filter_map(|one| one["name"].as_str().zip(one["template"].as_str())).collect()
        }
        Some(Value::Object(named)) => named.iter().filter_map(|(name, one)| Some((&**name, one.as_str()?))).collect(),
        single => TemplateSources::single(single.and_then(Value::as_str).unwrap_or_default()),
    }
}
