//! The memory of the weights' gradients: one flat buffer for each group.

use lanefuse::{Device, Tensor};

use super::blueprint::{Blueprint, Gradients};
use super::weight::Group;
use crate::Result;

/// Each gradient starts on a multiple of this many elements, for the kernels' wide loads.
const ALIGNMENT: usize = 128;

/// Hands out parts of the current group's buffer. It has none if the weights are not trained.
#[derive(Default)]
pub struct GradientBuffers {
    pub all: Vec<Tensor>,
    used: usize,
}

impl GradientBuffers {
    /// Moves on to the buffer of `group`. The layers must come one after another, from `first_layer`.
    pub fn start(&mut self, device: &Device, blueprint: &Blueprint, first_layer: usize, group: Group) -> Result<()> {
        let Blueprint { config, gradients, lora, dtype, .. } = *blueprint;
        self.used = 0;
        let is_shared = gradients == Gradients::OneLayer && matches!(group, Group::Layer(_));
        if gradients == Gradients::None || lora.is_some() || (is_shared && group != Group::Layer(first_layer)) {
            return Ok(());
        }
        let weights = config.weights();
        let length = |group| -> usize {
            let own = weights.iter().filter(|&&id| Group::of(id) == group);
            own.map(|&id| config.shape(id).iter().product::<usize>().next_multiple_of(ALIGNMENT)).sum()
        };
        let largest_layer = || (0..config.layers()).map(Group::Layer).map(length).max().unwrap_or(0);
        self.all.push(Tensor::zeros(device, dtype, &[if is_shared { largest_layer() } else { length(group) }])?);
        Ok(())
    }

    /// The next gradient of the current group.
    pub fn take(&mut self, shape: &[usize]) -> Result<Option<Tensor>> {
        let Some(buffer) = self.all.last() else { return Ok(None) };
        let gradient = buffer.narrow(0, self.used, shape.iter().product())?;
        self.used += gradient.len().next_multiple_of(ALIGNMENT);
        Ok(Some(gradient.reshape(shape)?))
    }
}
