//! How much memory a run takes. There is no formula: the real step runs on a dry
//! twin of the device, which only counts. The run then takes that much in one piece, so that passes of ever-changing
//! lengths cannot scatter it.

use std::fmt;

use lanefuse::Device;
use lanefuse::internal::set_aside;
use serde::Serialize;

use super::learner::{EVALUATED_ROWS, Learner, Recipe};
use crate::data::Example;
use crate::memory::{activation_bytes, conversion_bytes, counting_twin};
use crate::model::Source;
use crate::{Bytes, Result};

/// The memory of a run.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct MemoryPlan {
    /// The model's own weights.
    pub weights_bytes: usize,
    /// Those, adapters, gradients and the optimiser's state.
    pub lasting_bytes: usize,
    /// Those and the largest pass's activations.
    pub total_bytes: usize,
    /// The most tokens in one pass.
    pub pass_tokens: usize,
}

impl MemoryPlan {
    /// Takes the memory. This must come before the model is made.
    pub fn reserve(&self, device: &Device) -> Result<()> {
        Ok(set_aside(device, self.total_bytes)?)
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { lasting_bytes, total_bytes, pass_tokens, .. } = *self;
        let (total, lasting) = (Bytes(total_bytes), Bytes(lasting_bytes));
        write!(
            f,
            "{total} of memory: {lasting} for weights, gradients and optimiser, the rest for {pass_tokens} tokens a pass"
        )
    }
}

impl Recipe<'_> {
    /// The memory that passes of `pass_tokens` take, in steps of at most `step_tokens`.
    pub(crate) fn measure(self, device: &Device, pass_tokens: usize, step_tokens: usize) -> Result<MemoryPlan> {
        let device = counting_twin(device)?;
        let mut learner = Learner::new(&device, self, Source::Blank, None, pass_tokens)?;
        let lasting_bytes = device.memory_use().in_use;
        // At worst, every token is labelled.
        let row = |length| Example { tokens: vec![0; length], labelled: (0..length).map(|at| at > 0).collect() };
        let longest = self.longest_row;
        let width = self.settings.objective.sequences_per_row();
        let positions = pass_tokens / width;
        let lengths = (0..positions).step_by(longest).map(|first| longest.min(positions - first));
        let rows = Vec::from_iter(lengths.flat_map(|length| vec![row(length); width]));
        let reference = self.needs_reference().then(|| vec![0.0; rows.len()]);
        learner.step_against(&Vec::from_iter(&rows), reference.as_deref(), 0.0)?;
        let activations = activation_bytes(&device, lasting_bytes);
        let losses = size_of::<f32>() * step_tokens.max(EVALUATED_ROWS * longest);
        let (conversion, weights_bytes) = (conversion_bytes(self.config), learner.model().weight_bytes().device);
        Ok(MemoryPlan {
            weights_bytes,
            lasting_bytes,
            total_bytes: lasting_bytes + conversion.max(activations + losses),
            pass_tokens,
        })
    }
}
