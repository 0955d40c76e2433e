//! The ways in which a file's tensor may differ from transformers'.

use lanefuse::DType;

use super::Floats;

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Convention {
    /// A vector's rows are its elements.
    pub(crate) rows: Option<Transposition>,
    pub(crate) values: Values,
}

/// After the first `skipped` indices, the others make up grids of cells, and the file has each grid transposed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Transposition {
    pub(crate) skipped: usize,
    /// A grid's rows and columns in transformers.
    pub(crate) grid: [usize; 2],
    /// The indices in a cell.
    pub(crate) cell: usize,
}

/// What a file holds in place of each value.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Values {
    #[default]
    Same,
    Plus(f32),
    NegativeExponential,
}

impl Convention {
    /// A copy of `stored` as transformers has it, unless the two are the same. Only floats can have other values.
    pub(super) fn undo(self, stored: &[u8], rows: usize, dtype: Option<DType>) -> Option<Vec<u8>> {
        let reordered = self.rows.map(|order| {
            let row_bytes = stored.len() / rows;
            Vec::from_iter((0..rows).map(|row| &stored[order.stored(row) * row_bytes..][..row_bytes])).concat()
        });
        let Some(dtype) = dtype.filter(|_| self.values != Values::Same) else { return reordered };
        let values = dtype.decode(reordered.as_deref().unwrap_or(stored));
        Some(dtype.encode(&Vec::from_iter(values.into_iter().map(|value| self.values.original(value)))))
    }
}

impl Transposition {
    /// The index in transformers of what the file has at `index`.
    pub(crate) fn original(self, index: usize) -> usize {
        let Some(after) = index.checked_sub(self.skipped) else { return index };
        let [rows, columns] = self.grid;
        let at = after / self.cell % (rows * columns);
        index - at * self.cell + (at % rows * columns + at / rows) * self.cell
    }

    /// The index in the file of what transformers has at `index`.
    fn stored(self, index: usize) -> usize {
        Self { grid: [self.grid[1], self.grid[0]], ..self }.original(index)
    }
}

impl Values {
    pub(crate) fn stored(self, original: f32) -> f32 {
        match self {
            Self::Same => original,
            Self::Plus(offset) => original + offset,
            Self::NegativeExponential => -original.exp(),
        }
    }

    fn original(self, stored: f32) -> f32 {
        match self {
            Self::Same => stored,
            Self::Plus(offset) => stored - offset,
            Self::NegativeExponential => (-stored).ln(),
        }
    }
}
