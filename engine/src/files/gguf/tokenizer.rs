//! The tokenizer that GGUF metadata describes, which gives the ids that llama.cpp gives.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde_json::{Value as Json, json};
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, BpeBuilder, Merges, Vocab};

use super::spaces;
use super::splitting::SplittingRule;
use super::vocabulary::TokenKind;
use crate::formats::gguf::header::{Item, Settings};
use crate::text::infill::INFILL_TOKENS;
use crate::text::{TemplateSources, Tokenizer};

/// The settings that name a token which ends generation.
const END_SETTINGS: [&str; 6] = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"];

/// llama.cpp takes these for control tokens that end generation, whatever the file says of them. Beside Harmony's
/// tokens, [`Tokenizer::new`] takes `<|end|>` out again.
const END_TOKENS: [&str; 19] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<EOT>",
    "</s>",
    "<｜end▁of▁sentence｜>",
    "<|fim_pad|>",
    "<|repo_name|>",
    "<reponame>",
    "<|file_sep|>",
];

/// The work of finding SentencePiece's merges grows with the square of this. Its pieces have at most 16 characters.
const MAX_PIECE_BYTES: usize = 256;

type Result<T> = std::result::Result<T, String>;

/// What differs between the kinds of tokenizer.
struct Scheme {
    /// The stages of a `tokenizer.json` around its model.
    stages: Json,
    model: BpeBuilder,
    /// For a file that does not say: whether text opens with BOS, and the ids of BOS and EOS.
    defaults: (bool, Option<u32>, Option<u32>),
}

pub(super) fn is_present(settings: &Settings) -> Result<bool> {
    Ok(!matches!(settings.get("tokenizer.ggml.model")?, None | Some("none" | "no_vocab")))
}

/// `rows` are the embedding's. `templates` take the place of the file's own.
pub(super) fn read(settings: &Settings, rows: usize, templates: Option<TemplateSources>) -> Result<Tokenizer> {
    if !is_present(settings)? {
        return Err("has no tokenizer, so it is good only for `lanefuse bench model`".into());
    }
    let texts: Vec<&str> = settings.list("tokenizer.ggml.tokens")?.ok_or("`tokenizer.ggml.tokens` is missing")?;
    if texts.len() > rows {
        return Err(format!("has {} tokens, but its embedding has {rows} rows", texts.len()));
    }
    let kinds = per_token(settings, "tokenizer.ggml.token_type", texts.len(), TokenKind::Normal as u32)?;
    // In Gemma 4's vocabulary, `</s>` is a tag of HTML.
    let has_html = texts.contains(&"<|tool_response>");
    let end_tokens = Vec::from_iter(END_TOKENS.into_iter().filter(|&text| !(has_html && text == "</s>")));
    let is_phi3 = spaces::names_phi3(settings.get("general.name")?.unwrap_or_default());
    let swallows_space = |text| is_phi3 && spaces::strips_in_phi3(text);
    let (mut ids, mut added) = (Vocab::default(), Vec::new());
    for ((&text, kind), id) in texts.iter().zip(kinds).zip(0..) {
        let is = |expected: TokenKind| kind == expected as u32;
        if text.is_empty() || is(TokenKind::Unused) {
            continue;
        }
        if let Some(earlier) = ids.insert(text.into(), id) {
            return Err(format!("its tokens {earlier} and {id} are the same; download it again"));
        }
        let special = is(TokenKind::Control) || is(TokenKind::Unknown) || end_tokens.contains(&text);
        if special || is(TokenKind::UserDefined) {
            added.push(AddedToken::from(text, special).normalized(false).rstrip(swallows_space(text)));
        }
    }
    let scheme = settings.required("tokenizer.ggml.model")?;
    let Scheme { mut stages, model, defaults: (opens, bos, eos) } = match scheme {
        "gpt2" => byte_level(settings, ids)?,
        "llama" => sentence_piece(settings, ids, texts.len())?,
        "gemma4" => gemma4(settings, ids)?,
        other => return Err(format!("the tokenizer {other:?} is not supported, only gpt2, llama and gemma4")),
    };

    let prepending = "tokenizer.ggml.metaspace.prepend_scheme";
    if let Some(scheme) = settings.get::<&str>(prepending)?.filter(|&scheme| scheme != "never") {
        return Err(format!("`{prepending}` is {scheme:?}, but only \"never\" is supported"));
    }
    let composes = settings.get("tokenizer.ggml.normalizer.nfc")? == Some(true) && stages["normalizer"].is_null();
    if composes {
        stages["normalizer"] = json!({"type": "NFC"});
    }

    // llama.cpp ignores an id that names no token.
    let token = |name: &str, default: Option<u32>| -> Result<Option<(u32, &str)>> {
        let id = settings.get(&format!("tokenizer.ggml.{name}_token_id"))?.or(default);
        Ok(id.and_then(|id| Some((id, *texts.get(id as usize)?))))
    };
    let (bos, eos) = (token("bos", bos)?, token("eos", eos)?);
    // Gemma 4 needs its BOS, and llama.cpp adds it even where a file says not to.
    let opens = scheme == "gemma4" || settings.get("tokenizer.ggml.add_bos_token")?.unwrap_or(opens);
    let closes = settings.get("tokenizer.ggml.add_eos_token")?.unwrap_or(false);
    stages["post_processor"] = frame(bos.filter(|_| opens), eos.filter(|_| closes));
    stages["model"] = json!({"type": "BPE", "vocab": {}, "merges": []});
    let invalid = |cause| format!("its tokenizer is not valid ({cause}); download it again");
    let mut inner: tokenizers::Tokenizer = stages.to_string().parse().map_err(invalid)?;
    inner.with_model(model.build().map_err(invalid)?).add_tokens(added).map_err(invalid)?;

    let mut stops = Vec::from_iter(eos.map(|(id, _)| id));
    for name in END_SETTINGS {
        stops.extend(token(name, None)?.map(|(id, _)| id));
    }
    stops.extend(end_tokens.iter().filter_map(|text| inner.token_to_id(text)));
    let named = [("bos", bos), ("eos", eos), ("unk", token("unknown", None)?), ("pad", token("padding", None)?)];
    let named = named.into_iter().filter_map(|(name, token)| Some((format!("{name}_token"), token?.1.into())));
    let templates = templates.map_or_else(|| own_templates(settings), Ok)?;
    // llama.cpp opens a conversation with BOS even if the template does not write it.
    let opening = bos.filter(|_| opens).map_or("", |(_, text)| text);
    let mut tokenizer = Tokenizer::new(inner, BTreeMap::from_iter(named), templates, opening, stops);
    tokenizer.suppressed = settings.list("tokenizer.ggml.suppress_tokens")?.unwrap_or_default();
    for (id, (names, _)) in tokenizer.infill_tokens.iter_mut().zip(INFILL_TOKENS) {
        for name in names {
            *id = id.or(token(name, None)?.map(|(id, _)| id));
        }
    }
    tokenizer.is_amended = composes;
    Ok(tokenizer)
}

fn own_templates(settings: &Settings) -> Result<TemplateSources> {
    let named = settings.keys().filter_map(|key| match key.strip_prefix("tokenizer.chat_template")? {
        "" => Some((TemplateSources::DEFAULT, key)),
        ending => Some((ending.strip_prefix('.')?, key)),
    });
    named.map(|(name, key)| Ok((name, settings.required(key)?))).collect()
}

fn per_token<'a, T: Item<'a> + Clone>(settings: &Settings<'a>, key: &str, tokens: usize, default: T) -> Result<Vec<T>> {
    match settings.list(key)? {
        Some(values) if values.len() == tokens => Ok(values),
        Some(values) => Err(format!("`{key}` has {} values for {tokens} tokens; download it again", values.len())),
        None => Ok(vec![default; tokens]),
    }
}

fn byte_level(settings: &Settings, ids: Vocab) -> Result<Scheme> {
    let &SplittingRule { steps, ignores_merges, opens_with_bos, .. } =
        SplittingRule::named(settings.get("tokenizer.ggml.pre")?.unwrap_or("default"))?;
    let splits = steps.iter().filter_map(|&step| match step {
        "words" => None,
        "digits" => Some(json!({"type": "Digits", "individual_digits": true})),
        regex => Some(split(regex)),
    });
    let words = steps.contains(&"words");
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": words});
    let splits = Vec::from_iter(splits.chain([bytes.clone()]));
    let merges = listed_merges(settings, &ids)?;
    Ok(Scheme {
        stages: json!({"pre_tokenizer": {"type": "Sequence", "pretokenizers": splits}, "decoder": bytes}),
        model: BPE::builder().vocab_and_merges(ids, merges).ignore_merges(ignores_merges),
        defaults: (opens_with_bos, None, None),
    })
}

/// SentencePiece's spelling with a list of merges, none of which joins a line break to anything else.
fn gemma4(settings: &Settings, ids: Vocab) -> Result<Scheme> {
    let merges = listed_merges(settings, &ids)?;
    let mut stages = sentence_piece_stages(false);
    stages["pre_tokenizer"] = split(r"\n+");
    let model = BPE::builder().vocab_and_merges(ids, merges).byte_fallback(true);
    Ok(Scheme { stages, model, defaults: (true, None, None) })
}

fn split(regex: &str) -> Json {
    json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false})
}

fn listed_merges(settings: &Settings, ids: &Vocab) -> Result<Merges> {
    let merge = |(rank, text): (usize, &str)| match text.split_once(' ') {
        Some((left, right)) if [left, right, &[left, right].concat()].iter().all(|part| ids.contains_key(*part)) => {
            Ok((left.into(), right.into()))
        }
        _ => Err(format!("its merge {rank} does not join two tokens into a third; download it again")),
    };
    let merges: Vec<&str> = settings.list("tokenizer.ggml.merges")?.ok_or("`tokenizer.ggml.merges` is missing")?;
    merges.into_iter().enumerate().map(merge).collect()
}

/// SentencePiece joins first the neighbours that make the token of the highest score, which is BPE with every way of
/// cutting a token in two as a merge.
fn sentence_piece(settings: &Settings, ids: Vocab, tokens: usize) -> Result<Scheme> {
    let scores = per_token(settings, "tokenizer.ggml.scores", tokens, 0f32)?;
    let mut cuts = Vec::new();
    for (text, &id) in &ids {
        if text.len() > MAX_PIECE_BYTES {
            return Err(format!("its token {id} has {} bytes, and the limit is {MAX_PIECE_BYTES}", text.len()));
        }
        let halves = text.char_indices().map(|(at, _)| text.split_at(at));
        let halves = halves.filter(|(left, right)| ids.contains_key(*left) && ids.contains_key(*right));
        cuts.extend(halves.map(|(left, right)| (scores[id as usize], (Reverse(left.len()), id), left, right)));
    }
    // Among equal scores it goes from the left, where the piece that has grown most is.
    cuts.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    let merges = Merges::from_iter(cuts.into_iter().map(|(_, _, left, right)| (left.into(), right.into())));
    Ok(Scheme {
        stages: sentence_piece_stages(settings.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true)),
        model: BPE::builder().vocab_and_merges(ids, merges).byte_fallback(true),
        defaults: (true, Some(1), Some(2)),
    })
}

/// Spaces are spelt `▁`. With `prefixed`, one goes before the text.
fn sentence_piece_stages(prefixed: bool) -> Json {
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if prefixed {
        normalizers.push(json!({"type": "Prepend", "prepend": "▁"}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    })
}

/// The stage that puts tokens before and after plain text.
fn frame(before: Option<(u32, &str)>, after: Option<(u32, &str)>) -> Json {
    let piece = |token: Option<(u32, &str)>| token.map(|(_, text)| json!({"SpecialToken": {"id": text, "type_id": 0}}));
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    let pieces = Vec::from_iter([piece(before), Some(text), piece(after)].into_iter().flatten());
    let define = |(id, text): (u32, &str)| (text.to_string(), json!({"id": text, "ids": [id], "tokens": [text]}));
    let tokens = serde_json::Map::from_iter(before.into_iter().chain(after).map(define));
    json!({"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": tokens})
}
