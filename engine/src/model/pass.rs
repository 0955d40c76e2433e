//! What all layers share while some tokens go through them.

use std::ops::Range;
use std::sync::Arc;

use lanefuse::internal::{LoraRows, Span, Spans};
use lanefuse::{Device, Sequences, Tensor};

use super::cache::AttentionMetadata;
use super::shared_keys::SharedKeys;
use crate::Result;

/// Which random numbers dropout uses. They belong to a token's place in its step, however the step is cut into passes.
#[derive(Clone, Copy, Debug)]
pub struct Noise {
    /// One for each step.
    pub seed: u64,
    /// How many of the step's tokens came before this pass.
    pub first_token: u64,
}

/// What a forward pass is for.
#[derive(Clone, Copy, Debug)]
pub enum Mode {
    /// Forward only, without dropout.
    Inference,
    /// A backward pass will follow.
    Training {
        /// What LoRA's dropout draws from; `None` turns it off.
        noise: Option<Noise>,
        /// Whether to keep only each layer's input, and compute the rest again.
        checkpointing: bool,
    },
}

impl Mode {
    pub(super) fn noise(self) -> Option<Noise> {
        if let Self::Training { noise, .. } = self { noise } else { None }
    }
}

/// How tokens go through the model.
#[derive(Clone, Copy, Debug)]
pub struct PassOptions {
    /// Inference or training.
    pub mode: Mode,
    /// If false, the adapters are skipped, which leaves the base model.
    pub uses_adapters: bool,
}

impl From<Mode> for PassOptions {
    fn from(mode: Mode) -> Self {
        Self { mode, uses_adapters: true }
    }
}

/// Which earlier tokens a token sees.
pub enum Mixing<'a> {
    /// Whole sequences, one after another.
    Packed(Box<Sequences>),
    /// The next tokens of sequences whose earlier ones are in a cache.
    Cached(Box<AttentionMetadata<'a>>),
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
    pub options: PassOptions,
    /// The sequences, as a recurrent layer needs them. A model without one has none.
    pub spans: Spans,
    /// `[tokens, layers * width]`, if each layer has an input of its own. A layer's backward pass puts the gradient in its place.
    pub layer_inputs: Option<Tensor>,
    /// Only whole sequences need these. Other passes find them in the cache.
    pub shared_keys: SharedKeys,
    /// The switchable adapters of each token, if any token has one.
    pub lora_rows: Option<Arc<LoraRows>>,
    indices: Tensor,
}

impl<'a> Pass<'a> {
    pub fn new(
        device: &Device,
        mut indices: Indices,
        positions: &[u32],
        spans: &[Span],
        mixing: Mixing<'a>,
        options: PassOptions,
    ) -> Result<Self> {
        let own = indices.add(positions.iter().copied());
        let (spans, indices) = Spans::with_indices(device, spans, &indices.0)?;
        let positions = indices.narrow(0, own.start, own.len())?;
        let (layer_inputs, shared_keys, lora_rows) = Default::default();
        Ok(Self { positions, mixing, options, spans, layer_inputs, shared_keys, lora_rows, indices })
    }

    pub fn is_training(&self) -> bool {
        matches!(self.options.mode, Mode::Training { .. })
    }

    pub fn indices(&self, range: &Range<usize>) -> Result<Tensor> {
        Ok(self.indices.narrow(0, range.start, range.len())?)
    }

    /// A recurrent layer's history and memory, which the spans name rows of. Training has none.
    pub fn states(&self, layer: usize) -> Option<(&Tensor, &Tensor)> {
        match &self.mixing {
            Mixing::Packed(_) => None,
            Mixing::Cached(metadata) => metadata.states(layer),
        }
    }
}
