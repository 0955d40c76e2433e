//! A tokenizer as GGUF metadata.

use serde_json::Value as Json;

use super::spaces;
use super::splitting::SplittingRule;
use crate::Result;
use crate::formats::gguf::{Metadata, Value};
use crate::reply::MARKS;
use crate::text::Tokenizer;

/// The discriminants are llama.cpp's.
#[derive(Clone, Copy)]
pub(super) enum TokenKind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

/// The metadata of a model that has no tokenizer.
pub(crate) fn none() -> Metadata {
    vec![("tokenizer.ggml.model".into(), Value::String("none".into()))]
}

/// The metadata of `tokenizer`, padded to the embedding's `rows`, or `None` if llama.cpp would split text otherwise.
pub(crate) fn metadata(tokenizer: &Tokenizer, rows: usize) -> Result<Option<Metadata>> {
    let definition = tokenizer.definition()?;
    if definition["model"]["type"] != "BPE" {
        return Ok(None);
    }
    let text = |text: &str| Value::String(text.into());
    let merges = list(&definition["model"]["merges"]).filter_map(|pair| pair[0].as_str().zip(pair[1].as_str()));
    let listed = Value::Array(merges.clone().map(|(left, right)| Value::String(format!("{left} {right}"))).collect());
    let falls_back = definition["model"]["byte_fallback"] == true;
    let splits = steps(&definition["pre_tokenizer"]);
    let prefixed = falls_back && spaces::adds_prefix(tokenizer, steps(&definition["normalizer"]), splits);
    // Gemma's tokenizer is the one that splits at spaces after it has replaced them all.
    let is_gemma = falls_back && !prefixed && definition["pre_tokenizer"]["pattern"]["String"] == " ";
    let mut settings = if is_gemma {
        vec![("model", text("gemma4")), ("merges", listed), ("add_space_prefix", Value::Bool(false))]
    } else if falls_back {
        // SentencePiece joins first the pair that makes the token of the highest score.
        let mut scores = vec![0.0; rows];
        for (rank, (left, right)) in merges.enumerate() {
            if let Some(id) = tokenizer.token_id(&format!("{left}{right}")).filter(|&id| scores[id as usize] == 0.0) {
                scores[id as usize] = -1.0 - rank as f32;
            }
        }
        vec![
            ("model", text("llama")),
            ("pre", text("default")),
            ("scores", Value::Array(scores.into_iter().map(Value::F32).collect())),
            ("add_space_prefix", Value::Bool(prefixed)),
        ]
    } else {
        let ignores_merges = definition["model"]["ignore_merges"] == true;
        let Some(rule) = SplittingRule::of_steps(splits, ignores_merges) else { return Ok(None) };
        vec![("model", text("gpt2")), ("pre", text(rule.names[0])), ("merges", listed)]
    };

    let (texts, kinds) =
        tokens(tokenizer, &definition, rows).map(|(text, kind)| (Value::String(text), Value::I32(kind as i32))).unzip();
    settings.extend([("tokens", Value::Array(texts)), ("token_type", Value::Array(kinds))]);

    let bos = tokenizer.special_token("bos_token");
    // GGUF can close a text with EOS alone, and Qwen3-Embedding closes it with another token than its own EOS.
    let closing = tokenizer.frame()?[1].last().copied();
    let eos = closing.or(tokenizer.special_token("eos_token")).or(tokenizer.stop_tokens().first().copied());
    let ids = [
        ("bos_token_id", bos),
        ("eos_token_id", eos),
        ("eot_token_id", tokenizer.end_of_turn()),
        ("unknown_token_id", tokenizer.special_token("unk_token")),
        ("padding_token_id", tokenizer.special_token("pad_token")),
    ];
    settings.extend(ids.into_iter().filter_map(|(key, id)| Some((key, Value::U32(id?)))));
    let framed = tokenizer.encode("a")?;
    settings.push(("add_bos_token", Value::Bool(bos.is_some() && framed.first() == bos.as_ref())));
    settings.push(("add_eos_token", Value::Bool(eos.is_some() && framed.last() == eos.as_ref())));

    if !tokenizer.suppressed.is_empty() {
        let ids = tokenizer.suppressed.iter().map(|&id| Value::I32(id as i32));
        settings.push(("suppress_tokens", Value::Array(ids.collect())));
    }

    let mut metadata =
        Vec::from_iter(settings.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)));
    if let Ok(template) = tokenizer.template() {
        metadata.push(("tokenizer.chat_template".into(), text(template.source())));
        let others = || template.sources().others();
        metadata.extend(others().map(|(name, source)| (format!("tokenizer.chat_template.{name}"), text(source))));
        let names = Vec::from_iter(others().map(|(name, _)| text(name)));
        metadata.extend((!names.is_empty()).then(|| ("tokenizer.chat_templates".into(), Value::Array(names))));
    }
    Ok(Some(metadata))
}

fn tokens(tokenizer: &Tokenizer, definition: &Json, rows: usize) -> impl Iterator<Item = (String, TokenKind)> {
    let model = &definition["model"];
    let is_byte = |text: &str| model["byte_fallback"] == true && text.len() == 6 && text.starts_with("<0x");
    let learnt = model["vocab"].as_object().into_iter().flatten();
    let learnt =
        learnt.map(|(text, id)| (id, &**text, if is_byte(text) { TokenKind::Byte } else { TokenKind::Normal }));
    let added = list(&definition["added_tokens"]).filter_map(|token| {
        let text = token["content"].as_str()?;
        // llama.cpp hides control tokens, and those that divide a reply must reach whoever takes it apart.
        let is_stop = tokenizer.stop_tokens().iter().any(|&stop| token["id"] == stop);
        let is_hidden = token["special"] == true && (is_stop || !MARKS.contains(&text));
        Some((&token["id"], text, if is_hidden { TokenKind::Control } else { TokenKind::UserDefined }))
    });
    let mut tokens = Vec::from_iter((0..rows).map(|id| (format!("[PAD{id}]"), TokenKind::Unused)));
    for (id, text, kind) in learnt.chain(added) {
        if let Some(token) = id.as_u64().and_then(|id| tokens.get_mut(id as usize)) {
            *token = (text.into(), if model["unk_token"] == text { TokenKind::Unknown } else { kind });
        }
    }
    tokens.into_iter()
}

/// The steps of a normaliser or a pre-tokenizer, which may be a sequence or a single one.
fn steps(stage: &Json) -> &[Json] {
    let sequence = stage["normalizers"].as_array().or(stage["pretokenizers"].as_array());
    sequence.map_or(std::slice::from_ref(stage), Vec::as_slice)
}

fn list(array: &Json) -> impl Iterator<Item = &Json> + Clone {
    array.as_array().into_iter().flatten()
}
