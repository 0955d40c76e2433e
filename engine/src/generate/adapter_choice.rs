//! Which of a model's switchable adapters a request uses.

use crate::{Error, Result};

/// The largest magnitude of a scale. It is far past any useful one, and a much larger one overflows.
const MAX_SCALE: f32 = 1000.0;

/// Some adapters, each with a scale. Their updates add up, and the default is none of them.
///
/// What a model computes for some tokens depends on this, so sequences share a cached prefix only if theirs are equal.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AdapterChoice(Vec<(usize, f32)>);

impl AdapterChoice {
    /// From a scale for each adapter in order. A scale of 0 leaves that adapter out.
    pub fn from_scales(scales: &[f32]) -> Result<Self> {
        let chosen = Vec::from_iter(scales.iter().copied().enumerate().filter(|&(_, scale)| scale != 0.0));
        match chosen.iter().find(|(_, scale)| !(-MAX_SCALE..=MAX_SCALE).contains(scale)) {
            Some((id, scale)) => Err(Error::Setting(format!(
                "the scale of adapter {id} is {scale:?}, but must be a finite number from -{MAX_SCALE} to {MAX_SCALE}"
            ))),
            None => Ok(Self(chosen)),
        }
    }

    /// The adapter `id` alone, as it was trained.
    pub fn only(id: usize) -> Self {
        Self(vec![(id, 1.0)])
    }

    /// The scale of the adapter `id`.
    pub fn scale(&self, id: usize) -> f32 {
        self.0.iter().find(|(chosen, _)| *chosen == id).map_or(0.0, |&(_, scale)| scale)
    }

    /// Refuses an adapter beyond the model's `count`.
    pub(super) fn check(&self, count: usize) -> Result<()> {
        match self.0.last().filter(|(id, _)| *id >= count) {
            Some((id, _)) => Err(Error::Setting(format!("there is no adapter {id}; the model has {count}"))),
            None => Ok(()),
        }
    }

    /// Each adapter's id and scale, in the order of their ids.
    pub(super) fn as_slice(&self) -> &[(usize, f32)] {
        &self.0
    }
}
