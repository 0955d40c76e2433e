//! The inner loops with AVX2 or VNNI for a file's own blocks. `repack.rs` says in plain code where their bits lie.

use std::arch::x86_64::*;
use std::array::from_fn;
use std::hint::black_box;

use super::avx2::{flags, lattice_codes, look_up, runs};
use super::avx2_dot::{Avx2, Avx512Vnni, AvxVnni, InstructionSet, add_product, applied_bias, total};
use super::blocks::Products;
use super::factors::power_of_two;
use super::input::{Input, InputRow};
use super::lattice::{Lattice, even_signs};
use super::repack::{lattice_factor, read_lattice_group};
use super::types::QuantType::{self, *};
use super::types::{Codes, GROUP};

/// The type's fastest loop, if the processor can run any.
pub fn products(quant: QuantType) -> Option<Products> {
    products_with::<Avx512Vnni>(quant)
        .or_else(|| products_with::<AvxVnni>(quant))
        .or_else(|| products_with::<Avx2>(quant))
}

/// The type's loop with one instruction set, if the processor has it.
pub fn products_with<I: InstructionSet>(quant: QuantType) -> Option<Products> {
    macro_rules! for_types {
        ($($name:ident)*) => {
            match quant {
                // SAFETY: this is returned only if the processor has the instruction set.
                $($name => |blocks, input, sums| unsafe { of_type::<I, { $name.ggml_id() }>(blocks, input, sums) },)*
            }
        };
    }
    let products: Products = for_types!(Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_S IQ3_XXS MXFP4 IQ2_XXS IQ2_XS IQ2_S IQ1_S IQ1_M);
    I::is_detected().then_some(products)
}

const fn type_of(id: u32) -> QuantType {
    let mut index = 0;
    while QuantType::ALL[index].ggml_id() != id {
        index += 1;
    }
    QuantType::ALL[index]
}

/// # Safety
///
/// The processor must have the instruction set.
unsafe fn of_type<I: InstructionSet, const ID: u32>(blocks: &[u8], input: &Input, sums: &mut [f32]) {
    // SAFETY: passed on to the caller.
    unsafe {
        I::enabled(
            #[inline(always)]
            || {
                for first in (0..input.rows()).step_by(4) {
                    match input.rows() - first {
                        1 => tiles::<I, ID, 2, 1>(blocks, input, first, sums),
                        2 => tiles::<I, ID, 1, 2>(blocks, input, first, sums),
                        3 => tiles::<I, ID, 1, 3>(blocks, input, first, sums),
                        _ => tiles::<I, ID, 1, 4>(blocks, input, first, sums),
                    }
                }
            },
        );
    }
}

/// Multiplies `INPUTS` rows of the input with `ROWS` of the weights at a time. Each sum is made in the same order
/// whatever the tile.
///
/// # Safety
///
/// The processor must have the instruction set.
#[inline(always)]
unsafe fn tiles<I: InstructionSet, const ID: u32, const ROWS: usize, const INPUTS: usize>(
    blocks: &[u8],
    input: &Input,
    first_input: usize,
    sums: &mut [f32],
) {
    let quant = const { type_of(ID) };
    let (block_bytes, input_rows) = (quant.block_bytes(), input.rows());
    let row_blocks = input.groups_per_row * GROUP / quant.block_elements();
    let rows = blocks.len() / (row_blocks * block_bytes);
    assert_eq!(input.quant, quant);
    let inputs: [_; INPUTS] = from_fn(|at| input.row(first_input + at));

    let (starts, length) = runs::<ROWS>(rows);
    for first in 0..length {
        let tile_rows: [usize; ROWS] = from_fn(|run| starts[run] + first);
        // SAFETY: the caller vouches for the instructions. `blocks` has `rows` whole rows, and so has the input for this type.
        unsafe {
            let mut tile = [[_mm256_setzero_ps(); INPUTS]; ROWS];
            for at in 0..row_blocks {
                unrolled::<ROWS>(
                    #[inline(always)]
                    |row| {
                        let block = Block::<ID>(blocks.as_ptr().add((tile_rows[row] * row_blocks + at) * block_bytes));
                        add_block::<I, ID, INPUTS>(block, &inputs, at, &mut tile[row]);
                    },
                );
            }
            for (tile, row) in tile.into_iter().zip(tile_rows) {
                for (sum, input_row) in tile.into_iter().zip(first_input..) {
                    sums[row * input_rows + input_row] = total(sum);
                }
            }
        }
    }
}

/// Adds the products of a row's block `at` with each of the inputs to their sums.
///
/// # Safety
///
/// The processor must have the instruction set. The block must be whole, and the inputs must be rounded for its type and
/// reach its end.
#[inline(always)]
unsafe fn add_block<I: InstructionSet, const ID: u32, const INPUTS: usize>(
    block: Block<ID>,
    inputs: &[InputRow; INPUTS],
    at: usize,
    sums: &mut [__m256; INPUTS],
) {
    let (quant, bias) = const { (type_of(ID), applied_bias::<I>(type_of(ID))) };
    let groups = quant.block_elements() / GROUP;
    // SAFETY: passed on to the caller; a prefetch may name any address.
    unsafe {
        for line in (0..quant.block_bytes()).step_by(64) {
            _mm_prefetch::<_MM_HINT_T0>(block.0.wrapping_add(1024 + line).cast());
        }
        let (scales, minimums) = block.factors();
        // Where eight groups have a scale each, one multiplication by an input's scales serves them all.
        let is_premultiplied = groups == 8 && quant.format().scales.per_group() == 1;
        let mut premultiplied = [[0.0; 8]; INPUTS];
        if is_premultiplied {
            for (out, input) in premultiplied.iter_mut().zip(inputs) {
                let input_scales = _mm256_loadu_ps(input.scales.as_ptr().add(8 * at));
                _mm256_storeu_ps(out.as_mut_ptr(), _mm256_mul_ps(scales[0], input_scales));
            }
            // This keeps them in memory, from where a load broadcasts one without a shuffle.
            black_box(&mut premultiplied);
        }
        for_each_group::<ID>(
            #[inline(always)]
            |i| {
                let (codes, group) = (block.codes(i, bias), at * groups + i);
                for ((sum, input), premultiplied) in sums.iter_mut().zip(inputs).zip(&premultiplied) {
                    let scale = match is_premultiplied {
                        true => _mm256_set1_ps(premultiplied[i]),
                        false => _mm256_mul_ps(
                            scale_of(quant, scales, i),
                            _mm256_set1_ps(*input.scales.get_unchecked(group)),
                        ),
                    };
                    *sum = add_product::<I, INPUTS>(quant, codes, input.groups.get_unchecked(group), scale, *sum);
                }
            },
        );
        if let Some(minimums) = minimums {
            let count = groups * quant.format().scales.per_group();
            for (sum, input) in sums.iter_mut().zip(inputs) {
                *sum = add_minimums(minimums, input.totals.get_unchecked(at * count..(at + 1) * count), *sum);
            }
        }
    }
}

/// Unrolled, each group's offsets and shifts are constants. A grid's look-ups are too long to gain from that.
#[inline(always)]
fn for_each_group<const ID: u32>(mut body: impl FnMut(usize)) {
    if const { type_of(ID).block_elements() == GROUP } {
        body(0);
    } else if const { type_of(ID).format().codes.has_grid() } {
        for i in 0..8 {
            body(i);
        }
    } else {
        unrolled::<8>(body);
    }
}

/// A loop of up to eight turns that is always unrolled. The compiler's own choice varies with the instruction set.
#[inline(always)]
fn unrolled<const TURNS: usize>(mut body: impl FnMut(usize)) {
    const { assert!(TURNS <= 8) };
    macro_rules! turns {
        ($($turn:literal)*) => { $(if const { $turn < TURNS } { body($turn); })* };
    }
    turns!(0 1 2 3 4 5 6 7);
}

/// Group `i`'s scale for each four of its weights, in a type that has one group to a block or two scales to a group.
#[inline]
#[target_feature(enable = "avx2")]
fn scale_of(quant: QuantType, scales: [__m256; 2], i: usize) -> __m256 {
    if quant.block_elements() == GROUP {
        return scales[0];
    }
    let halves = _mm256_add_epi32(_mm256_set1_epi32(2 * i as i32), _mm256_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1));
    _mm256_permutevar8x32_ps(scales[i / 4], halves)
}

/// Adds the dot product of a block's minimums with the input's totals, of which there are 1, 8 or 16.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn add_minimums(minimums: [__m256; 2], totals: &[f32], mut sum: __m256) -> __m256 {
    if let [total] = *totals {
        return _mm256_fmadd_ps(minimums[0], _mm256_set1_ps(total / 8.0), sum);
    }
    for (minimums, totals) in minimums.into_iter().zip(totals.as_chunks::<8>().0) {
        // SAFETY: these are eight floats.
        sum = _mm256_fmadd_ps(minimums, unsafe { _mm256_loadu_ps(totals.as_ptr()) }, sum);
    }
    sum
}

/// The start of a block. Its methods need a whole block of the type with this ggml id, and AVX2 and F16C.
#[derive(Clone, Copy)]
struct Block<const ID: u32>(*const u8);

impl<const ID: u32> Block<ID> {
    const TYPE: QuantType = type_of(ID);

    #[inline(always)]
    unsafe fn read<T>(self, at: usize) -> T {
        // SAFETY: the caller stays within the block, and asks for a type of which any bits are a value.
        unsafe { self.0.add(at).cast::<T>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the block is whole, and the caller keeps the bytes no longer than the block.
        unsafe { std::slice::from_raw_parts(self.0, const { Self::TYPE.block_bytes() }) }
    }

    /// The scales and any minimums, one a lane. A block of one group has its own in every lane.
    ///
    /// The closures inherit the features. Without them, one that the compiler left out of line would call each intrinsic.
    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn factors(self) -> ([__m256; 2], Option<[__m256; 2]>) {
        // SAFETY: passed on to the caller; every offset lies within the type's block.
        unsafe {
            let half = |at: usize| _mm256_cvtph_ps(_mm_set1_epi16(self.read(at)));
            let negated = |at: usize| _mm256_sub_ps(_mm256_setzero_ps(), half(at));
            let nibbles = |at: usize, shift: u32| self.read::<u64>(at) >> shift & 0x0f0f_0f0f_0f0f_0f0f;
            let less_32 = |integers: __m256i| _mm256_sub_epi32(integers, _mm256_set1_epi32(32));
            let odd = |integers: __m256i| _mm256_or_si256(_mm256_slli_epi32::<1>(integers), _mm256_set1_epi32(1));
            let times = |factor: __m256, integers: __m256i| _mm256_mul_ps(factor, _mm256_cvtepi32_ps(integers));
            let bytes = |bytes: u64| _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes.cast_signed()));
            let fields = |word: u32, bits: i32| {
                let shifts = _mm256_mullo_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_epi32(bits));
                let shifted = _mm256_srlv_epi32(_mm256_set1_epi32(word.cast_signed()), shifts);
                _mm256_and_si256(shifted, _mm256_set1_epi32((1 << bits) - 1))
            };
            let only = |scales: __m256| ([scales; 2], None);
            let eighths =
                |factor: __m256, steps: __m256i| times(_mm256_mul_ps(factor, _mm256_set1_ps(0.125)), odd(steps));
            match Self::TYPE {
                Q4_1 | Q5_1 => ([half(0); 2], Some([half(2); 2])),
                Q2_K => {
                    let both = |factor, shift| {
                        [times(factor, bytes(nibbles(0, shift))), times(factor, bytes(nibbles(8, shift)))]
                    };
                    (both(half(80), 0), Some(both(negated(82), 4)))
                }
                Q3_K => {
                    let eight = |shift: u32| {
                        let high = u64::from(self.read::<u32>(104) >> shift);
                        let high = (high & 0x0303_0303) << 4 | (high & 0x0c0c_0c0c) << 34;
                        times(half(108), less_32(bytes(nibbles(96, shift) | high)))
                    };
                    ([eight(0), eight(4)], None)
                }
                Q4_K | Q5_K => {
                    let [scales, minimums, rest] = self.read::<[u32; 3]>(4);
                    let six_bits = |first: u32, low: u32| {
                        let last = low & 0x0f0f_0f0f | first >> 2 & 0x3030_3030;
                        bytes(u64::from(first & 0x3f3f_3f3f) | u64::from(last) << 32)
                    };
                    (
                        [times(half(0), six_bits(scales, rest)); 2],
                        Some([times(negated(2), six_bits(minimums, rest >> 4)); 2]),
                    )
                }
                Q6_K => ([times(half(208), bytes(self.read(192))), times(half(208), bytes(self.read(200)))], None),
                IQ4_XS => {
                    let high = _mm256_slli_epi32::<4>(fields(self.read::<u16>(2).into(), 2));
                    let scales = _mm256_or_si256(fields(self.read(4), 4), high);
                    only(times(half(0), less_32(scales)))
                }
                IQ3_S => only(times(half(0), odd(fields(self.read(106), 4)))),
                IQ3_XXS => only(times(
                    _mm256_mul_ps(half(0), _mm256_set1_ps(0.25)),
                    odd(_mm256_srli_epi32::<28>(self.read(66))),
                )),
                IQ2_XXS => {
                    let odd_words = _mm256_castps_si256(_mm256_shuffle_ps::<0xdd>(self.read(2), self.read(34)));
                    only(eighths(half(0), _mm256_srli_epi32::<28>(_mm256_permute4x64_epi64::<0xd8>(odd_words))))
                }
                IQ2_XS | IQ2_S => {
                    let eight = |from_end| eighths(half(0), fields(self.read(Self::TYPE.block_bytes() - from_end), 4));
                    ([eight(8), eight(4)], None)
                }
                IQ1_S => {
                    let steps = _mm256_srli_epi32::<12>(_mm256_cvtepu16_epi32(self.read(34)));
                    only(eighths(half(0), _mm256_and_si256(steps, _mm256_set1_epi32(7))))
                }
                IQ1_M => {
                    let factor =
                        _mm256_cvtph_ps(_mm_set1_epi16(lattice_factor(Lattice::Iq1M, self.bytes()).cast_signed()));
                    let eight = |word: u32| eighths(factor, fields(word & 0xfff | word >> 4 & 0xff_f000, 3));
                    ([eight(self.read(48)), eight(self.read(52))], None)
                }
                MXFP4 => only(_mm256_set1_ps(power_of_two(self.read(0)))),
                Q4_0 | Q5_0 | Q8_0 | IQ4_NL => only(half(0)),
            }
        }
    }

    /// Group `i`'s codes, less the type's zero and plus `bias`, modulo 256.
    #[inline(always)]
    unsafe fn codes(self, i: usize, bias: i8) -> __m256i {
        // SAFETY: passed on to the caller; every offset lies within the type's block.
        unsafe {
            let masked = |bytes: __m256i, bits: usize| _mm256_and_si256(bytes, _mm256_set1_epi8((1 << bits) - 1));
            let nibbles = |at: usize| {
                let repeated = _mm256_broadcastsi128_si256(self.read(at));
                masked(_mm256_srlv_epi64(repeated, _mm256_setr_epi64x(0, 0, 4, 4)), 4)
            };
            let striped = |at: usize, bits: usize, i: usize| {
                let run = self.read(at + i * bits / 8 * GROUP);
                masked(_mm256_srlv_epi32(run, _mm256_set1_epi32((i * bits % 8) as i32)), bits)
            };
            let five_or_six = |low: __m256i, high: __m256i| _mm256_or_si256(low, _mm256_slli_epi32::<4>(high));
            let bits = match Self::TYPE {
                Q4_0 | IQ4_NL => nibbles(2),
                Q5_0 => five_or_six(nibbles(6), masked(flags(self.read(2)), 1)),
                Q4_1 => nibbles(4),
                Q5_1 => five_or_six(nibbles(8), masked(flags(self.read(4)), 1)),
                Q8_0 => self.read(2),
                Q2_K => striped(16, 2, i),
                Q3_K => _mm256_or_si256(striped(32, 2, i), _mm256_slli_epi32::<2>(striped(0, 1, i))),
                MXFP4 => nibbles(1),
                Q4_K => striped(16, 4, i),
                Q5_K => five_or_six(striped(48, 4, i), striped(16, 1, i)),
                Q6_K => five_or_six(striped(0, 4, i & 4 | (i & 1) << 1 | (i & 2) >> 1), striped(128, 2, i)),
                IQ4_XS => nibbles(8 + 16 * i),
                IQ3_S => _mm256_or_si256(flags(self.read(74 + 4 * i)), _mm256_set1_epi8(1)),
                IQ3_XXS => _mm256_or_si256(flags(even_signs(self.read(66 + 4 * i))), _mm256_set1_epi8(1)),
                // Their bits are read with their points, below.
                IQ2_XXS | IQ2_XS | IQ2_S | IQ1_S | IQ1_M => _mm256_setzero_si256(),
            };
            let format = const { Self::TYPE.format() };
            match format.codes {
                Codes::Plain => _mm256_add_epi8(bits, _mm256_set1_epi8(bias - format.zero)),
                Codes::Book(book) => look_up(book, bits, bias),
                Codes::Grid(grid) => {
                    let (points, ninth_bits) = (
                        self.read::<[u8; 8]>(2 + 8 * i),
                        if Self::TYPE == IQ3_S { usize::from(self.read::<u8>(66 + i)) } else { 0 },
                    );
                    let magnitudes: [_; 8] = from_fn(|at| grid[usize::from(points[at]) | (ninth_bits >> at & 1) << 8]);
                    let codes = _mm256_sign_epi8(_mm256_loadu_si256(magnitudes.as_ptr().cast()), bits);
                    _mm256_add_epi8(codes, _mm256_set1_epi8(bias))
                }
                Codes::Points(lattice) => {
                    lattice_codes(lattice, read_lattice_group(lattice, self.bytes(), i), bias - format.zero)
                }
            }
        }
    }
}
