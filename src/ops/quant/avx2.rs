//! The inner loops over planes with AVX2 or VNNI, in which a group is one register.

use std::arch::x86_64::*;
use std::array::from_fn;
use std::ops::Range;

use half::f16;

use super::avx2_dot::{Avx2, Avx512Vnni, AvxVnni, InstructionSet, add_product, applied_bias, total};
use super::cpu::{Loops, Planes};
use super::factors::{Factors, has_minimums};
use super::input::{Input, InputRow};
use super::lattice::{Lattice, LatticeGroup, Points};
use super::types::{Codes, Format, GROUP, QuantType, Scales};

/// Scales are unpacked for about this many groups at a time, or for one long row, so that they stay in the L1 cache.
const BATCH_GROUPS: usize = 128;

/// How far ahead of its use a plane of codes is requested.
const PREFETCH_BYTES: usize = 512;

/// The type's fastest loops, if the processor can run any.
pub fn loops(quant: QuantType) -> Option<Loops> {
    loops_with::<Avx512Vnni>(quant).or_else(|| loops_with::<AvxVnni>(quant)).or_else(|| loops_with::<Avx2>(quant))
}

/// The type's loops with one instruction set, if the processor has it.
pub fn loops_with<I: InstructionSet>(quant: QuantType) -> Option<Loops> {
    macro_rules! for_each_type {
        ($($index:literal)*) => {
            [$(Loops {
                // SAFETY: this is returned only if the processor has the instruction set, which includes AVX2.
                unpack: |planes, codes| unsafe { unpack::<$index>(planes, codes) },
                // SAFETY: likewise.
                products: |planes, input, sums| unsafe { products::<I, $index>(planes, input, sums) },
            }),*]
        };
    }
    let all: &[Loops; QuantType::ALL.len()] =
        const { &for_each_type!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19) };
    let index = QuantType::ALL.iter().position(|&other| other == quant)?;
    I::is_detected().then_some(all[index])
}

#[inline(always)]
fn assert_holds(planes: &Planes, format: Format, groups: usize) {
    assert_eq!([planes.low.len(), planes.high.len()], format.code_bytes().map(|bytes| bytes * groups));
}

#[target_feature(enable = "avx2")]
fn unpack<const TYPE: usize>(planes: &Planes, out: &mut [[i8; GROUP]]) {
    assert_holds(planes, const { QuantType::ALL[TYPE].format() }, out.len());
    for (group, out) in out.iter_mut().enumerate() {
        // SAFETY: the planes hold this group, and its codes are 32 bytes.
        unsafe { _mm256_storeu_si256(out.as_mut_ptr().cast(), codes::<TYPE>(planes, group, 0)) };
    }
}

/// # Safety
///
/// The processor must have the instruction set.
unsafe fn products<I: InstructionSet, const TYPE: usize>(planes: &Planes, input: &Input, sums: &mut [f32]) {
    // SAFETY: passed on to the caller.
    unsafe {
        I::enabled(
            #[inline(always)]
            || match input.rows() {
                // A grid's look-ups keep the processor busy with one row, and need all of its registers.
                1 if const { QuantType::ALL[TYPE].format().codes.has_grid() } => {
                    tiles::<I, TYPE, 1, 1>(planes, input, sums)
                }
                1 => tiles::<I, TYPE, 4, 1>(planes, input, sums),
                2 => tiles::<I, TYPE, 2, 2>(planes, input, sums),
                _ => tiles::<I, TYPE, 1, 4>(planes, input, sums),
            },
        );
    }
}

/// Cuts `rows` rows into `RUNS` runs of one length, which may overlap. Returns their first rows and that length.
///
/// A tile takes one row from each run, so that it reads a few long stretches of memory. Reading several neighbouring
/// rows at once would defeat the processor's prefetcher.
#[inline(always)]
pub fn runs<const RUNS: usize>(rows: usize) -> ([usize; RUNS], usize) {
    let length = rows.div_ceil(RUNS);
    (from_fn(|run| (run * length).min(rows - length)), length)
}

/// Takes `ROWS` of the weights and `INPUTS` of the input at a time; past the input's end, its last row again. Each sum is
/// made in the same order whatever the tile.
///
/// # Safety
///
/// The processor must have the instruction set.
#[inline(always)]
unsafe fn tiles<I: InstructionSet, const TYPE: usize, const ROWS: usize, const INPUTS: usize>(
    planes: &Planes,
    input: &Input,
    sums: &mut [f32],
) {
    let (quant, format) = const { (QuantType::ALL[TYPE], QuantType::ALL[TYPE].format()) };
    let (groups, input_rows, parts) = (planes.groups_per_row, input.rows(), format.scales.per_group());
    assert_holds(planes, format, planes.rows * groups);
    assert_eq!((input.quant, input.groups_per_row, sums.len()), (quant, groups, planes.rows * input_rows));

    let ((starts, length), width) = (runs::<ROWS>(planes.rows), groups * parts);
    let batch = BATCH_GROUPS.div_ceil(groups).next_power_of_two();
    // The loops below prefetch only what lies ahead of them, so the start of each run is prefetched here.
    for first_group in starts.map(|start| start * groups) {
        let scale_bytes = |groups: usize| groups * format.scales.bits() / 8;
        prefetch(planes.scales.as_ptr().wrapping_add(scale_bytes(first_group)), scale_bytes(batch * groups));
        prefetch(planes.low.as_ptr().wrapping_add(4 * format.low_bits * first_group), PREFETCH_BYTES);
    }
    // These are `[run][row of the batch][width]`.
    let mut factors = Factors::new(format.scales, ROWS * batch * groups);
    // With one row of input, its scales are multiplied in beforehand, eight to an instruction.
    let first_scales = input.row(0).scales;
    let input_scales =
        (INPUTS == 1).then(|| Vec::from_iter((0..width).map(|at| first_scales[at / parts])).repeat(batch));

    for first in (0..length).step_by(batch) {
        let count = batch.min(length - first);
        for (run, start) in starts.into_iter().enumerate() {
            let groups = (start + first) * groups..(start + first + count) * groups;
            // SAFETY: passed on to the caller.
            unsafe {
                unpack_factors::<TYPE>(planes, groups, input_scales.as_deref(), &mut factors, run * batch * width)
            };
        }
        for first_input in (0..input_rows).step_by(INPUTS) {
            let input_indices: [usize; INPUTS] = from_fn(|at| (first_input + at).min(input_rows - 1));
            let mut inputs = [input.row(0); INPUTS];
            inputs.iter_mut().zip(input_indices).for_each(|(row, index)| *row = input.row(index));
            for at in 0..count {
                let rows: [usize; ROWS] = from_fn(|run| starts[run] + first + at);
                let of_run = |run: usize| (run * batch + at) * width..(run * batch + at + 1) * width;
                // SAFETY: the caller vouches for the instructions. These rows lie within the planes and the sums, whose
                // sizes were asserted above, and the factors have `batch` rows for each run.
                unsafe {
                    let scales: [_; ROWS] = from_fn(|run| factors.scales.get_unchecked(of_run(run)));
                    for (run, tile) in
                        tile::<I, TYPE, ROWS, INPUTS>(planes, rows, scales, inputs).into_iter().enumerate()
                    {
                        let minimums = if has_minimums(format.scales) { &factors.minimums[of_run(run)] } else { &[] };
                        for ((sum, input), input_row) in tile.into_iter().zip(&inputs).zip(input_indices) {
                            *sums.get_unchecked_mut(rows[run] * input_rows + input_row) =
                                finish(sum, minimums, input.totals);
                        }
                    }
                }
            }
        }
    }
}

/// Sets `out` from index `first` on to the factors of the groups of some whole blocks, and prefetches those of as many
/// more. The scales are multiplied by any `input_scales`.
///
/// # Safety
///
/// The processor must have AVX2 and F16C.
#[inline(always)]
unsafe fn unpack_factors<const TYPE: usize>(
    planes: &Planes,
    groups: Range<usize>,
    input_scales: Option<&[f32]>,
    out: &mut Factors,
    first: usize,
) {
    let kind = const { QuantType::ALL[TYPE].format().scales };
    let scales = &planes.scales[groups.start * kind.bits() / 8..groups.end * kind.bits() / 8];
    let block_bytes = 2 * kind.block_factors();
    let block_scales = &planes.block_scales[groups.start / 8 * block_bytes..groups.end / 8 * block_bytes];
    prefetch(scales.as_ptr_range().end, scales.len());
    if block_bytes > 0 {
        prefetch(block_scales.as_ptr_range().end, block_scales.len());
    }
    if let (Scales::Half, Some(input_scales)) = (kind, input_scales) {
        // SAFETY: passed on to the caller.
        return unsafe { widen_times(scales, input_scales, &mut out.scales[first..]) };
    }
    out.unpack(kind, first, scales, block_scales);
    let unpacked = &mut out.scales[first..][..groups.len() * kind.per_group()];
    unpacked.iter_mut().zip(input_scales.unwrap_or_default()).for_each(|(scale, factor)| *scale *= factor);
}

/// The products of some rows with some rows of input, each in eight parts. If there is one row of input, `scales`
/// already include its own.
///
/// # Safety
///
/// The processor must have the instruction set. The planes must be of this type and hold the rows, and each row of scales
/// and of input must be as long as theirs.
#[inline(always)]
unsafe fn tile<I: InstructionSet, const TYPE: usize, const ROWS: usize, const INPUTS: usize>(
    planes: &Planes,
    rows: [usize; ROWS],
    scales: [&[f32]; ROWS],
    inputs: [InputRow; INPUTS],
) -> [[__m256; INPUTS]; ROWS] {
    let (quant, parts) = const { (QuantType::ALL[TYPE], QuantType::ALL[TYPE].format().scales.per_group()) };
    // SAFETY: passed on to the caller.
    unsafe {
        let mut tile = [[_mm256_setzero_ps(); INPUTS]; ROWS];
        for at in 0..planes.groups_per_row {
            for ((tile, row), scales) in tile.iter_mut().zip(rows).zip(scales) {
                let codes = codes::<TYPE>(planes, row * planes.groups_per_row + at, applied_bias::<I>(quant));
                let scales = scales.get_unchecked(at * parts..(at + 1) * parts);
                let scale = _mm256_blend_ps::<0xf0>(_mm256_set1_ps(scales[0]), _mm256_set1_ps(scales[parts - 1]));
                for (sum, input) in tile.iter_mut().zip(inputs) {
                    let scale = match INPUTS {
                        1 => scale,
                        _ => _mm256_mul_ps(scale, _mm256_set1_ps(*input.scales.get_unchecked(at))),
                    };
                    *sum = add_product::<I, INPUTS>(quant, codes, input.groups.get_unchecked(at), scale, *sum);
                }
            }
        }
        tile
    }
}

/// Adds up the lanes of a tile's sum, and adds the dot product of the row's minimums with the input's totals.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn finish(mut sum: __m256, minimums: &[f32], totals: &[f32]) -> f32 {
    let ((minimums, last_minimums), (totals, last_totals)) = (minimums.as_chunks::<8>(), totals.as_chunks::<8>());
    for (minimums, totals) in minimums.iter().zip(totals) {
        // SAFETY: each is eight floats.
        sum = unsafe { _mm256_fmadd_ps(_mm256_loadu_ps(minimums.as_ptr()), _mm256_loadu_ps(totals.as_ptr()), sum) };
    }
    last_minimums.iter().zip(last_totals).fold(total(sum), |sum, (minimum, total)| minimum.mul_add(*total, sum))
}

/// Prefetches `bytes` bytes from `start` on. The addresses need not be valid.
#[inline(always)]
fn prefetch(start: *const u8, bytes: usize) {
    // They need not start on a line, and so may reach into one more.
    for line in (0..bytes + 64).step_by(64) {
        // SAFETY: every x86-64 processor has the instruction, and it may name any address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(line).cast()) };
    }
}

/// Sets the start of `out` to the f16 in `bytes`, each times its factor.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn widen_times(bytes: &[u8], factors: &[f32], out: &mut [f32]) {
    let (count, whole) = (bytes.len() / 2, bytes.len() / 16 * 8);
    let (factors, out) = (&factors[..count], &mut out[..count]);
    for at in (0..whole).step_by(8) {
        // SAFETY: all three have eight values from `at` on.
        unsafe {
            let eight = _mm256_cvtph_ps(_mm_loadu_si128(bytes.as_ptr().add(2 * at).cast()));
            _mm256_storeu_ps(out.as_mut_ptr().add(at), _mm256_mul_ps(eight, _mm256_loadu_ps(factors.as_ptr().add(at))));
        }
    }
    for at in whole..count {
        out[at] = f16::from_le_bytes([bytes[2 * at], bytes[2 * at + 1]]).to_f32() * factors[at];
    }
}

/// A group's codes, less the type's zero and plus `bias`, modulo 256.
///
/// # Safety
///
/// The planes must be of this type and hold the group, and the processor must have AVX2.
#[inline(always)]
unsafe fn codes<const TYPE: usize>(planes: &Planes, group: usize, bias: i8) -> __m256i {
    let format @ Format { codes, low_bits, high_bits, zero, .. } = const { QuantType::ALL[TYPE].format() };
    // SAFETY: passed on to the caller; a group's magnitudes are 32 bytes.
    unsafe {
        let (low, high) = (fields(planes.low, low_bits, group), fields(planes.high, high_bits, group));
        match codes {
            Codes::Plain => {
                let high = _mm256_sllv_epi32(high, _mm256_set1_epi32(low_bits as i32));
                _mm256_add_epi8(_mm256_or_si256(low, high), _mm256_set1_epi8(bias - zero))
            }
            Codes::Book(book) => look_up(book, low, bias),
            Codes::Grid(grid) => {
                let signs = _mm256_or_si256(_mm256_slli_epi32::<7>(high), _mm256_set1_epi8(1));
                let magnitudes = _mm256_loadu_si256(planes.magnitudes(grid, group).as_ptr().cast());
                _mm256_add_epi8(_mm256_sign_epi8(magnitudes, signs), _mm256_set1_epi8(bias))
            }
            Codes::Points(lattice) => lattice_codes(lattice, planes.lattice_group(format, group), bias - zero),
        }
    }
}

/// The codes of a group's points, plus `offset`, modulo 256.
///
/// # Safety
///
/// The processor must have AVX2.
#[inline(always)]
pub unsafe fn lattice_codes(lattice: Lattice, group: LatticeGroup, offset: i8) -> __m256i {
    let Points { codes, changes } = lattice.points(group);
    // SAFETY: passed on to the caller; four points are 32 bytes.
    unsafe {
        let codes = _mm256_loadu_si256(codes.as_ptr().cast());
        let changed = match lattice.is_ternary() {
            true => _mm256_add_epi8(codes, eight_of_each_byte(changes)),
            false => _mm256_sign_epi8(codes, _mm256_or_si256(flags(changes), _mm256_set1_epi8(1))),
        };
        _mm256_add_epi8(changed, _mm256_set1_epi8(offset))
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn eight_of_each_byte(word: u32) -> __m256i {
    let each = 0x0101_0101_0101_0101;
    _mm256_shuffle_epi8(_mm256_set1_epi32(word.cast_signed()), _mm256_setr_epi64x(0, each, 2 * each, 3 * each))
}

/// All ones in byte `j` if the word has bit `j`.
#[inline]
#[target_feature(enable = "avx2")]
pub fn flags(word: u32) -> __m256i {
    let bits = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64.cast_signed());
    _mm256_cmpeq_epi8(_mm256_and_si256(eight_of_each_byte(word), bits), bits)
}

/// The book's entry for each index, plus `bias`. The bias goes into the book, where it costs nothing.
#[inline]
#[target_feature(enable = "avx2")]
pub fn look_up(book: &[i8; 16], indices: __m256i, bias: i8) -> __m256i {
    // SAFETY: a book is 16 bytes.
    let book = _mm256_broadcastsi128_si256(unsafe { _mm_loadu_si128(book.as_ptr().cast()) });
    _mm256_shuffle_epi8(_mm256_add_epi8(book, _mm256_set1_epi8(bias)), indices)
}

/// Unpacks a group's fields, from a plane of `bits` bits for each weight, into one byte each.
///
/// # Safety
///
/// The plane must hold the group, and the processor must have AVX2.
#[inline(always)]
unsafe fn fields(plane: &[u8], bits: usize, group: usize) -> __m256i {
    // SAFETY: passed on to the caller; each arm reads the group's `4 * bits` bytes.
    unsafe {
        let start = plane.as_ptr().add(4 * bits * group);
        // Asking ahead keeps more lines in flight than the hardware does alone.
        if bits > 0 {
            _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(PREFETCH_BYTES).cast());
        }
        let (repeated, shifts) = match bits {
            1 => (_mm256_set1_epi32(start.cast::<i32>().read_unaligned()), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)),
            2 => (_mm256_set1_epi64x(start.cast::<i64>().read_unaligned()), _mm256_setr_epi32(0, 0, 2, 2, 4, 4, 6, 6)),
            4 => {
                (_mm256_broadcastsi128_si256(_mm_loadu_si128(start.cast())), _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4))
            }
            8 => return _mm256_loadu_si256(start.cast()),
            _ => return _mm256_setzero_si256(),
        };
        _mm256_and_si256(_mm256_srlv_epi32(repeated, shifts), _mm256_set1_epi8((1 << bits) - 1))
    }
}
