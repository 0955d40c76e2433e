//! Finds tokens that LoRA cannot teach a model to write.
//!
//! A base model has never seen its chat template's tokens, so their rows of the output head are as it was initialised:
//! zero, or the same as the spare rows. Equal rows give equal logits whatever the layers do, and adapters leave the
//! head alone unless they save a copy of it.

use std::collections::BTreeSet;

use crate::Result;
use crate::architecture::ModelConfig;
use crate::data::Example;
use crate::formats::{Floats, Weights};
use crate::text::Tokenizer;

/// The head's last rows are compared too, since spare rows come last.
const LAST_ROWS: usize = 64;
/// Rows count as equal if they are this near, relative to the length of an ordinary row.
const TOLERANCE: f32 = 0.02;

/// The text of each added token that `rows` teach, and whose row of the head equals another token's.
pub(super) fn tokens(
    config: &ModelConfig,
    weights: &Weights,
    tokenizer: &Tokenizer,
    rows: &[Example],
) -> Result<Vec<String>> {
    let vocabulary = config.vocabulary;
    let added = BTreeSet::from_iter(tokenizer.added_ids().filter(|&id| (id as usize) < vocabulary));
    let taught = BTreeSet::from_iter(rows.iter().flat_map(Example::targets).flatten().filter(|id| added.contains(id)));
    if taught.is_empty() {
        return Ok(Vec::new());
    }
    let head = weights.mapped(&config.name(config.head()), &[vocabulary, config.hidden])?;
    let row_bytes = head.as_ref().len() / vocabulary;
    let bytes = |id: usize| &head.as_ref()[id * row_bytes..][..row_bytes];
    // Quantised rows are compared by their bytes alone.
    let floats = |id: usize| head.dtype().map(|dtype| dtype.decode(bytes(id)));
    let ordinary = Vec::from_iter((0..vocabulary / 2).step_by(vocabulary.div_ceil(64)).filter_map(floats));
    let squared_length =
        ordinary.iter().flatten().map(|value| value * value).sum::<f32>() / ordinary.len().max(1) as f32;
    let are_equal = |first: usize, second: usize| {
        let distance =
            |(first, second): (Vec<f32>, Vec<f32>)| first.iter().zip(second).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
        let is_near = |pair| distance(pair) < TOLERANCE.powi(2) * squared_length;
        bytes(first) == bytes(second) || floats(first).zip(floats(second)).is_some_and(is_near)
    };
    let last_rows = vocabulary.saturating_sub(LAST_ROWS)..vocabulary;
    let others = Vec::from_iter(last_rows.chain(added.iter().rev().take(LAST_ROWS).map(|&id| id as usize)));
    let has_twin = |&id: &u32| others.iter().any(|&other| other != id as usize && are_equal(id as usize, other));
    Ok(taught.into_iter().filter(has_twin).filter_map(|id| tokenizer.spelling(id)).collect())
}
