//! Matrices that stay quantised on the device, in ggml's types.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2_blocks;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2_dot;
pub(crate) mod blocks;
pub(crate) mod cpu;
mod dequantise;
pub mod experts;
mod factors;
mod input;
pub(crate) mod lattice;
pub(crate) mod matvec;
pub(crate) mod product;
pub(crate) mod repack;
mod repack_on_device;
mod slabs;
mod tables;
mod tiled;
pub(crate) mod types;

use rayon::prelude::*;

pub use self::matvec::{NormedInput, PostNorm};
pub use self::product::QuantMatmul;
pub use self::tables::IQ4_BOOK;
use self::types::GROUP;
pub use self::types::QuantType;
use crate::checker::{Checker, ensure};
use crate::params::quant::{FLOAT_BF16, FLOAT_F16, FLOAT_F32, FloatRows, PlaneWords, QuantWeights};
use crate::{DType, Device, Result, Tensor};

const CHECK: Checker = Checker("quantised matrix");

/// As for a matmul's operand.
const MAX_LENGTH: usize = 1 << 22;
/// Kernels number the groups in 32 bits.
const MAX_GROUPS: usize = u32::MAX as usize;
/// The CPU dequantises this many bytes at a time for its products with many rows.
pub(crate) const SLAB_BYTES: usize = 32 << 20;
/// An upload repacks `STAGED_BYTES` of a file at a time, in tasks of `TASK_BLOCKS` blocks.
const STAGED_BYTES: usize = 16 << 20;
const TASK_BLOCKS: usize = 4096;

/// `[rows, columns]` weights that stay quantised on the device, for a [`QuantMatmul`], an [`Embedding`](crate::Embedding) or
/// a [`LinearCrossEntropy`](crate::LinearCrossEntropy).
///
/// They take at most 5% more memory than their blocks do in a file, and 16 KiB for a table. Any bytes are valid blocks. There
/// are up to 4,194,304 rows and as many columns. A clone is another view of the same memory.
///
/// ```
/// # use lanefuse::{DType, Device, QuantMatrix, QuantType, Tensor, f16};
/// let device = Device::open("auto")?;
/// // A block of Q4_0 is a scale and 32 nibbles, of which 8 stands for zero.
/// let block = [&f16::from_f32(0.5).to_le_bytes()[..], &[0xbb; 16]].concat();
/// let matrix = QuantMatrix::new(&device, QuantType::Q4_0, 1, 32, &block)?;
///
/// let weights = Tensor::empty(&device, DType::F32, &[1, 32])?;
/// matrix.dequantise(0, &weights)?;
/// assert_eq!(weights.to_vec::<f32>()?, [1.5; 32]);
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct QuantMatrix {
    quant_type: QuantType,
    rows: usize,
    columns: usize,
    /// The type's table, and then the planes.
    storage: Tensor,
    /// Views of `storage`, each `[rows, bytes]`.
    planes: [Tensor; 4],
    slab_bytes: usize,
}

impl QuantMatrix {
    /// A matrix of these blocks, which lie as in a GGUF file: row after row.
    pub fn new(device: &Device, quant_type: QuantType, rows: usize, columns: usize, bytes: &[u8]) -> Result<Self> {
        check_shape(quant_type, rows, columns)?;
        let (wanted, found) = (rows * file_row_bytes(quant_type, columns), bytes.len());
        ensure!(CHECK, found == wanted, "{rows} x {columns} weights in {quant_type} take {wanted} bytes, not {found}");
        let matrix = Self::empty(device, quant_type, rows, columns)?;
        matrix.write_rows(0, bytes)?;
        Ok(matrix)
    }

    /// A matrix whose weights are unspecified until [`write_rows`](Self::write_rows) sets them.
    pub fn empty(device: &Device, quant_type: QuantType, rows: usize, columns: usize) -> Result<Self> {
        let matrix = Self::without_table(device, quant_type, rows, columns)?;
        let table: Vec<_> = quant_type.format().codes.table().iter().map(|code| code.cast_unsigned()).collect();
        matrix.table()?.write_bytes(&table)?;
        Ok(matrix)
    }

    /// An empty matrix like this one. Nothing is uploaded, so the host does not wait for the device.
    fn with_rows(&self, rows: usize) -> Result<Self> {
        let matrix = Self::without_table(self.device(), self.quant_type, rows, self.columns)?;
        matrix.table()?.copy_from(&self.table()?)?;
        Ok(matrix)
    }

    fn table(&self) -> Result<Tensor> {
        self.storage.narrow(0, 0, self.quant_type.format().codes.table().len())
    }

    fn without_table(device: &Device, quant_type: QuantType, rows: usize, columns: usize) -> Result<Self> {
        check_shape(quant_type, rows, columns)?;
        let table = quant_type.format().codes.table();
        let widths = quant_type.plane_bytes().map(|bytes| columns / quant_type.block_elements() * bytes);
        let padded = |width: &usize| (rows * width).next_multiple_of(16);
        let start = |plane: usize| table.len() + widths[..plane].iter().map(padded).sum::<usize>();
        let storage = Tensor::empty(device, DType::U8, &[start(4)])?;
        let plane = |at: usize| storage.narrow(0, start(at), rows * widths[at])?.reshape(&[rows, widths[at]]);
        let planes = [plane(0)?, plane(1)?, plane(2)?, plane(3)?];
        Ok(Self { quant_type, rows, columns, storage, planes, slab_bytes: SLAB_BYTES })
    }

    /// Sets whole rows from `first_row` on, from blocks that lie as in a file.
    pub fn write_rows(&self, first_row: usize, bytes: &[u8]) -> Result<()> {
        let (quant, row_bytes, found) = (self.quant_type, file_row_bytes(self.quant_type, self.columns), bytes.len());
        ensure!(
            CHECK,
            found.is_multiple_of(row_bytes),
            "{found} bytes are not whole {quant} rows of {row_bytes} bytes"
        );
        self.check_rows(CHECK, first_row, found / row_bytes)?;
        let rows_at_once = STAGED_BYTES.div_ceil(row_bytes);
        for (first, bytes) in (first_row..).step_by(rows_at_once).zip(bytes.chunks(rows_at_once * row_bytes)) {
            let tasks = bytes.par_chunks(TASK_BLOCKS * quant.block_bytes());
            let pieces: Vec<_> = tasks.map(|blocks| repack::repack(quant, blocks)).collect();
            for (at, plane) in self.planes.iter().enumerate() {
                let pieces: Vec<_> = pieces.iter().map(|piece| piece[at].as_slice()).collect();
                plane.narrow(0, first, bytes.len() / row_bytes)?.write_bytes(&pieces.concat())?;
            }
        }
        Ok(())
    }

    /// Takes the weights of a matrix of the same type and shape.
    #[cfg(feature = "verify")]
    pub(crate) fn copy_from(&self, other: &Self) -> Result<()> {
        self.storage.copy_from(&other.storage)
    }

    /// The type of its blocks.
    pub fn quant_type(&self) -> QuantType {
        self.quant_type
    }

    /// The outputs of a linear layer, or the tokens of an embedding.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The weights in a row.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The memory that it takes on the device.
    pub fn bytes(&self) -> usize {
        self.storage.bytes()
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        self.storage.device()
    }

    /// Makes the slabs smaller, so that a small test case goes through several.
    #[cfg(feature = "verify")]
    pub(crate) fn with_slab_bytes(self, slab_bytes: usize) -> Self {
        Self { slab_bytes, ..self }
    }

    pub(super) fn storage(&self) -> &Tensor {
        &self.storage
    }

    fn groups_per_row(&self) -> usize {
        self.columns / GROUP
    }

    fn check_rows(&self, check: Checker, first: usize, count: usize) -> Result<()> {
        let rows = self.rows;
        ensure!(check, first <= rows && count <= rows - first, "{count} rows from {first} pass the matrix's {rows}");
        Ok(())
    }

    /// The bytes that a product reads for `rows` rows.
    fn bytes_of_rows(&self, rows: usize) -> usize {
        self.planes.iter().map(|plane| rows * plane.shape()[1]).sum()
    }

    /// Where a kernel finds a group without knowing its type: in 16 bytes of each plane of codes, and 4 of the others.
    fn plane_words(&self) -> [PlaneWords; 4] {
        let (low, block_groups) =
            (self.planes[0].pointer::<u8>().cast_const(), self.quant_type.block_elements() / GROUP);
        let block_bytes = self.quant_type.plane_bytes();
        let mut words = [16, 16, 4, 4].map(|stride| PlaneWords { start: low, shift: 0, stride });
        for ((words, plane), bytes) in words.iter_mut().zip(&self.planes).zip(block_bytes) {
            match (words.stride as usize * block_groups).checked_div(bytes) {
                None => words.stride = 0,
                Some(groups) => (words.start, words.shift) = (plane.pointer(), groups.max(1).ilog2()),
            }
        }
        if self.quant_type.format().low_bits == 8 {
            [words[0], words[1]] = [0, 16].map(|at| PlaneWords { start: low.wrapping_add(at), shift: 0, stride: 32 });
        }
        words
    }

    fn params(&self) -> QuantWeights {
        let [low, high, scales, block_scales] = &self.planes;
        QuantWeights {
            low: low.pointer(),
            high: high.pointer(),
            scales: scales.pointer(),
            block_scales: block_scales.pointer(),
            table: self.storage.pointer(),
            words: self.plane_words(),
            quant_id: self.quant_type.ggml_id(),
            rows: self.rows as u32,
            groups_per_row: self.groups_per_row() as u32,
        }
    }
}

fn check_shape(quant: QuantType, rows: usize, columns: usize) -> Result<()> {
    let block = quant.block_elements();
    let whole = columns > 0 && columns.is_multiple_of(block);
    ensure!(CHECK, whole, "a row in {quant} is one or more blocks of {block} weights, not {columns} weights");
    CHECK.at_most("the number of rows or columns", rows.max(columns), MAX_LENGTH)?;
    CHECK.at_most("the number of weights", rows * columns, MAX_GROUPS * GROUP)
}

fn file_row_bytes(quant: QuantType, columns: usize) -> usize {
    columns / quant.block_elements() * quant.block_bytes()
}

/// A float matrix or vector with dense rows, or a null pointer.
fn float_rows<'a>(tensor: impl Into<Option<&'a Tensor>>) -> FloatRows {
    let tensor = tensor.into();
    let float_id = match tensor.map(Tensor::dtype) {
        Some(DType::BF16) => FLOAT_BF16,
        Some(DType::F16) => FLOAT_F16,
        _ => FLOAT_F32,
    };
    FloatRows { start: Tensor::pointer_or_null(tensor), stride: tensor.map_or(0, |tensor| tensor.step(0)), float_id }
}
