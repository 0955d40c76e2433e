//! The product of one group of weights with one group of input, which the loops over planes and over blocks share.
//!
//! x86 multiplies unsigned bytes by signed ones. So each code gets its type's bias, which makes it unsigned, and each
//! integer sum starts from the input's correction, which takes the bias out again. The integers are exact, and so every
//! instruction set gives the same bits.

use std::arch::x86_64::*;

use super::input::InputGroup;
use super::types::QuantType;

/// AVX2, FMA and F16C, with one way to multiply bytes. The loops are written once, over this trait.
pub trait InstructionSet {
    /// With VNNI, [`add_dots`](Self::add_dots) is exact for any bytes. Without, the sum of two products saturates at 16
    /// bits, so an unsigned byte must not pass 128 and a signed one must not be -128.
    const HAS_VNNI: bool;

    /// Whether this processor has it.
    fn is_detected() -> bool;

    /// Runs `work` compiled for this instruction set. Mark the closure and what it calls `#[inline(always)]`.
    ///
    /// # Safety
    ///
    /// The processor must have this instruction set.
    unsafe fn enabled(work: impl FnOnce());

    /// Adds to each 32-bit lane of `sums` the four products of that lane's bytes.
    ///
    /// # Safety
    ///
    /// The processor must have this instruction set.
    unsafe fn add_dots(sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i;
}

/// Haswell, Zen and later.
pub struct Avx2;

impl InstructionSet for Avx2 {
    const HAS_VNNI: bool = false;

    fn is_detected() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn enabled(work: impl FnOnce()) {
        work();
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn add_dots(sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
        _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(unsigned, signed), _mm256_set1_epi16(1)))
    }
}

/// Alder Lake, Zen 5 and later.
pub struct AvxVnni;

impl InstructionSet for AvxVnni {
    const HAS_VNNI: bool = true;

    fn is_detected() -> bool {
        Avx2::is_detected() && is_x86_feature_detected!("avxvnni")
    }

    #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
    unsafe fn enabled(work: impl FnOnce()) {
        work();
    }

    #[inline]
    #[target_feature(enable = "avxvnni")]
    unsafe fn add_dots(sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
        _mm256_dpbusd_avx_epi32(sums, unsigned, signed)
    }
}

/// Cascade Lake, Zen 4 and later. The registers stay 256 bits wide, but there are twice as many.
pub struct Avx512Vnni;

impl InstructionSet for Avx512Vnni {
    const HAS_VNNI: bool = true;

    fn is_detected() -> bool {
        Avx2::is_detected()
            && is_x86_feature_detected!("avx512vnni")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512bw")
    }

    #[target_feature(enable = "avx2,fma,f16c,avx512vnni,avx512vl,avx512bw")]
    unsafe fn enabled(work: impl FnOnce()) {
        work();
    }

    #[inline]
    #[target_feature(enable = "avx512vnni,avx512vl")]
    unsafe fn add_dots(sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
        _mm256_dpbusd_epi32(sums, unsigned, signed)
    }
}

/// Whether the type's codes have to stay signed, because their bias would make them too large for the instruction set.
#[inline(always)]
const fn stays_signed<I: InstructionSet>(quant: QuantType) -> bool {
    !I::HAS_VNNI && quant.format().bias > 64
}

/// What [`add_product`] expects to have been added to each code, modulo 256.
#[inline(always)]
pub const fn applied_bias<I: InstructionSet>(quant: QuantType) -> i8 {
    if stays_signed::<I>(quant) { 0 } else { quant.format().bias.cast_signed() }
}

/// Adds a group's products to `sum`, four to a lane. `scale` is the weights' scale times the input's. `INPUTS` is how many
/// rows of input the caller multiplies these codes with, which changes no bit.
///
/// # Safety
///
/// The processor must have the instruction set.
#[inline(always)]
pub unsafe fn add_product<I: InstructionSet, const INPUTS: usize>(
    quant: QuantType,
    codes: __m256i,
    input: &InputGroup,
    scale: __m256,
    sum: __m256,
) -> __m256 {
    // SAFETY: passed on to the caller; a group's codes and its corrections are 32 bytes each.
    unsafe {
        let (values, zero) = (_mm256_loadu_si256(input.codes.as_ptr().cast()), _mm256_setzero_si256());
        let dots = if stays_signed::<I>(quant) {
            // One factor's signs are moved onto the other, which leaves it unsigned. It is cheaper to take them from
            // the factor that the tile reuses. But they cannot be moved onto Q8_0's codes, because -128 cannot be
            // negated.
            let (giver, taker) =
                if INPUTS == 1 && quant.format().low_bits != 8 { (values, codes) } else { (codes, values) };
            I::add_dots(zero, _mm256_abs_epi8(giver), _mm256_sign_epi8(taker, giver))
        } else if quant.format().bias == 0 {
            I::add_dots(zero, codes, values)
        } else {
            I::add_dots(_mm256_loadu_si256(input.corrections.as_ptr().cast()), codes, values)
        };
        _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), scale, sum)
    }
}

/// The sum of the eight lanes.
#[inline]
#[target_feature(enable = "avx2")]
pub fn total(sums: __m256) -> f32 {
    let four = _mm_add_ps(_mm256_castps256_ps128(sums), _mm256_extractf128_ps::<1>(sums));
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}
