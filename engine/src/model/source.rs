//! Gives weights their values: from files, or random ones for benchmarks.

use lanefuse::internal::ops::fill_normal;
use lanefuse::internal::{Blocks, Random};
use lanefuse::{QuantMatrix, QuantType, Tensor};
use rayon::prelude::*;

use super::blueprint::{Blueprint, Source};
use super::tensors::load;
use crate::Result;
use crate::architecture::{WeightId, WeightRole};
use crate::formats::gguf::{TensorType, random_blocks};
use crate::formats::{Floats, Weights};

/// A random quantised matrix repeats after this many rows, which are drawn on the host and copied on the device.
const RANDOM_ROWS: usize = 509;
/// Rows are quantised in parallel and uploaded, this many at a time.
const QUANTISED_ROWS: usize = 4096;

/// In each of these, `index` gives a random weight its own seed.
impl<'a> Blueprint<'a> {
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
                    if self.is_stored_as_floats(weights, id) {
                        self.quantise(weights, id, matrix, start)?;
                    } else {
                        matrix.write_rows(start, weights.blocks(&self.config.name(id), kind, &shape)?.bytes())?;
                    }
                    start += shape.iter().product::<usize>() / matrix.columns();
                }
            }
            Source::Random(seed) => {
                let (rows, blocks) = random_rows(Random::stream(seed, index), kind, matrix.rows(), matrix.columns());
                matrix.write_rows(0, &blocks)?;
                matrix.repeat_rows(rows)?;
            }
            Source::Blank => {}
        }
        Ok(())
    }

    /// Its files, if it quantises weights of theirs as it loads them, and they have every weight as floats.
    pub(super) fn originals(&self) -> Option<&'a Weights> {
        let Source::Saved(weights) = self.source else { return None };
        let are_floats = || self.config.weights().into_iter().all(|id| self.is_stored_as_floats(weights, id));
        (!self.config.quantised.is_empty() && are_floats()).then_some(weights)
    }

    /// Whether its files have `id` as floats, whatever type it is loaded in.
    pub(super) fn has_floats_of(&self, id: WeightId) -> bool {
        matches!(self.source, Source::Saved(weights) if self.is_stored_as_floats(weights, id))
    }

    fn is_stored_as_floats(&self, weights: &Weights, id: WeightId) -> bool {
        weights.float_type(&self.config.name(id), &self.config.shape(id)).is_ok()
    }

    /// Sets the rows of `matrix` from `start` on to the floats of `id`, with the quantiser of `export`.
    fn quantise(&self, weights: &Weights, id: WeightId, matrix: &QuantMatrix, start: usize) -> Result<()> {
        self.log_progress(id);
        let (name, kind) = (self.config.name(id), TensorType::Quantised(matrix.quant_type()));
        let stored = weights.get(&name, &self.config.shape(id))?;
        let row_bytes = matrix.columns() * stored.dtype().size();
        let encode = |row| {
            let values = stored.dtype().decode(row);
            match values.iter().find(|value| value.is_nan() || value.abs() > kind.limit()) {
                None => Ok(kind.encode(&values)),
                Some(value) => Err(weights.problem_with(&name, format!("holds {value}, which cannot be quantised"))),
            }
        };
        for (first, rows) in (start..).step_by(QUANTISED_ROWS).zip(stored.bytes().chunks(QUANTISED_ROWS * row_bytes)) {
            matrix.write_rows(first, &rows.par_chunks(row_bytes).map(encode).collect::<Result<Vec<_>>>()?.concat())?;
        }
        Ok(())
    }

    /// Quantising a large model takes minutes, so each tenth of its layers gets a line.
    fn log_progress(&self, id: WeightId) {
        let layers = self.config.layers();
        if let Some(layer) = id.layer.filter(|layer| layer.is_multiple_of(layers.div_ceil(10)))
            && self.config.projections(layer)[0].id == id
        {
            tracing::info!("quantising the base: layer {} of {layers}", layer + 1);
        }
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
