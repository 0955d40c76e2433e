//! Holds each instruction set's loops against the reference, and against each other to the bit.

use std::arch::x86_64::__m256i;
use std::array::from_fn;
use std::mem::transmute;

use super::cases::random_blocks;
use super::reference;
use crate::DType;
use crate::ops::quant::avx2::loops_with;
use crate::ops::quant::avx2_blocks::products_with;
use crate::ops::quant::avx2_dot::{Avx2, Avx512Vnni, AvxVnni, InstructionSet};
use crate::ops::quant::cpu::{Input, Planes};
use crate::ops::quant::repack;
use crate::ops::quant::types::{GROUP, QuantType};
use crate::random::Random;
use crate::verify::tolerance;

/// VNNI's loops on any processor with AVX2, with `vpdpbusd` in software as Intel's manual defines it.
struct EmulatedVnni;

impl InstructionSet for EmulatedVnni {
    const HAS_VNNI: bool = true;

    fn is_detected() -> bool {
        Avx2::is_detected()
    }

    #[inline(always)]
    unsafe fn enabled(work: impl FnOnce()) {
        // SAFETY: passed on to the caller.
        unsafe { Avx2::enabled(work) }
    }

    #[inline(never)]
    unsafe fn add_dots(sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
        // SAFETY: each of these types is 32 bytes, of which any are a value.
        unsafe {
            let sums = transmute::<__m256i, [i32; 8]>(sums);
            let (unsigned, signed) = (transmute::<__m256i, [u8; 32]>(unsigned), transmute::<__m256i, [i8; 32]>(signed));
            let product = |at: usize| i32::from(unsigned[at]) * i32::from(signed[at]);
            transmute::<[i32; 8], __m256i>(from_fn(|lane| {
                sums[lane] + (4 * lane..4 * lane + 4).map(product).sum::<i32>()
            }))
        }
    }
}

struct Problem {
    quant: QuantType,
    rows: usize,
    columns: usize,
    blocks: Vec<u8>,
    input: Vec<f32>,
}

/// The sums `[weight row][input row]`, from planes and then from blocks.
type Sums = [Vec<f32>; 2];

impl Problem {
    /// Every type with every shape of tile. The sizes give runs that overlap, several batches of scales with a short last
    /// one, and rows that are not a whole number of vectors of scales.
    fn all() -> Vec<Self> {
        let (mut random, mut problems) = (Random::new(1), Vec::new());
        for quant in QuantType::ALL {
            for (rows, columns, input_rows) in
                [(1, 32, 1), (43, 576, 1), (5, 4128, 1), (21, 576, 2), (3, 96, 3), (11, 288, 9)]
            {
                let columns = usize::next_multiple_of(columns, quant.block_elements());
                let blocks = random_blocks(quant, rows * columns, &mut random);
                let input: Vec<_> = (0..input_rows * columns).map(|_| random.normal() as f32).collect();
                // These round to 127 and -127 alone, which is where a 16-bit sum would saturate.
                let signs = input.iter().map(|value| value.signum()).collect();
                problems.extend([input, signs].map(|input| Self {
                    quant,
                    rows,
                    columns,
                    blocks: blocks.clone(),
                    input,
                }));
            }
        }
        problems
    }

    /// `None` if the processor lacks the instruction set.
    fn sums<I: InstructionSet>(&self, input: &[f32]) -> Option<Sums> {
        let Self { quant, rows, columns, .. } = *self;
        let (input, planes) = (Input::new(quant, columns / GROUP, input), repack::repack(quant, &self.blocks));
        let planes = Planes::new(quant, rows, columns / GROUP, planes.each_ref().map(Vec::as_slice));
        let [mut of_planes, mut of_blocks] = from_fn(|_| vec![f32::NAN; rows * input.rows()]);
        planes.multiply(loops_with::<I>(quant)?, &input, &mut of_planes);
        products_with::<I>(quant)?(&self.blocks, &input, &mut of_blocks);
        Some([of_planes, of_blocks])
    }

    fn avx2_sums(&self, input: &[f32]) -> Sums {
        self.sums::<Avx2>(input).expect("these tests need a processor with AVX2")
    }

    fn name(&self) -> String {
        format!("{} {} of {} x {}", self.quant, self.input.len() / self.columns, self.rows, self.columns)
    }
}

fn bits(sums: &Sums) -> [Vec<u32>; 2] {
    sums.each_ref().map(|sums| sums.iter().map(|sum| sum.to_bits()).collect())
}

#[test]
fn avx2_matches_the_reference() {
    for problem in Problem::all() {
        let weights = reference::weights(problem.quant, &problem.blocks);
        let input = reference::rounded_input(&Vec::from_iter(problem.input.iter().copied().map(f64::from)));
        let expected = reference::product(&weights, &input, problem.columns);
        let typical = expected.iter().map(|sum| sum.abs()).sum::<f64>() / expected.len() as f64;
        let is_close =
            |(&found, expected): (&f32, &f64)| (f64::from(found) - expected).abs() <= tolerance(DType::F32) * typical;
        for found in problem.avx2_sums(&problem.input) {
            assert!(found.iter().zip(&expected).all(is_close), "{}", problem.name());
        }
    }
}

/// The emulation always runs, and the real instructions run wherever the processor has them.
#[test]
fn vnni_gives_the_bits_of_avx2() {
    for problem in Problem::all() {
        let (input, expected) = (&problem.input, bits(&problem.avx2_sums(&problem.input)));
        let sets = [
            ("emulated VNNI", true, problem.sums::<EmulatedVnni>(input)),
            ("AVX-VNNI", AvxVnni::is_detected(), problem.sums::<AvxVnni>(input)),
            ("AVX-512 VNNI", Avx512Vnni::is_detected(), problem.sums::<Avx512Vnni>(input)),
        ];
        for (set, must_run, found) in sets {
            assert_eq!(found.as_ref().map(bits).as_ref(), must_run.then_some(&expected), "{set}, {}", problem.name());
        }
    }
}

#[test]
fn a_row_of_input_gives_the_same_bits_alone() {
    for problem in Problem::all() {
        let (together, rows) = (problem.avx2_sums(&problem.input), problem.input.chunks(problem.columns));
        let count = rows.len();
        for (row, input) in rows.enumerate() {
            let expected = together.each_ref().map(|sums| sums[row..].iter().step_by(count).copied().collect());
            assert_eq!(bits(&problem.avx2_sums(input)), bits(&expected), "row {row}, {}", problem.name());
        }
    }
}
