//! Text to token ids and back.

use std::collections::BTreeMap;

use serde_json::Value;

use super::turns::TurnMarks;
use super::{ChatTemplate, Conversation, TemplateSources, harmony};
use crate::{Error, Result};

/// A model's tokenizer, with its special tokens and chat template.
pub struct Tokenizer {
    pub(super) inner: tokenizers::Tokenizer,
    /// By the names that templates use, such as `bos_token`.
    special_tokens: BTreeMap<String, String>,
    template: Option<ChatTemplate>,
    /// What every conversation starts with.
    opening: String,
    stop_tokens: Vec<u32>,
    end_of_turn: Option<u32>,
    vocabulary: usize,
    /// The ids that the model must never draw.
    pub(crate) suppressed: Vec<u32>,
    /// Those of [`INFILL_TOKENS`](super::infill::INFILL_TOKENS) that the model's file names.
    pub(crate) infill_tokens: [Option<u32>; 6],
    /// An id that the model has no embedding for, and so cannot read or learn.
    pub(crate) without_row: Option<u32>,
    /// Whether settings beside the vocabulary change how text is split. The first release ignored those.
    pub(crate) is_amended: bool,
}

impl Tokenizer {
    /// Every conversation starts with `opening`, whether or not the template writes it.
    pub(crate) fn new(
        inner: tokenizers::Tokenizer,
        special_tokens: BTreeMap<String, String>,
        templates: TemplateSources,
        opening: &str,
        eos_tokens: Vec<u32>,
    ) -> Self {
        let template = (!templates.is_empty()).then(|| ChatTemplate::new(templates, &special_tokens, opening));
        let vocabulary = inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1);

        let mut tokenizer = Self {
            inner,
            special_tokens,
            template,
            opening: opening.into(),
            stop_tokens: eos_tokens,
            end_of_turn: None,
            vocabulary,
            suppressed: Vec::new(),
            infill_tokens: [None; 6],
            without_row: None,
            is_amended: false,
        };
        let marks = tokenizer.template.as_ref().and_then(|template| TurnMarks::find(template, &tokenizer).ok());
        tokenizer.end_of_turn = marks.and_then(|marks| tokenizer.token_id(marks.end_of_turn()?));
        let mut listed = std::mem::take(&mut tokenizer.stop_tokens);
        // As in llama.cpp, Harmony is known by its tokens, and they outrank what the model's files list.
        let mut message_end = None;
        if let [Some(answer), Some(call)] = harmony::STOPS.map(|token| tokenizer.token_id(token)) {
            listed.extend([answer, call]);
            message_end = tokenizer.token_id(harmony::END);
            tokenizer.end_of_turn = tokenizer.end_of_turn.map(|id| if Some(id) == message_end { answer } else { id });
        }
        for id in listed.into_iter().chain(tokenizer.special_token("eos_token")).chain(tokenizer.end_of_turn) {
            if !tokenizer.stop_tokens.contains(&id) && Some(id) != message_end {
                tokenizer.stop_tokens.push(id);
            }
        }
        tokenizer
    }

    /// One more than the highest id.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The ids that end a reply: those that the model lists, the tokenizer's end token, and the template's.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// The id of the token that is spelt exactly `token` in the vocabulary.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The id of a special token, by its name in `tokenizer_config.json`, such as `bos_token`.
    pub fn special_token(&self, name: &str) -> Option<u32> {
        self.token_id(self.special_tokens.get(name)?)
    }

    /// The model's chat template, or an error that says what to do without one.
    pub fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().ok_or_else(|| {
            Error::Template(
                "the model has no chat template, which conversations need. Use its instruct version, put a \
                 chat_template.jinja into its folder, or use plain text (in a dataset: `text` or `prompt`/`completion`)"
                    .into(),
            )
        })
    }

    /// This tokenizer, for whose chat template it is always the start of `date`.
    pub fn on_date(mut self, date: chrono::NaiveDate) -> Self {
        self.template = self.template.take().map(|template| template.on_date(date));
        self
    }

    /// A chat template of this source, which knows the special tokens.
    pub fn template_from(&self, source: &str) -> ChatTemplate {
        ChatTemplate::new(TemplateSources::single(source), &self.special_tokens, &self.opening)
    }

    /// The ids of plain text, after the opening token if the model has one and the text does not start with it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode_plain(text)?.get_ids().to_vec())
    }

    /// The closing tokens that [`encode`](Self::encode) leaves out, as it adds nothing to a `text` that starts with the
    /// opening token. An embedding needs them all the same.
    pub fn omitted_closing(&self, text: &str) -> Result<Vec<u32>> {
        if self.is_opened(text) { self.frame().map(|[_, closing]| closing) } else { Ok(Vec::new()) }
    }

    /// The ids of text that a chat template wrote, to which nothing is added.
    pub fn encode_rendered(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode_with_offsets(text, false)?.get_ids().to_vec())
    }

    /// The ids that ask the model for its next turn in `conversation`.
    pub fn encode_prompt(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        self.encode_rendered(&self.template()?.render_prompt(conversation)?)
    }

    /// The text of `ids`, special tokens included. An id that has no token gives no text.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(failed)
    }

    /// A decoder for ids that arrive one by one after `prompt`, on which the first one's leading space may depend.
    pub fn stream(&self, prompt: &[u32]) -> StreamDecoder<'_> {
        let mut stream = StreamDecoder { tokenizer: self, ids: Vec::new(), shown_ids: 0, shown: String::new() };
        // A token that holds part of a character would spoil the bytes after it.
        if let Some(&last) = prompt.last()
            && let Ok(text) = self.decode(&[last])
            && !text.contains(char::REPLACEMENT_CHARACTER)
        {
            (stream.ids, stream.shown_ids, stream.shown) = (vec![last], 1, text);
        }
        stream
    }

    /// How the vocabulary spells `id`.
    pub(crate) fn spelling(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// The text of `id`, if that is a control token.
    pub(crate) fn special(&self, id: u32) -> Option<&str> {
        let token = self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id)?;
        token.special.then_some(&token.content)
    }

    /// The token that the template ends a reply with.
    pub(crate) fn end_of_turn(&self) -> Option<u32> {
        self.end_of_turn
    }

    /// What `tokenizer.json` holds, in today's spelling whatever the file's age.
    pub(crate) fn definition(&self) -> Result<Value> {
        serde_json::to_value(&self.inner).map_err(|cause| failed(cause.into()))
    }

    pub(crate) fn encode_plain(&self, text: &str) -> Result<tokenizers::Encoding> {
        self.encode_with_offsets(text, !self.is_opened(text))
    }

    /// Whether `text` starts with the opening token.
    pub(super) fn is_opened(&self, text: &str) -> bool {
        self.special_tokens.get("bos_token").is_some_and(|bos| !bos.is_empty() && text.starts_with(bos))
    }

    /// Offsets are in bytes of `text`.
    pub(crate) fn encode_with_offsets(&self, text: &str, add_special: bool) -> Result<tokenizers::Encoding> {
        self.inner.encode(text, add_special).map_err(failed)
    }

    /// The tokens that are matched whole, before any other splitting, such as `<|im_end|>`.
    pub(super) fn added_tokens(&self) -> impl Iterator<Item = &str> {
        self.inner.get_added_vocabulary().get_vocab().keys().map(String::as_str)
    }

    /// The same, with how each is matched.
    pub(crate) fn added_definitions(&self) -> impl Iterator<Item = &tokenizers::AddedToken> {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().values()
    }

    /// Their ids.
    pub(crate) fn added_ids(&self) -> impl Iterator<Item = u32> {
        self.inner.get_added_vocabulary().get_vocab().values().copied()
    }

    pub(super) fn stop_texts(&self) -> impl Iterator<Item = String> {
        let ids = self.stop_tokens.iter().copied().chain(self.special_token("eos_token"));
        ids.filter_map(|id| self.inner.id_to_token(id)).filter(|text| self.added_tokens().any(|added| added == text))
    }
}

/// Turns ids into text as they arrive, and holds back a character until all of its bytes have.
pub struct StreamDecoder<'a> {
    tokenizer: &'a Tokenizer,
    /// The ids of the last piece given out, as context, and then those that are held back.
    ids: Vec<u32>,
    shown_ids: usize,
    /// The text of the first `shown_ids`.
    shown: String,
}

impl StreamDecoder<'_> {
    /// The text that `id` completes, which may be none.
    pub fn push(&mut self, id: u32) -> Result<String> {
        self.ids.push(id);
        let text = self.tokenizer.decode(&self.ids)?;
        if text.len() <= self.shown.len() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        let piece = self.unshown(&text)?;
        self.ids.drain(..self.shown_ids);
        self.shown_ids = self.ids.len();
        self.shown = self.tokenizer.decode(&self.ids)?;
        Ok(piece)
    }

    /// What is still held back, with U+FFFD for a character that was never completed.
    pub fn finish(self) -> Result<String> {
        self.unshown(&self.tokenizer.decode(&self.ids)?)
    }

    fn unshown(&self, text: &str) -> Result<String> {
        match text.strip_prefix(&self.shown) {
            Some(piece) => Ok(piece.into()),
            // SentencePiece turns a whole run of byte tokens into U+FFFD when a later one is invalid.
            None => self.tokenizer.decode(&self.ids[self.shown_ids..]),
        }
    }
}

pub(super) fn failed(cause: tokenizers::Error) -> Error {
    Error::Tokenizer(cause.to_string())
}
