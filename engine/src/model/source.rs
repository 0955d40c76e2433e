//! Gives weights their values: from files, or random ones for benchmarks.

use lanefuse::internal::ops::fill_normal;
use lanefuse::internal::{Blocks, Random};
use lanefuse::{QuantMatrix, QuantType, Tensor};

use super::blueprint::{Blueprint, Source};
use super::tensors::load;
use crate::Result;
use crate::architecture::{WeightId, WeightRole};
use crate::formats::Floats;
use crate::formats::gguf::random_blocks;

/// A random quantised matrix repeats after this many rows, since they are drawn on the host.
const RANDOM_ROWS: usize = 509;

/// In each of these, `index` gives a random weight its own seed.
impl Blueprint<'_> {
    /// Sets `tensor` to the values of `id`.
    pub(super) fn fill(&self, id: WeightId, index: u64, tensor: &Tensor) -> Result<()> {
        let (config, length) = (self.config, tensor.len());
        let values = match (self.source, id.role) {
            (Source::Saved(weights), _) => return load(&weights.get(&config.name(id), tensor.shape())?, tensor),
            (Source::Blank, _) => return Ok(()),
            (_, role) if role.is_offset_norm() => vec![1.0 - config.norm_offset; length],
            (_, WeightRole::DeltaNorm | WeightRole::ExpertScales) => vec![1.0; length],
            // With a `dt_bias` near zero, the first head remembers for hundreds of tokens and the last for a few.
            (_, WeightRole::DeltaDecay) => (0..length).map(|head| 5.0 * (head as f32 / length as f32 - 1.0)).collect(),
            (Source::Random(seed), _) => {
                return Ok(fill_normal(tensor, config.initializer_range, seed.wrapping_add(index))?);
            }
        };
        Ok(tensor.write_bytes(&tensor.dtype().encode(&values))?)
    }

    /// Sets `matrix` to the rows of `parts`, one below the other.
    pub(super) fn fill_quantised(
        &self,
        parts: &[WeightId],
        kind: QuantType,
        index: u64,
        matrix: &QuantMatrix,
    ) -> Result<()> {
        match self.source {
            Source::Saved(weights) => {
                let mut start = 0;
                for &id in parts {
                    let shape = self.config.shape(id);
                    matrix.write_rows(start, weights.blocks(&self.config.name(id), kind, &shape)?.bytes())?;
                    start += shape.iter().product::<usize>() / matrix.columns();
                }
            }
            Source::Random(seed) => {
                let (rows, blocks) = random_rows(Random::stream(seed, index), kind, matrix.rows(), matrix.columns());
                for first in (0..matrix.rows()).step_by(rows) {
                    matrix.write_rows(first, &blocks[..blocks.len() / rows * rows.min(matrix.rows() - first)])?;
                }
            }
            Source::Blank => {}
        }
        Ok(())
    }

    /// The blocks of the quantised experts `id`, in the host's memory.
    pub(super) fn host_blocks(&self, id: WeightId, kind: QuantType, index: u64) -> Result<Option<Blocks>> {
        let shape = self.config.shape(id);
        Ok(match self.source {
            Source::Saved(weights) => Some(Box::new(weights.mapped(&self.config.name(id), &shape)?)),
            Source::Random(seed) => {
                let rows = shape[0] * shape[1];
                let (period, blocks) = random_rows(Random::stream(seed, index), kind, rows, shape[2]);
                let mut all = blocks.repeat(rows.div_ceil(period));
                all.truncate(blocks.len() / period * rows);
                Some(Box::new(all))
            }
            Source::Blank => None,
        })
    }
}

/// The number of rows after which a random matrix repeats, and the blocks of those rows.
fn random_rows(mut random: Random, kind: QuantType, rows: usize, columns: usize) -> (usize, Vec<u8>) {
    let rows = RANDOM_ROWS.min(rows);
    (rows, random_blocks(kind, rows * columns, &mut random))
}
