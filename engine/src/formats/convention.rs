//! The ways in which a file's tensor may differ from the decoder's, which is mostly transformers'.

use lanefuse::DType;

use super::Floats;

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Convention {
    /// A vector's rows are its elements.
    pub(crate) rows: Option<Order>,
    pub(crate) values: Values,
}

/// An order of rows or columns in a file.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    /// After the first `skipped` indices, the others make up grids of cells, and the file has each grid transposed. `grid` is
    /// a grid's rows and columns in the decoder, and `cell` the indices in a cell.
    Transposed { skipped: usize, grid: [usize; 2], cell: usize },
    /// The file has `groups` one after another, each with a piece of every part, of the sizes in `parts`. The decoder has
    /// each part whole.
    Interleaved { groups: usize, parts: [usize; 4] },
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
    /// A copy of `stored` as the decoder has it, unless the two are the same. Only floats can have other values.
    pub(super) fn undo(self, stored: &[u8], rows: usize, dtype: Option<DType>) -> Option<Vec<u8>> {
        let reordered = self.rows.map(|order| gather(stored, rows, |row| order.stored(row)));
        let Some(dtype) = dtype.filter(|_| self.values != Values::Same) else { return reordered };
        let values = dtype.decode(reordered.as_deref().unwrap_or(stored));
        Some(dtype.encode(&Vec::from_iter(values.into_iter().map(|value| self.values.original(value)))))
    }
}

impl Order {
    /// The decoder's index of what the file has at `index`.
    pub(crate) fn original(self, index: usize) -> usize {
        match self {
            Self::Transposed { skipped, grid: [rows, columns], cell } => {
                let Some(after) = index.checked_sub(skipped) else { return index };
                let at = after / cell % (rows * columns);
                index - at * cell + (at % rows * columns + at / rows) * cell
            }
            Self::Interleaved { groups, parts } => {
                let group_size: usize = parts.iter().sum();
                let (group, at) = (index / group_size, index % group_size);
                let (start, size) = part_at(parts, at);
                groups * start + group * size + at - start
            }
        }
    }

    /// The file's index of what the decoder has at `index`.
    pub(super) fn stored(self, index: usize) -> usize {
        match self {
            Self::Transposed { skipped, grid: [rows, columns], cell } => {
                Self::Transposed { skipped, grid: [columns, rows], cell }.original(index)
            }
            Self::Interleaved { groups, parts } => {
                let (start, size) = part_at(parts, index / groups);
                let within = index - groups * start;
                within / size * parts.iter().sum::<usize>() + start + within % size
            }
        }
    }

    /// The bytes of one of the decoder's tensors of `rows`, as the file has them.
    pub(crate) fn store(self, bytes: &[u8], rows: usize) -> Vec<u8> {
        gather(bytes, rows, |row| self.original(row))
    }
}

/// Where the part that holds place `at` of a group starts, and its size.
fn part_at(parts: [usize; 4], at: usize) -> (usize, usize) {
    let start = |part: usize| parts[..part].iter().sum::<usize>();
    let part = (0..parts.len()).rfind(|&part| start(part) <= at).unwrap_or(0);
    (start(part), parts[part])
}

/// A tensor of `rows` in which each row is the one of `bytes` that `source` names.
fn gather(bytes: &[u8], rows: usize, source: impl Fn(usize) -> usize) -> Vec<u8> {
    let row_bytes = bytes.len() / rows;
    Vec::from_iter((0..rows).map(|row| &bytes[source(row) * row_bytes..][..row_bytes])).concat()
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
