//! Random weights, for benchmarks. The matrices repeat a small pool, so that writing them takes no more than the disk's time.

use lanefuse::internal::Random;
use rayon::prelude::*;

use super::OutputTensor;
use crate::Result;
use crate::architecture::{ModelConfig, WeightRole};
use crate::formats::atomic::Sink;
use crate::formats::gguf::{TensorType, random_blocks};

/// A whole number of blocks of any type.
const UNIT: usize = 256;
/// A prime, so that rows and experts repeat only after many.
const POOL_UNITS: usize = 16_381;

pub(super) struct RandomWeights<'a> {
    config: &'a ModelConfig,
    pools: Vec<Pool>,
}

struct Pool {
    kind: TensorType,
    bytes: Vec<u8>,
    /// Where the next tensor starts.
    next: usize,
}

impl<'a> RandomWeights<'a> {
    pub(super) fn new(config: &'a ModelConfig, outputs: &[OutputTensor]) -> Self {
        let mut pools = Vec::<Pool>::new();
        for kind in outputs.iter().map(|out| out.info.kind) {
            if pools.iter().all(|pool| pool.kind != kind) {
                let of_kind = outputs.iter().filter(|out| out.info.kind == kind);
                let elements: usize = of_kind.map(|out| out.shape.iter().product::<usize>()).sum();
                let unit = |unit| draw(kind, config, &mut Random::stream(kind.id().into(), unit as u64));
                let units = (0..elements.div_ceil(UNIT).min(POOL_UNITS)).into_par_iter().flat_map_iter(unit);
                pools.push(Pool { kind, bytes: units.collect(), next: 0 });
            }
        }
        Self { config, pools }
    }

    pub(super) fn write(&mut self, out: &OutputTensor, file: &mut Sink) -> Result<()> {
        if let Some(value) = self.constant(out) {
            return file.write(&value.to_le_bytes().repeat(out.shape.iter().product()));
        }
        let pool = self.pools.iter_mut().find(|pool| pool.kind == out.info.kind).expect("every type has a pool");
        let mut left = out.info.bytes();
        while left > 0 {
            let length = left.min(pool.bytes.len() - pool.next);
            file.write(&pool.bytes[pool.next..][..length])?;
            (pool.next, left) = ((pool.next + length) % pool.bytes.len(), left - length);
        }
        Ok(())
    }

    /// What all of an f32 tensor holds, as GGUF has it, where small values around zero would not make a sane model.
    fn constant(&self, OutputTensor { id, .. }: &OutputTensor) -> Option<f32> {
        let mixer = id.layer.map(|layer| &self.config.mixers[layer]);
        match id.role {
            // The scores get a standard deviation of 1, whatever their scale.
            WeightRole::QueryNorm => {
                mixer?.attention().map(|shape| (shape.head_dim as f32).sqrt().recip() / shape.scale)
            }
            WeightRole::DeltaConvolution => mixer?.delta_net().map(|shape| (shape.conv_width as f32).sqrt().recip()),
            // Together, a state that keeps about 95% from one token to the next.
            WeightRole::DeltaDecay => Some(-1.0),
            WeightRole::DeltaTimeBias => Some(-3.0),
            WeightRole::DeltaNorm | WeightRole::LayerScalar | WeightRole::ExpertScales => Some(1.0),
            role if role.is_offset_norm() => Some(1.0),
            _ => id.is_bias.then_some(0.0),
        }
    }
}

/// A unit of weights: of the config's standard deviation, if the type can be encoded.
fn draw(kind: TensorType, config: &ModelConfig, random: &mut Random) -> Vec<u8> {
    let reach = config.initializer_range * 3f32.sqrt();
    match kind {
        TensorType::Quantised(quantised) if !kind.can_be_encoded() => random_blocks(quantised, UNIT, random),
        _ => kind.encode(&[(); UNIT].map(|()| reach * (2.0 * random.uniform() as f32 - 1.0))),
    }
}
