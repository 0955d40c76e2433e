//! The prompt that asks a model to fill in the middle of a file, token for token as llama-server writes it.

use std::sync::Arc;

use tokenizers::{AddedToken, AddedVocabulary, Model, OffsetType, PreTokenizer};

use super::Tokenizer;
use super::tokenizer::failed;
use crate::{Error, Result, cancel};

/// The most bytes of all of a request's texts together. Far fewer fit any context.
const MAX_BYTES: usize = 1 << 20;

/// The tokens of infilling, each with its names in GGUF's metadata and its spellings in the vocabularies that have it.
pub(crate) const INFILL_TOKENS: [(&[&str], &str); 6] = [
    (&["fim_pre", "prefix"], "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|>"),
    (&["fim_suf", "suffix"], "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|>"),
    (&["fim_mid", "middle"], "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|>"),
    (&["fim_pad"], "<|fim_pad|> <fim-pad> <fim_pad> <PAD>"),
    (&["fim_rep"], "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    (&["fim_sep"], "<|file_sep|>"),
];

/// A place in a file, and what is known around it.
pub struct Gap<'a> {
    /// The text before it.
    pub prefix: &'a str,
    /// The text after it.
    pub suffix: &'a str,
    /// What follows the prefix on the gap's own line. Unlike the prefix, it is never cut.
    pub line: &'a str,
    /// Pieces of other files: each one's name and text.
    pub others: Vec<(&'a str, &'a str)>,
}

/// How a prompt is laid out, and how many tokens its parts may take.
#[derive(Clone, Copy)]
pub struct InfillLayout {
    /// For the whole prompt. The other files give way first, and then the prefix and the suffix.
    pub max_tokens: usize,
    /// The prefix gets three quarters of these, and the suffix and the gap's line share the rest.
    pub file_tokens: usize,
    /// For the other files.
    pub other_tokens: usize,
    /// Whether the suffix goes before the prefix.
    pub is_suffix_first: bool,
}

/// Writes such prompts for one model.
pub struct Infiller {
    tokenizer: Arc<Tokenizer>,
    /// The tokens before the prefix, the suffix and the middle.
    marks: [u32; 3],
    repository: Option<u32>,
    separator: Option<u32>,
    end_tokens: Vec<u32>,
    /// The tokenizer's added tokens, set so that a control token which a file spells stays text.
    literal: AddedVocabulary,
}

impl Infiller {
    /// Refuses a model that has no tokens for infilling.
    pub fn new(tokenizer: Arc<Tokenizer>) -> Result<Self> {
        let ids: [_; 6] = std::array::from_fn(|at| {
            tokenizer.infill_tokens[at]
                .or_else(|| INFILL_TOKENS[at].1.split(' ').find_map(|text| tokenizer.token_id(text)))
        });
        let [Some(prefix), Some(suffix), Some(middle), padding, repository, separator] = ids else {
            return Err(Error::Setting(
                "the model cannot infill, since it has no tokens for a prefix, a suffix and a middle".into(),
            ));
        };
        // Qwen's folders do not call these control tokens, though its GGUF files do.
        let (inner, mut literal) = (&tokenizer.inner, tokenizer.inner.get_added_vocabulary().clone());
        let added =
            ids.iter().flatten().filter_map(|id| inner.get_added_vocabulary().get_added_tokens_decoder().get(id));
        let controls = added.map(|token| AddedToken { special: true, ..token.clone() });
        literal.add_tokens(controls, inner.get_model(), inner.get_normalizer()).map_err(failed)?;
        literal.set_encode_special_tokens(true);
        let end_tokens = [padding, repository, separator, tokenizer.token_id("<|endoftext|>")];
        let end_tokens = end_tokens.into_iter().flatten().collect();
        Ok(Self { tokenizer, marks: [prefix, suffix, middle], repository, separator, end_tokens, literal })
    }

    /// The tokens that end a middle, besides those that end any reply.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// What does not fit `layout` is left out, from the ends that lie farthest from the gap.
    pub fn prompt(&self, gap: &Gap, layout: InfillLayout) -> Result<Vec<u32>> {
        let others = gap.others.iter().map(|(name, text)| name.len() + text.len());
        let bytes = gap.prefix.len() + gap.suffix.len() + gap.line.len() + others.sum::<usize>();
        if bytes > MAX_BYTES {
            return Err(Error::Setting(format!(
                "the texts to infill have {bytes} bytes, and the limit is {MAX_BYTES}"
            )));
        }
        let last = |mut tokens: Vec<u32>, most: usize| tokens.split_off(tokens.len().saturating_sub(most));
        let ([opening, _], line) = (self.tokenizer.frame()?, self.tokenizer.encode_rendered(gap.line)?);
        let room = layout.max_tokens.saturating_sub(opening.len() + self.marks.len() + line.len());
        let quarter = layout.file_tokens.min(room) / 4;
        let (prefix, mut suffix) = (last(self.encode(gap.prefix)?, 3 * quarter), self.encode(gap.suffix)?);
        suffix.truncate(quarter.saturating_sub(2 + line.len()));
        let other_tokens = layout.other_tokens.min(room - prefix.len() - suffix.len());

        let [prefix_mark, suffix_mark, middle_mark] = self.marks.map(|mark| vec![mark]);
        let (before, after) = ([prefix_mark, prefix, line].concat(), [suffix_mark, suffix].concat());
        let (first, second) = if layout.is_suffix_first { (after, before) } else { (before, after) };
        Ok([last(self.other_files(gap)?, other_tokens), opening, first, second, middle_mark].concat())
    }

    /// A model that has tokens for it gets them as a repository, whose last file is the one with the gap.
    fn other_files(&self, gap: &Gap) -> Result<Vec<u32>> {
        let heading = |mark: u32, name: &str| self.encode(&format!("{name}\n")).map(|name| [vec![mark], name].concat());
        let mut tokens = self.repository.map(|mark| heading(mark, "myproject")).transpose()?.unwrap_or_default();
        for (name, text) in &gap.others {
            cancel::check()?;
            tokens.extend(match self.separator {
                Some(mark) => heading(mark, name)?,
                None => self.encode("\n\n--- snippet ---\n\n")?,
            });
            tokens.extend(self.encode(text)?);
        }
        tokens.extend(self.separator.map(|mark| heading(mark, "filename")).transpose()?.unwrap_or_default());
        Ok(tokens)
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let inner = &self.tokenizer.inner;
        let mut pieces = self.literal.extract_and_normalize(inner.get_normalizer(), text);
        inner.get_pre_tokenizer().map_or(Ok(()), |splitter| splitter.pre_tokenize(&mut pieces)).map_err(failed)?;
        pieces.tokenize(|piece| inner.get_model().tokenize(piece.get())).map_err(failed)?;
        Ok(pieces.into_encoding(None, 0, OffsetType::Byte).map_err(failed)?.get_ids().to_vec())
    }
}
