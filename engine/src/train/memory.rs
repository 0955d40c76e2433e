//! How much memory a run takes. There is no formula: the real step runs on a dry
//! twin of each device, which only counts. The run then takes that much in one piece, so that passes of ever-changing
//! lengths cannot scatter it.

use std::fmt;

use serde::Serialize;

use super::learner::{EVALUATED_ROWS, Learner, Recipe};
use super::ranks::Ranks;
use crate::data::Example;
use crate::devices::{Layers, Room};
use crate::memory::{activation_bytes, conversion_bytes, counting_twins};
use crate::model::{Portion, Source};
use crate::{Bytes, Result};

/// The memory of a run on one device.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct DevicePlan {
    /// How many of the model's layers are there.
    pub layers: usize,
    /// The model's own weights.
    pub weights_bytes: usize,
    /// Those, adapters, gradients and the optimiser's state.
    pub lasting_bytes: usize,
    /// Those and the largest pass's activations.
    pub total_bytes: usize,
}

/// The memory of a run, on all its devices together.
#[derive(Clone, Debug, Serialize)]
pub struct MemoryPlan {
    /// The model's own weights.
    pub weights_bytes: usize,
    /// Those, adapters, gradients and the optimiser's state.
    pub lasting_bytes: usize,
    /// Those and the largest pass's activations.
    pub total_bytes: usize,
    /// The most tokens in one pass.
    pub pass_tokens: usize,
    /// The part of each device.
    pub devices: Vec<DevicePlan>,
    /// Those devices, with the shares that the plan gives them.
    #[serde(skip)]
    pub room: Room,
}

impl MemoryPlan {
    /// The bytes on each device.
    pub fn needs(&self) -> Vec<usize> {
        self.devices.iter().map(|device| device.total_bytes).collect()
    }

    /// Whether each device has room for its part.
    pub fn fits(&self) -> bool {
        self.room.holds(&self.needs())
    }

    /// Adds the plan of another rank, so that both can be shown as one. A pass is then the smaller of the two.
    pub fn append(&mut self, other: Self) {
        self.weights_bytes += other.weights_bytes;
        self.lasting_bytes += other.lasting_bytes;
        self.total_bytes += other.total_bytes;
        self.pass_tokens = self.pass_tokens.min(other.pass_tokens);
        self.devices.extend(other.devices);
        self.room.portions.extend(other.room.portions);
        self.room.supplies.extend(other.room.supplies);
    }

    /// Takes the memory. This must come before the model is made.
    pub fn reserve(&self) -> Result<()> {
        self.room.reserve(&self.needs())
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { lasting_bytes, total_bytes, pass_tokens, .. } = *self;
        let (total, lasting) = (Bytes(total_bytes), Bytes(lasting_bytes));
        write!(
            f,
            "{total} of memory: {lasting} for weights, gradients and optimiser, the rest for {pass_tokens} tokens a pass"
        )?;
        for (plan, Portion { device, .. }) in self.devices.iter().zip(&self.room.portions) {
            if self.devices.len() > 1 {
                write!(f, "; {} in {} on {}", Layers(plan.layers), Bytes(plan.total_bytes), device.name())?;
            }
        }
        Ok(())
    }
}

impl Recipe<'_> {
    /// The memory that passes of `pass_tokens` take, in steps of at most `step_tokens`.
    pub(crate) fn measure(self, room: Room, pass_tokens: usize, step_tokens: usize) -> Result<MemoryPlan> {
        let twins = counting_twins(&room.portions)?;
        let mut learner = Learner::new(&Ranks::default(), &twins, self, Source::Blank, None, pass_tokens)?;
        let lasting = Vec::from_iter(twins.iter().map(|twin| twin.device.memory_use().in_use));
        // At worst, every token is labelled.
        let row = |length| Example::labelled_throughout(vec![0; length]);
        let longest = self.longest_row;
        let width = self.settings.objective.sequences_per_row();
        let positions = pass_tokens / width;
        let lengths = (0..positions).step_by(longest).map(|first| longest.min(positions - first));
        let rows = Vec::from_iter(lengths.flat_map(|length| vec![row(length); width]));
        let reference = self.needs_reference().then(|| vec![0.0; rows.len()]);
        learner.step_against(&Vec::from_iter(&rows), reference.as_deref(), 0.0)?;
        let (model, conversion) = (learner.model(), conversion_bytes(self.config));
        let on_device = |(Portion { device, .. }, lasting_bytes): (&Portion, usize)| {
            let (layers, weights_bytes) = (model.layers_on(device), model.weight_bytes_on(device));
            let losses = if device == model.device() { step_tokens.max(EVALUATED_ROWS * longest) } else { 0 };
            let passing = activation_bytes(device, lasting_bytes) + size_of::<f32>() * losses;
            let total_bytes = lasting_bytes + passing.max(if weights_bytes > 0 { conversion } else { 0 });
            DevicePlan { layers, weights_bytes, lasting_bytes, total_bytes }
        };
        let devices = Vec::from_iter(twins.iter().zip(lasting).map(on_device));
        let sum = |bytes: fn(&DevicePlan) -> usize| -> usize { devices.iter().map(bytes).sum() };
        Ok(MemoryPlan {
            weights_bytes: sum(|device| device.weights_bytes),
            lasting_bytes: sum(|device| device.lasting_bytes),
            total_bytes: sum(|device| device.total_bytes),
            pass_tokens,
            devices,
            room,
        })
    }
}
