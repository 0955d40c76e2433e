//! The lists on the device through which one launch reaches many parameters.

use super::Parameter;
use crate::checker::Checker;
use crate::params::optimizer::{CHUNK_LENGTH, MatrixEntry, ParameterEntry, STATE_BLOCK, Schedule};
use crate::{DType, Device, Result, Tensor};

/// The elements of one block, for the kernels that see a parameter as one long row.
pub const CHUNK: usize = CHUNK_LENGTH as usize;
pub const BLOCK: usize = STATE_BLOCK as usize;

/// The most blocks of 256 threads that a launch can have.
const MAX_BLOCKS: usize = (1 << 24) - 1;

/// A parameter that is not empty, and the rounding's counter for its first element.
pub struct Entry {
    pub parameter: Parameter,
    pub first_counter: u64,
}

pub struct ParameterTable {
    pub entries: Vec<Entry>,
    on_device: Tensor,
}

impl ParameterTable {
    /// Empty parameters are left out.
    pub fn new(device: &Device, parameters: &[Parameter]) -> Result<Self> {
        let mut next_counter = 0;
        let entry = |parameter: &Parameter| {
            let first_counter = next_counter;
            next_counter += parameter.weight.len().next_multiple_of(BLOCK) as u64;
            Entry { parameter: parameter.clone(), first_counter }
        };
        let entries: Vec<_> = parameters.iter().filter(|parameter| !parameter.weight.is_empty()).map(entry).collect();

        let on_device = Tensor::empty(device, DType::U8, &[entries.len() * size_of::<ParameterEntry>()])?;
        let offset = |tensor: &Tensor| tensor.as_ptr().addr().wrapping_sub(on_device.as_ptr().addr()) as i64;
        let is_aligned = |tensor: &Tensor| tensor.as_ptr().addr().is_multiple_of(16);
        let for_kernels = entries.iter().map(|Entry { parameter, first_counter }| ParameterEntry {
            weight: offset(&parameter.weight),
            gradient: offset(&parameter.gradient),
            state: std::array::from_fn(|part| parameter.state.iter().flatten().nth(part).map_or(0, offset)),
            count: parameter.weight.len() as i64,
            first_counter: *first_counter as i64,
            weight_decay: parameter.weight_decay,
            is_bf16: parameter.is_bf16().into(),
            is_aligned: (is_aligned(&parameter.weight) && is_aligned(&parameter.gradient)).into(),
        });
        on_device.write_bytes(as_bytes(&for_kernels.collect::<Vec<_>>()))?;
        Ok(Self { entries, on_device })
    }

    pub fn device(&self) -> &Device {
        self.on_device.device()
    }

    /// A grid in which each entry gets the number of blocks that `counts` gives.
    pub fn grid(&self, check: Checker, counts: impl Iterator<Item = usize>) -> Result<Grid> {
        let (mut first_blocks, mut blocks) = (Vec::new(), 0);
        for count in counts {
            first_blocks.push(blocks as u32);
            blocks += count;
            check.at_most("the number of blocks for these parameters", blocks, MAX_BLOCKS)?;
        }
        assert_eq!(first_blocks.len(), self.entries.len());
        let first_blocks = Tensor::from_slice(self.device(), &[first_blocks.len()], &first_blocks)?;
        Ok(Grid { entries: self.on_device.clone(), first_blocks, blocks })
    }

    /// A launch with a block for each `CHUNK`.
    pub fn grid_of_chunks(&self, check: Checker) -> Result<Grid> {
        self.grid(check, self.entries.iter().map(|entry| entry.parameter.weight.len().div_ceil(CHUNK)))
    }
}

pub struct Grid {
    entries: Tensor,
    first_blocks: Tensor,
    pub blocks: usize,
}

impl Grid {
    pub fn schedule(&self) -> Schedule {
        let (entries, first_blocks) = (self.entries.pointer(), self.first_blocks.pointer());
        Schedule { entries, first_blocks, parameters: self.first_blocks.len() as u32 }
    }
}

/// # Safety
///
/// The type must have no padding.
pub unsafe trait Unpadded {}
// SAFETY: eight values of 8 bytes, one of 4 and two of 2 fill its 72.
unsafe impl Unpadded for ParameterEntry {}
// SAFETY: two fields of 8 bytes and two of 4 fill its 24.
unsafe impl Unpadded for MatrixEntry {}
const _: () = assert!(size_of::<ParameterEntry>() == 72 && size_of::<MatrixEntry>() == 24);

pub fn as_bytes<T: Unpadded>(entries: &[T]) -> &[u8] {
    // SAFETY: without padding, all of the slice's bytes are initialised.
    unsafe { std::slice::from_raw_parts(entries.as_ptr().cast(), size_of_val(entries)) }
}
