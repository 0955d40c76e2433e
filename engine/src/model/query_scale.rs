//! Multiplies each token's queries by a number that depends on its position.
//!
//! RoPE's op does that when its table has the number for every cosine, and zero for every sine.

use lanefuse::internal::is_dry;
use lanefuse::{DType, Device, Rope, Tensor};

use crate::Result;
use crate::architecture::QueryScale;

/// The smallest head that the op takes. Queries are cut into pieces of this size, which keeps the table small.
const PIECE: usize = 16;

#[derive(Clone)]
pub struct QueryScales {
    table: Tensor,
}

impl QueryScales {
    /// `None` if all of the first `positions` have a scale of 1.
    pub fn new(device: &Device, scale: QueryScale, positions: usize) -> Result<Option<Self>> {
        if positions <= scale.period {
            return Ok(None);
        }
        let (shape, row) = ([positions, PIECE], |position| [[scale.at(position); PIECE / 2], [0.0; PIECE / 2]]);
        let table = match is_dry(device) {
            true => Tensor::empty(device, DType::F32, &shape)?,
            false => Tensor::from_slice(device, &shape, &Vec::from_iter((0..positions).flat_map(row).flatten()))?,
        };
        Ok(Some(Self { table }))
    }

    /// Scales the first `width` columns of `rows` in place. The backward pass does the same to their gradient.
    pub fn apply(&self, rows: &Tensor, width: usize, positions: &Tensor) -> Result<()> {
        let pieces = rows.narrow(1, 0, width)?.unflatten(1, PIECE)?;
        Ok(Rope::new(&self.table, positions).run(&pieces, &pieces)?)
    }
}
