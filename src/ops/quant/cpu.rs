//! Reading the planes on any CPU, and the matvec's outer loops.

use std::array::from_fn;

use super::QuantMatrix;
use super::factors::Factors;
pub use super::input::Input;
use super::lattice::{LatticeGroup, number};
use super::types::{Codes, Format, GROUP, QuantType};
use crate::runtime::Host;
use crate::runtime::host::{dot, vectorised};

/// Some rows of a matrix. Groups are numbered from the first of these rows.
#[derive(Clone, Copy)]
pub struct Planes<'a> {
    pub quant: QuantType,
    pub rows: usize,
    pub groups_per_row: usize,
    pub low: &'a [u8],
    pub high: &'a [u8],
    pub scales: &'a [u8],
    pub block_scales: &'a [u8],
}

impl<'a> Planes<'a> {
    pub fn of(matrix: &'a QuantMatrix, _lock: &'a Host) -> Self {
        // SAFETY: the planes are contiguous host memory, and nothing writes them while this op holds the device lock.
        let planes =
            matrix.planes.each_ref().map(|plane| unsafe { std::slice::from_raw_parts(plane.pointer(), plane.len()) });
        Self::new(matrix.quant_type, matrix.rows, matrix.groups_per_row(), planes)
    }

    pub fn new(quant: QuantType, rows: usize, groups_per_row: usize, planes: [&'a [u8]; 4]) -> Self {
        let [low, high, scales, block_scales] = planes;
        Self { quant, rows, groups_per_row, low, high, scales, block_scales }
    }

    pub fn rows(self, first: usize, rows: usize) -> Self {
        let part = |plane: &'a [u8]| {
            let width = plane.len() / self.rows;
            &plane[first * width..][..rows * width]
        };
        let [low, high, scales, block_scales] = [self.low, self.high, self.scales, self.block_scales].map(part);
        Self { rows, low, high, scales, block_scales, ..self }
    }

    /// A group's codes, less the type's zero.
    #[inline(always)]
    fn codes(&self, group: usize) -> [i8; GROUP] {
        let format = self.quant.format();
        let (low, high) = (fields(self.low, format.low_bits, group), fields(self.high, format.high_bits, group));
        match format.codes {
            Codes::Plain => from_fn(|at| (low[at] | high[at] << (format.low_bits % 8)).cast_signed() - format.zero),
            Codes::Book(book) => low.map(|code| book[usize::from(code & 15)]),
            Codes::Grid(grid) => {
                let magnitudes = self.magnitudes(grid, group);
                from_fn(|at| magnitudes.as_flattened()[at] * (1 - 2 * high[at].cast_signed()))
            }
            Codes::Points(lattice) => lattice.codes(self.lattice_group(format, group)).map(|code| code - format.zero),
        }
    }

    /// `format` is the planes' own, as a constant if the caller has one.
    #[inline(always)]
    pub fn lattice_group(&self, format: Format, group: usize) -> LatticeGroup {
        let (own, [low, high]) =
            (|plane: &[u8], size: usize| number(&plane[group * size..][..size]), format.code_bytes());
        let scales = own(self.scales, format.scales.bits() / 8) as u32;
        LatticeGroup { low: own(self.low, low), high: own(self.high, high) as u32, scales }
    }

    #[inline(always)]
    pub fn magnitudes(&self, grid: &[[i8; 4]], group: usize) -> [[i8; 4]; 8] {
        let ninth_bits = if grid.len() > 256 { usize::from(self.scales[2 * group + 1]) } else { 0 };
        let points = self.low.as_chunks::<8>().0[group];
        from_fn(|at| grid[usize::from(points[at]) | (ninth_bits >> at & 1) << 8])
    }

    #[inline(always)]
    fn factors(&self) -> Factors {
        let kind = self.quant.format().scales;
        let mut factors = Factors::new(kind, self.rows * self.groups_per_row);
        factors.unpack(kind, 0, self.scales, self.block_scales);
        factors
    }

    /// Sets `sums[weight row][input row]`.
    pub fn multiply(&self, loops: Loops, input: &Input, sums: &mut [f32]) {
        (loops.products)(self, input, sums);
    }

    pub fn dequantise(&self, loops: Loops, out: &mut [f32]) {
        let mut codes = vec![[0; GROUP]; self.rows * self.groups_per_row];
        (loops.unpack)(self, &mut codes);
        // Whether a scale serves one half of a group or both.
        let shift = 2 - self.quant.format().scales.per_group();
        vectorised(
            #[inline(always)]
            || {
                let Factors { scales, minimums } = self.factors();
                let halves = out.as_chunks_mut::<16>().0.iter_mut().zip(codes.as_flattened().as_chunks::<16>().0);
                for (half, (out, &codes)) in halves.enumerate() {
                    let (scale, minimum) = (scales[half >> shift], minimums.get(half >> shift).copied().unwrap_or(0.0));
                    for (out, code) in out.iter_mut().zip(codes) {
                        *out = scale * f32::from(code) + minimum;
                    }
                }
            },
        );
    }
}

/// Unpacks a group's fields, from a plane of `bits` bits for each weight, into one byte each.
#[inline(always)]
fn fields(plane: &[u8], bits: usize, group: usize) -> [u8; GROUP] {
    #[inline(always)]
    fn spread<const BITS: usize>(plane: &[u8], group: usize) -> [u8; GROUP] {
        let (words, mask) = (plane.as_chunks().0.as_chunks::<BITS>().0[group], ((1 << BITS) - 1) * 0x0101_0101);
        let mut fields = [0; GROUP];
        for (word, out) in fields.as_chunks_mut().0.iter_mut().enumerate() {
            *out = (u32::from_le_bytes(words[word % BITS]) >> (word / BITS * BITS) & mask).to_le_bytes();
        }
        fields
    }
    match bits {
        1 => spread::<1>(plane, group),
        2 => spread::<2>(plane, group),
        4 => spread::<4>(plane, group),
        8 => spread::<8>(plane, group),
        _ => [0; GROUP],
    }
}

/// The inner loops, which the compiler cannot vectorise by itself.
#[derive(Clone, Copy)]
pub struct Loops {
    /// Sets every group's codes, less the type's zero.
    pub unpack: fn(planes: &Planes, codes: &mut [[i8; GROUP]]),
    /// Sets `sums[weight row][input row]`.
    pub products: fn(planes: &Planes, input: &Input, sums: &mut [f32]),
}

impl Loops {
    pub const PORTABLE: Self = Self {
        unpack: |planes, codes| codes.iter_mut().enumerate().for_each(|(group, codes)| *codes = planes.codes(group)),
        products: portable_products,
    };

    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub fn fastest(quant: QuantType) -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(loops) = super::avx2::loops(quant) {
            return loops;
        }
        Self::PORTABLE
    }
}

/// The products with whole rows of `input`, as `[weight row][input row]`.
pub fn matvec(loops: Loops, planes: Planes, input: &[f32]) -> Vec<f32> {
    let input = Input::new(planes.quant, planes.groups_per_row, input);
    input.in_tasks(planes.rows, |first, rows, sums| planes.rows(first, rows).multiply(loops, &input, sums))
}

fn portable_products(planes: &Planes, input: &Input, sums: &mut [f32]) {
    let (groups, parts) = (planes.groups_per_row, planes.quant.format().scales.per_group());
    let factors = planes.factors();
    for (row, sums) in sums.chunks_mut(input.rows()).enumerate() {
        sums.fill(0.0);
        for (at, group) in (row * groups..(row + 1) * groups).enumerate() {
            let (codes, scales) = (planes.codes(group), &factors.scales[group * parts..][..parts]);
            for (input_row, sum) in sums.iter_mut().enumerate() {
                let input = input.row(input_row);
                let (values, input_scale) = (&input.groups[at].codes, input.scales[at]);
                let product = |at: usize| i32::from(codes[at]) * i32::from(values[at]);
                let half = |first: usize| (first..first + 16).map(product).sum::<i32>() as f32;
                *sum += input_scale * (scales[0] * half(0) + scales[parts - 1] * half(16));
            }
        }
    }
    let width = groups * parts;
    for (minimums, sums) in factors.minimums.chunks(width).zip(sums.chunks_mut(input.rows())) {
        for (input_row, sum) in sums.iter_mut().enumerate() {
            *sum += dot(minimums, input.row(input_row).totals);
        }
    }
}
