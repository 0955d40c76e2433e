//! Quantised matrices to hold against the reference.

use std::cell::OnceCell;

use half::f16;
use rayon::prelude::*;

use super::reference;
use crate::dispatch::tunables::VECTOR;
use crate::ops::gated_activation::{Activation, GatedActivation};
use crate::ops::quant::matvec::MAX_ROW_IN_LDS;
use crate::ops::quant::product::VARIANTS;
use crate::ops::quant::product::{MAX_MATVEC_ROWS, QuantMatmul};
use crate::ops::quant::{NormedInput, PostNorm, QuantMatrix, QuantType, SLAB_BYTES};
use crate::ops::rms_norm::RmsNormLayer;
use crate::random::Random;
use crate::verify::{Case, Check, Suite, round_to, tolerance};
use crate::{DType, KernelPath, Result, Tensor};

/// Blocks of random bits, but for factors that keep the weights finite and of one size.
pub fn random_blocks(quant: QuantType, weights: usize, random: &mut Random) -> Vec<u8> {
    use QuantType::*;
    let length = weights / quant.block_elements() * quant.block_bytes();
    let mut bytes: Vec<_> = (0..length).map(|_| random.bits() as u8).collect();
    let factors: &[usize] = match quant {
        MXFP4 | IQ1_M => &[],
        Q4_0 | Q5_0 | Q8_0 | IQ4_NL | IQ4_XS | IQ3_S | IQ3_XXS | IQ2_XXS | IQ2_XS | IQ2_S | IQ1_S => &[0],
        Q4_1 | Q5_1 | Q4_K | Q5_K => &[0, 2],
        Q2_K => &[80, 82],
        Q3_K => &[108],
        Q6_K => &[208],
    };
    for block in bytes.chunks_mut(quant.block_bytes()) {
        for &at in factors {
            block[at..at + 2].copy_from_slice(&f16::from_f64(random.normal() / 1024.0).to_le_bytes());
        }
        if quant == MXFP4 {
            block[0] = 120 + block[0] % 4;
        }
        if quant == IQ1_M {
            let factor = f16::from_f64(random.normal() / 1024.0).to_bits();
            for (nibble, byte) in block[49..].iter_mut().step_by(2).enumerate() {
                *byte = *byte & 15 | ((factor >> (4 * nibble) & 15) as u8) << 4;
            }
        }
    }
    bytes
}

/// What the pinned variant rounds, which its reference rounds too.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rounding {
    /// To 8 bits.
    Input,
    /// To the input's type. On AMD the tiled kernels send a tie of bf16 away from zero.
    Weights { ties_away: bool },
}

impl Rounding {
    /// The CPU has no variants, so there `cpu_rounds_input` says whether the input is rounded.
    pub fn of(check: &Check, dtype: DType, transposed: bool, cpu_rounds_input: bool) -> Self {
        if !transposed && check.variant.map_or(cpu_rounds_input, |variant| KernelPath::of(variant) == KernelPath::Tile)
        {
            return Self::Input;
        }
        Self::Weights {
            ties_away: dtype == DType::BF16 && check.device.target().is_some_and(|gfx| gfx.starts_with("gfx")),
        }
    }

    /// The input and the weights, as the product takes them.
    pub fn apply(self, dtype: DType, input: &[f64], weights: &[f64]) -> [Vec<f64>; 2] {
        let rounded = |&weight: &f64| match self {
            Self::Input => weight,
            Self::Weights { ties_away: false } => round_to(dtype, weight),
            Self::Weights { ties_away: true } => f32::from_bits(((weight as f32).to_bits() + 0x8000) & !0xffff).into(),
        };
        [
            if self == Self::Input { reference::rounded_input(input) } else { input.into() },
            weights.par_iter().map(rounded).collect(),
        ]
    }
}

/// Runs `body` with each variant pinned, and with what `expected` makes of that variant's rounding.
pub(crate) fn each_rounding(
    check: &mut Check,
    variants: &[&'static str],
    rounding: impl Fn(&Check) -> Rounding,
    expected: impl Fn(Rounding) -> Vec<f64>,
    body: impl Fn(&mut Check, &[f64]) -> Result<()>,
) -> Result<()> {
    let known = [OnceCell::new(), OnceCell::new()];
    check.each_variant(variants, |check| {
        let rounding = rounding(check);
        body(check, known[usize::from(rounding == Rounding::Input)].get_or_init(|| expected(rounding)))
    })
}

/// Holds one variant against the reference, for `autotune`. `sizes` are m, n and k.
pub fn product_case(
    quant: QuantType,
    dtype: DType,
    transposed: bool,
    [m, n, k]: [usize; 3],
    variant: &'static str,
) -> Case {
    let (work, sizes) = if transposed { (Work::Transposed, [m, k, n]) } else { (Work::Apply, [m, n, k]) };
    Problem::plain(quant, work, dtype, sizes).case(&[variant])
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Work {
    Dequantise,
    Gather,
    Apply,
    Normed,
    Gated(Activation),
    Transposed,
}

#[derive(Clone, Copy, Debug)]
struct Problem {
    quant: QuantType,
    work: Work,
    dtype: DType,
    /// The rows of the input or the output, and then the matrix's shape.
    sizes: [usize; 3],
    out_is_f32: bool,
    /// With a bias and an addend; before a norm, with a post norm.
    epilogue: bool,
    /// NaNs on either side of every row.
    margin: usize,
    slab_bytes: usize,
}

impl Problem {
    fn plain(quant: QuantType, work: Work, dtype: DType, sizes: [usize; 3]) -> Self {
        Self { quant, work, dtype, sizes, out_is_f32: false, epilogue: false, margin: 0, slab_bytes: SLAB_BYTES }
    }

    fn random(random: &mut Random, work: Work) -> Self {
        let (quant, most_rows) = (random.pick(&QuantType::ALL), random.pick(&[2, 17, 40]));
        let most_columns = if matches!(work, Work::Apply | Work::Normed) && most_rows < 40 { 4500 } else { 600 };
        let columns = random.range(1..most_columns).next_multiple_of(quant.block_elements());
        Self {
            quant,
            work,
            dtype: random.pick(&DType::FLOATS),
            sizes: [random.range(1..most_rows), random.range(1..50), columns],
            out_is_f32: random.flip(),
            epilogue: random.flip(),
            margin: random.pick(&[0, 8, 3]),
            slab_bytes: random.pick(&[SLAB_BYTES, 16 << 10]),
        }
    }

    fn case(self, variants: &[&'static str]) -> Case {
        let variants = variants.to_vec();
        let Self { quant, work, dtype, sizes: [m, rows, columns], margin, slab_bytes, .. } = self;
        let details = [
            (self.out_is_f32, ", into f32".into()),
            (self.epilogue, ", epilogue".into()),
            (margin > 0, format!(", margin {margin}")),
            (slab_bytes != SLAB_BYTES, format!(", slabs of {slab_bytes} bytes")),
        ];
        let details: String = details.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect();
        let op = match work {
            Work::Dequantise => "dequantise",
            Work::Gather => "dequantise gathered",
            Work::Apply => "quant_matmul",
            Work::Normed => "quant_matmul normed",
            Work::Gated(_) => "quant_matmul gated",
            Work::Transposed => "quant_matmul transposed",
        };
        Case::new(format!("{op} {quant} {dtype} {m} of {rows} x {columns}{details}"), move |check| {
            let blocks = random_blocks(quant, rows * columns, &mut check.random);
            let matrix = QuantMatrix::new(check.device, quant, rows, columns, &blocks)?.with_slab_bytes(slab_bytes);
            let weights = reference::weights(quant, &blocks);
            match work {
                Work::Dequantise | Work::Gather => self.look_up(check, &matrix, &weights),
                Work::Apply | Work::Transposed => self.multiply(check, &matrix, weights, &variants),
                Work::Normed | Work::Gated(_) => self.norm_and_multiply(check, &matrix),
            }
        })
    }

    /// Against the ops apart, each of which has its own reference.
    fn norm_and_multiply(self, check: &mut Check, matrix: &QuantMatrix) -> Result<()> {
        let Self { dtype, sizes: [m, rows, columns], .. } = self;
        let mut draw = |shape: &[usize], deviation| check.normal(dtype, shape, deviation).map(|(tensor, _)| tensor);
        let (x, residual, bias) = (draw(&[m, columns], 3.0)?, draw(&[m, columns], 1.0)?, draw(&[rows], 1.0)?);
        let (weight, post_weight) = (draw(&[columns], 1.0)?, draw(&[columns], 1.0)?);
        let (norm, bias) = (RmsNormLayer { weight: &weight, offset: 1.0, eps: 0.5 }, self.epilogue.then_some(&bias));
        let post_norm = PostNorm {
            norm: RmsNormLayer { weight: &post_weight, offset: 0.5, eps: 2.0 },
            x: &x,
            residual: &residual,
            scale: 0.7,
        };
        let new = |dtype, width| check.poisoned(dtype, &[m, width]);
        let streams = [new(dtype, columns)?, new(dtype, columns)?];
        let [one, other] = streams.each_ref().map(|stream| match self.epilogue {
            true => NormedInput { norm, input: stream, post_norm: Some(post_norm) },
            false => NormedInput { norm, input: &x, post_norm: None },
        });
        let (apart, out) = if let Work::Gated(gate) = self.work {
            let (both, half) = (new(dtype, rows)?, rows / 2);
            let (ups, out) = (both.narrow(1, half, half)?, new(dtype, half)?);
            QuantMatmul::new(&one.compute()?, matrix).run(&both)?;
            GatedActivation::new(gate, &both.narrow(1, 0, half)?, &ups).run(&ups)?;
            matrix.apply_gated(other, gate, &out)?;
            (ups, out)
        } else {
            let (apart, out) = (new(DType::F32, rows)?, new(DType::F32, rows)?);
            QuantMatmul::new(&one.compute()?, matrix).bias(bias).run(&apart)?;
            matrix.apply_normed(other, bias, &out)?;
            (apart, out)
        };
        check.close("the residual stream", other.input, &check.values(one.input)?, 0.0)?;
        check.close("out", &out, &check.values(&apart)?, 0.0)
    }

    fn look_up(self, check: &mut Check, matrix: &QuantMatrix, weights: &[f64]) -> Result<()> {
        let Self { dtype, sizes: [m, rows, columns], .. } = self;
        let indices: Vec<_> = match self.work {
            Work::Gather => (1..m).map(|_| check.random.range(0..rows + 1) as u32).chain([u32::MAX]).collect(),
            _ => (rows.saturating_sub(m) as u32..rows as u32).collect(),
        };
        let out = check.relaid(&check.poisoned(dtype, &[indices.len(), columns])?, self.margin)?;
        match self.work {
            Work::Gather => matrix.gather_rows(&Tensor::from_slice(check.device, &[m], &indices)?, &out)?,
            _ => matrix.dequantise(indices[0] as usize, &out)?,
        }
        let zeros = vec![0.0; columns];
        let expected = indices.iter().flat_map(|&index| weights.chunks(columns).nth(index as usize).unwrap_or(&zeros));
        check.close("out", &out, &expected.map(|&weight| round_to(dtype, weight)).collect::<Vec<_>>(), 0.0)
    }

    fn multiply(
        self,
        check: &mut Check,
        matrix: &QuantMatrix,
        mut weights: Vec<f64>,
        variants: &[&'static str],
    ) -> Result<()> {
        let (Self { dtype, sizes: [m, rows, columns], .. }, transposed) = (self, self.work == Work::Transposed);
        let (k, n) = if transposed { (rows, columns) } else { (columns, rows) };
        let (input, values) = check.normal(dtype, &[m, k], 1.0)?;
        if transposed {
            weights = (0..n * k).map(|at| weights[at % k * n + at / k]).collect();
        }
        let out_dtype = if self.out_is_f32 { DType::F32 } else { dtype };
        let typical = (weights.iter().map(|weight| weight * weight).sum::<f64>() / n as f64).sqrt() / 2.0;
        let (bias, bias_values) = check.normal(dtype, &[n], typical)?;
        let (before, before_values) = check.normal(out_dtype, &[m, n], typical)?;
        let expected = |rounding: Rounding| {
            let [values, weights] = rounding.apply(dtype, &values, &weights);
            let mut sums = reference::product(&values, &weights, k);
            if self.epilogue {
                let bias = |at: usize| if transposed { 0.0 } else { bias_values[at % n] };
                sums.iter_mut().enumerate().for_each(|(at, sum)| *sum += bias(at) + before_values[at]);
            }
            sums
        };
        let input = check.relaid(&input, self.margin)?;
        let rounding = |check: &Check| Rounding::of(check, dtype, transposed, m <= MAX_MATVEC_ROWS);
        each_rounding(check, variants, rounding, expected, |check, expected| {
            let out = check.relaid(&before, self.margin)?;
            let addend = self.epilogue.then_some(if self.margin == 0 { &out } else { &before });
            match transposed {
                true => QuantMatmul::input_gradient(&input, matrix).addend(addend).run(&out)?,
                false => {
                    QuantMatmul::new(&input, matrix).bias(self.epilogue.then_some(&bias)).addend(addend).run(&out)?
                }
            }
            check.close("out", &out, expected, tolerance(out_dtype))
        })
    }
}

pub fn cases(suite: Suite) -> Vec<Case> {
    use {DType::*, QuantType::*, Work::*};
    let (plain, mut problems, mut cases) = (Problem::plain, Vec::new(), Vec::new());
    match suite {
        Suite::Small => {
            // Every type goes through the matvec and the smallest tiles, and two types through every variant.
            for (quant, dtype) in QuantType::ALL.into_iter().zip([BF16, F16].into_iter().cycle()) {
                let (columns, product) = (3 * quant.block_elements(), |dtype, m, columns| Problem {
                    out_is_f32: true,
                    ..plain(quant, Apply, dtype, [m, 7, columns])
                });
                problems.push(plain(quant, Dequantise, F32, [2, 3, columns]));
                problems.extend([product(dtype, 1, columns), product(F32, 3, columns)]);
                cases.push(product(dtype, 2, columns.min(256)).case(&["mma_16", "tile_16"]));
            }
            // In the transposed tiles, a thread looks up the points of two rows.
            cases.push(plain(IQ1_M, Transposed, BF16, [2, 3, 256]).case(&["mma_32", "tile_32"]));
            let tiled = |quant, work, dtype| Problem {
                epilogue: true,
                slab_bytes: 1024,
                ..plain(quant, work, dtype, [17, 13, 96])
            };
            let every_variant = [tiled(Q5_0, Apply, BF16), tiled(Q4_1, Apply, F16)].into_iter();
            let every_variant = every_variant.chain(DType::FLOATS.map(|dtype| tiled(Q5_0, Transposed, dtype)));
            cases.extend(every_variant.map(|problem| problem.case(VARIANTS)));
            problems.extend([
                plain(Q6_K, Gather, BF16, [3, 4, 256]),
                Problem { margin: 3, ..plain(Q4_1, Gather, F16, [3, 4, 32]) },
                Problem { epilogue: true, ..plain(Q4_K, Apply, BF16, [1, 9, 2304]) },
                Problem { epilogue: true, margin: 3, ..plain(IQ4_NL, Apply, F16, [6, 17, 1056]) },
                plain(Q8_0, Apply, BF16, [1, 600, 32]),
                plain(Q4_0, Apply, BF16, [1, 2, MAX_ROW_IN_LDS]),
                plain(Q4_0, Apply, BF16, [1, 2, MAX_ROW_IN_LDS + 32]),
                plain(Q4_0, Normed, BF16, [1, 5, 4128]),
                plain(Q6_K, Normed, F16, [1, 5, 256]),
                Problem { epilogue: true, ..plain(Q8_0, Normed, F32, [1, 19, 1056]) },
                plain(Q4_0, Gated(Activation::Silu), BF16, [1, 208, 64]),
                plain(IQ4_NL, Gated(Activation::GeluTanh), F16, [1, 16, 96]),
                plain(Q5_0, Gated(Activation::Sigmoid), F32, [1, 16, 32]),
                plain(Q4_0, Gated(Activation::Silu), BF16, [2, 16, 64]),
                Problem { epilogue: true, ..plain(IQ4_NL, Gated(Activation::GeluTanh), BF16, [1, 16, 4128]) },
            ]);
        }
        Suite::Large => {
            for quant in QuantType::ALL {
                problems
                    .extend([1, 7].map(|m| Problem { out_is_f32: true, ..plain(quant, Apply, BF16, [m, 2048, 4096]) }));
                problems.push(plain(quant, Gather, BF16, [512, 1000, 2560]));
                problems.extend(
                    [Apply, Transposed]
                        .map(|work| Problem { out_is_f32: true, ..plain(quant, work, BF16, [300, 520, 1024]) }),
                );
            }
            let feed_forward = |work, m| Problem { epilogue: true, ..plain(Q4_K, work, BF16, [m, 9728, 2560]) };
            problems.extend([feed_forward(Apply, 16), feed_forward(Apply, 200), feed_forward(Transposed, 200)]);
            problems.extend([Apply, Normed, Gated(Activation::Silu)].map(|work| feed_forward(work, 1)));
        }
        Suite::Random(seed) => {
            let mut random = Random::new(seed);
            problems.extend(
                [Dequantise, Gather, Apply, Apply, Transposed, Normed].map(|work| Problem::random(&mut random, work)),
            );
        }
    }
    let variants = if suite == Suite::Small { &[VECTOR][..] } else { VARIANTS };
    problems.into_iter().map(|problem| problem.case(variants)).chain(cases).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::Device;
    use crate::ops::quant::blocks::by_way_of_planes;
    use crate::ops::quant::cpu::{Input, Loops, Planes, matvec};
    use crate::runtime::Host;

    /// The cases above take AVX2 wherever there is any.
    #[test]
    fn the_portable_matvec_matches_the_reference() {
        let (mut random, mutex) = (Random::new(1), Mutex::new(()));
        for quant in QuantType::ALL {
            let blocks = random_blocks(quant, 5 * 512, &mut random);
            let matrix = QuantMatrix::new(&Device::cpu(), quant, 5, 512, &blocks).unwrap();
            let input: Vec<_> = (0..3 * 512).map(|_| random.normal() as f32).collect();
            let found = matvec(Loops::PORTABLE, Planes::of(&matrix, &Host::new(&mutex.lock().unwrap())), &input);
            let mut of_blocks = vec![0.0; found.len()];
            by_way_of_planes(quant, &blocks, &Input::new(quant, 512 / 32, &input), &mut of_blocks);
            assert_eq!(of_blocks, found, "{quant}");
            let input = reference::rounded_input(&input.into_iter().map(f64::from).collect::<Vec<_>>());
            let expected = reference::product(&reference::weights(quant, &blocks), &input, 512);
            let limit = tolerance(DType::F32) * expected.iter().map(|sum| sum.abs()).sum::<f64>() / 15.0;
            assert!(found.iter().zip(&expected).all(|(&a, b)| (f64::from(a) - b).abs() < limit), "{quant}");
        }
    }
}
