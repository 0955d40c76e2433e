//! Makes the weights of routed experts, on the device or in the host's memory.

use std::sync::Arc;

use lanefuse::internal::{Blocks, MappedExperts, QuantType, UploadRing, dry_twin, is_dry};
use lanefuse::{Device, Tensor};

use super::{Builder, Gradients, Source, Weight};
use crate::model::experts::Stack;
use crate::{Error, Result};

/// A tensor's name, and its experts, outputs and inputs.
type Named = (String, [usize; 3]);

/// What all offloaded layers share.
pub struct Offloading {
    host: Device,
    /// Made for the first quantised tensor.
    ring: Option<Arc<UploadRing>>,
}

impl Builder<'_> {
    pub fn resident_experts(&mut self, tensors: &[Named]) -> Result<Vec<Stack>> {
        let stack = |(name, shape): &Named| match self.config.quantised.get(name) {
            Some(&kind) => self.quantised(kind, &[(name, shape.into())], shape[2]).map(Stack::Quantised),
            None => self.weight(name, shape).map(Stack::Dense),
        };
        tensors.iter().map(stack).collect()
    }

    /// Also gives the CPU device that computes them. The first tensor has the largest experts, as large as any layer's.
    pub fn offloaded_experts(&mut self, tensors: &[Named]) -> Result<(Vec<Stack>, Device)> {
        if self.blueprint.gradients != Gradients::None {
            return Err(Error::Setting("a model with experts on the host cannot be trained".into()));
        }
        let has_values = !is_dry(self.device) && !matches!(self.blueprint.source, Source::Blank);
        let Offloading { host, mut ring } = self.offloading.take().unwrap_or_else(|| Offloading {
            host: if has_values { Device::cpu() } else { dry_twin(&Device::cpu()) },
            ring: None,
        });
        let ([experts, outputs, inputs], mut stacks) = (tensors[0].1, Vec::new());
        for (name, shape) in tensors {
            stacks.push(match self.config.quantised.get(name) {
                Some(&kind) => {
                    let shared = ring
                        .take()
                        .map_or_else(|| UploadRing::for_experts(self.device, experts, outputs * inputs), Ok)?;
                    let blocks = if has_values { self.blocks(name, kind, *shape)? } else { None };
                    Stack::Mapped(Box::new(MappedExperts::new(ring.insert(shared), kind, *shape, blocks)?))
                }
                None => {
                    let weight = Weight { value: Tensor::empty(&host, self.blueprint.dtype, shape)?, gradient: None };
                    self.fill(name, &weight.value)?;
                    self.weights.push(weight.clone().named(name.clone(), self.group));
                    Stack::Dense(weight)
                }
            });
        }
        self.offloading = Some(Offloading { host: host.clone(), ring });
        Ok((stacks, host))
    }

    fn blocks(&self, name: &str, kind: QuantType, shape: [usize; 3]) -> Result<Option<Blocks>> {
        Ok(match self.blueprint.source {
            Source::Saved(weights) => Some(Box::new(weights.mapped(name, &shape)?)),
            Source::Random(seed) => {
                let rows = shape[0] * shape[1];
                let (period, blocks) = self.random_rows(seed, kind, rows, shape[2]);
                let mut all = blocks.repeat(rows.div_ceil(period));
                all.truncate(blocks.len() / period * rows);
                Some(Box::new(all))
            }
            Source::Blank => None,
        })
    }
}
