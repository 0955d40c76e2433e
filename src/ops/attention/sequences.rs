//! Where packed sequences start and end.

use std::ops::Range;

use super::MAX_TOKENS;
use crate::checker::{Checker, ensure};
use crate::{Device, Result, Tensor};

/// Sequences that lie one after another along the token axis, without padding. Make it once for all layers.
#[derive(Clone, Debug)]
pub struct Sequences {
    /// Each sequence's first query and first key, and then the totals.
    starts: Vec<[usize; 2]>,
    longest: [usize; 2],
    on_device: Tensor,
}

impl Sequences {
    /// Sequences with as many keys as queries.
    pub fn new(device: &Device, lengths: &[usize]) -> Result<Self> {
        Self::with_key_lengths(device, lengths, lengths)
    }

    /// Sequences whose queries and keys differ in number, as when a prompt goes on from a cache.
    pub fn with_key_lengths(device: &Device, query_lengths: &[usize], key_lengths: &[usize]) -> Result<Self> {
        let (check, count) = (Checker("sequences"), query_lengths.len());
        ensure!(check, key_lengths.len() == count, "{count} lengths of queries, but {} of keys", key_lengths.len());
        let (mut starts, mut longest) = (vec![[0usize; 2]], [0; 2]);
        for (index, (&queries, &keys)) in query_lengths.iter().zip(key_lengths).enumerate() {
            let end = [starts[index][0].saturating_add(queries), starts[index][1].saturating_add(keys)];
            check.at_most("the number of tokens", end[0].max(end[1]), MAX_TOKENS)?;
            starts.push(end);
            longest = [longest[0].max(queries), longest[1].max(keys)];
        }
        let words: Vec<_> = starts.as_flattened().iter().map(|&start| start as u32).collect();
        Ok(Self { on_device: Tensor::from_slice(device, &[count + 1, 2], &words)?, starts, longest })
    }

    pub(super) fn on_device(&self) -> &Tensor {
        &self.on_device
    }

    pub(super) fn count(&self) -> usize {
        self.starts.len() - 1
    }

    /// The count of queries, and the count of keys.
    pub(super) fn totals(&self) -> [usize; 2] {
        self.starts[self.count()]
    }

    /// The count of queries, and the count of keys.
    pub(super) fn longest(&self) -> [usize; 2] {
        self.longest
    }

    /// One sequence's queries and keys.
    pub(super) fn ranges(&self, index: usize) -> [Range<usize>; 2] {
        [0, 1].map(|side| self.starts[index][side]..self.starts[index + 1][side])
    }
}
