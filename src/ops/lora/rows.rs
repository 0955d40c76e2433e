//! Which adapters each row of a pass has chosen.

use std::ops::Range;

use crate::checker::Checker;
use crate::params::lora::{LORA_TILE_ROWS, LoraTerm};
use crate::runtime::rowwise::MAX_ROWS;
use crate::{Device, Result, Tensor};

/// The adapters of each row, and their scales. Make it once for all layers.
pub struct LoraRows {
    pub(super) rows: usize,
    /// The adapters that a bank must have.
    pub(super) adapters: usize,
    pub(super) terms: Vec<LoraTerm>,
    pub(super) on_device: Tensor,
}

impl LoraRows {
    /// Each of `runs` is a number of rows, and the adapters that they use: an index into a bank, and a scale.
    pub fn new<'a>(device: &Device, runs: impl IntoIterator<Item = (usize, &'a [(usize, f32)])>) -> Result<Self> {
        let check = Checker(super::NAME);
        let (mut terms, mut start, mut adapters) = (Vec::new(), 0usize, 0);
        for (length, chosen) in runs {
            let end = start.saturating_add(length);
            check.at_most("the number of rows", end, MAX_ROWS)?;
            adapters = chosen.iter().fold(adapters, |most, (adapter, _)| adapter.saturating_add(1).max(most));
            for first_row in (start as u32..end as u32).step_by(LORA_TILE_ROWS as usize) {
                terms.extend(chosen.iter().enumerate().map(|(at, &(adapter, scale))| LoraTerm {
                    first_row,
                    rows: LORA_TILE_ROWS.min(end as u32 - first_row),
                    adapter: adapter as u32,
                    count: if at == 0 { chosen.len() as u32 } else { 0 },
                    scale,
                }));
            }
            start = end;
        }
        let of_term = |term: &LoraTerm| [term.first_row, term.rows, term.adapter, term.count, term.scale.to_bits()];
        let words = Vec::from_iter(terms.iter().flat_map(of_term));
        Ok(Self { rows: start, adapters, terms, on_device: Tensor::from_slice(device, &[words.len()], &words)? })
    }
}

impl LoraTerm {
    pub(super) fn range(&self) -> Range<usize> {
        self.first_row as usize..(self.first_row + self.rows) as usize
    }
}
