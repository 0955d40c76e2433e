//! What all layers share while some tokens go through them.

use std::ops::Range;

use lanefuse::internal::{Span, Spans};
use lanefuse::{Device, Sequences, Tensor};

use super::cache::Visit;
use crate::Result;

/// Which random numbers dropout uses. They belong to a token's place in its step, however the step is cut into passes.
#[derive(Clone, Copy, Debug)]
pub struct Noise {
    /// One for each step.
    pub seed: u64,
    /// How many of the step's tokens came before this pass.
    pub first_token: u64,
}

pub enum Mixing<'a> {
    /// Whole sequences, one after another.
    Packed(Sequences),
    /// The next tokens of sequences whose earlier ones are in a cache.
    Cached(Box<Visit<'a>>),
}

/// The indices that a pass needs on its device, gathered for one upload.
#[derive(Default)]
pub struct Indices(Vec<u32>);

impl Indices {
    /// Returns where they lie, for [`Pass::indices`].
    pub fn add(&mut self, values: impl IntoIterator<Item = u32>) -> Range<usize> {
        let start = self.0.len();
        self.0.extend(values);
        start..self.0.len()
    }
}

pub struct Pass<'a> {
    pub positions: Tensor,
    pub mixing: Mixing<'a>,
    /// Only while training.
    pub noise: Option<Noise>,
    /// The sequences, as a recurrent layer needs them. A model without one has none.
    pub spans: Spans,
    indices: Tensor,
}

impl<'a> Pass<'a> {
    pub fn new(
        device: &Device,
        mut indices: Indices,
        positions: &[u32],
        spans: &[Span],
        mixing: Mixing<'a>,
        noise: Option<Noise>,
    ) -> Result<Self> {
        let own = indices.add(positions.iter().copied());
        let (spans, indices) = Spans::with_indices(device, spans, &indices.0)?;
        Ok(Self { positions: indices.narrow(0, own.start, own.len())?, mixing, noise, spans, indices })
    }

    pub fn indices(&self, range: &Range<usize>) -> Result<Tensor> {
        Ok(self.indices.narrow(0, range.start, range.len())?)
    }

    /// A recurrent layer's history and memory, which the spans name rows of. Training has none.
    pub fn states(&self, layer: usize) -> Option<(&Tensor, &Tensor)> {
        match &self.mixing {
            Mixing::Packed(_) => None,
            Mixing::Cached(visit) => visit.states(layer),
        }
    }
}
