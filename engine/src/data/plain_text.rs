//! Cuts a plain text into rows.

use super::Example;
use crate::Result;
use crate::text::Tokenizer;

/// Consecutive rows of `length` tokens, which do not overlap. As in llama.cpp's `perplexity`, each starts with the
/// model's opening token if it has one. All tokens but a row's first are labelled.
pub(super) fn rows(text: &str, tokenizer: &Tokenizer, length: usize) -> Result<Vec<Example>> {
    let tokens = tokenizer.encode(text)?;
    let is_opened = tokens.first().copied().is_some_and(|first| Some(first) == tokenizer.special_token("bos_token"));
    let (opening, body) = tokens.split_at(usize::from(is_opened));
    let row = |piece: &[u32]| Example::labelled_throughout([opening, piece].concat());
    Ok(body.chunks(length.saturating_sub(opening.len()).max(1)).map(row).filter(|row| row.tokens.len() > 1).collect())
}
