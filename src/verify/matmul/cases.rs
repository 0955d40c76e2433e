//! Products to hold against the reference.

use super::reference;
use crate::ops::matmul::{Grouping, Matmul, VARIANTS};
use crate::random::Random;
use crate::verify::{Case, Check, Suite, tolerance};
use crate::{DType, Result, Tensor};

const LAYOUTS: [&str; 3] = ["nt", "nn", "tn"];

#[derive(Clone, Copy, Debug)]
pub struct Problem {
    dtype: DType,
    layout: &'static str,
    sizes: [usize; 3],
    /// Batches or groups; zero for a plain product.
    batches: usize,
    grouping: Grouping,
    out_is_f32: bool,
    /// With a scale, a bias and an addend.
    epilogue: bool,
    /// NaNs on either side of every row.
    margin: usize,
}

impl Problem {
    pub fn plain(dtype: DType, layout: &'static str, sizes: [usize; 3]) -> Self {
        Self {
            dtype,
            layout,
            sizes,
            batches: 0,
            grouping: Grouping::None,
            out_is_f32: false,
            epilogue: false,
            margin: 0,
        }
    }

    fn random(random: &mut Random) -> Self {
        let unit = random.pick(&[1, 8, 8]);
        let sizes = [random.pick(&[6, 40, 200]), 200, random.pick(&[40, 150, 900])];
        let grouping = random.pick(&[Grouping::None, Grouping::None, Grouping::Rows, Grouping::Depth]);
        Self {
            dtype: random.pick(&DType::FLOATS),
            layout: random.pick(&["nt", "nn", "tn", "tt"]),
            sizes: sizes.map(|limit| random.range(1..limit).next_multiple_of(unit)),
            batches: random.range(usize::from(grouping != Grouping::None)..4),
            grouping,
            out_is_f32: random.flip(),
            epilogue: random.flip(),
            margin: random.pick(&[0, 8, 3]),
        }
    }

    /// Checks each of `variants` that can run the problem.
    pub fn case(self, variants: &[&'static str]) -> Case {
        let (Self { dtype, layout, sizes: [m, n, k], batches, grouping, margin, .. }, variants) =
            (self, variants.to_vec());
        let details = [
            (batches > 0, format!(", {batches} batches")),
            (grouping != Grouping::None, format!(" grouped by {grouping:?}").to_lowercase()),
            (self.out_is_f32, ", into f32".into()),
            (self.epilogue, ", epilogue".into()),
            (margin > 0, format!(", margin {margin}")),
        ];
        let details: String = details.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect();
        Case::new(format!("matmul {dtype} {layout} {m} x {n} x {k}{details}"), move |check| self.run(check, &variants))
    }

    /// Random `[batches, lines, k]`, stored with `k` first or last, and its values in that logical order.
    fn operand(&self, check: &mut Check, batches: usize, lines: usize, k_first: bool) -> Result<(Tensor, Vec<f64>)> {
        let (tensor, values) = check.normal(self.dtype, &[batches.max(1), lines, self.sizes[2]], 1.0)?;
        let turn = |tensor: Tensor| if k_first { tensor.t() } else { Ok(tensor) };
        let tensor = turn(check.relaid(&turn(tensor)?, self.margin)?)?;
        Ok((if batches == 0 { tensor.select(0, 0)? } else { tensor }, values))
    }

    fn run(&self, check: &mut Check, variants: &[&'static str]) -> Result<()> {
        let Self { dtype, layout, sizes: [m, n, k], batches, grouping, .. } = *self;
        let [of_a, of_b, of_out] = match grouping {
            Grouping::None => [batches, if batches == 3 { 0 } else { batches }, batches],
            Grouping::Rows => [0, batches, 0],
            Grouping::Depth => [0, 0, batches],
        };
        let (a, a_values) = self.operand(check, of_a, m, layout.starts_with('t'))?;
        let (b, b_values) = self.operand(check, of_b, n, layout.ends_with('n'))?;
        let b = b.t()?;
        let out_dtype = if self.out_is_f32 { DType::F32 } else { dtype };
        let out_shape = &[of_out, m, n][usize::from(of_out == 0)..];
        let (bias, bias_values) = check.normal(dtype, &[n], 2.0)?;
        let (before, mut expected) = check.normal(out_dtype, out_shape, 2.0)?;

        // The first group starts late, and the last may claim more than there is.
        let length = if grouping == Grouping::Rows { m } else { k };
        let mut offsets: Vec<_> = (0..=batches).map(|_| check.random.range(0..length + 2) as u32).collect();
        offsets.sort_unstable();
        for batch in 0..batches.max(1) {
            let group = || (offsets[batch] as usize).min(length)..(offsets[batch + 1] as usize).min(length);
            let (rows, depth) = match grouping {
                Grouping::None => (0..m, 0..k),
                Grouping::Rows => (group(), 0..k),
                Grouping::Depth => (0..m, group()),
            };
            let start = |batches: usize, size: usize| if batches > 0 { batch * size } else { 0 };
            let (a, b) = (&a_values[start(of_a, m * k) + rows.start * k..], &b_values[start(of_b, n * k)..]);
            let sums = reference::product(a, b, [rows.len(), n, k], depth);
            for (at, (value, sum)) in expected[start(of_out, m * n) + rows.start * n..].iter_mut().zip(sums).enumerate()
            {
                *value = if self.epilogue { 0.5 * sum + bias_values[at % n] + *value } else { sum };
            }
        }
        let offsets = Tensor::from_slice(check.device, &[batches + 1], &offsets)?;

        check.each_variant(variants, |check| {
            let out = check.relaid(&before, self.margin)?;
            let mut matmul = Matmul::new(&a, &b);
            if self.epilogue {
                matmul = matmul.scale(0.5).bias(&bias).addend(if self.margin == 0 { &out } else { &before });
            }
            if grouping != Grouping::None {
                matmul = matmul.grouped(&offsets);
            }
            matmul.run(&out)?;
            check.close("out", &out, &expected, tolerance(out_dtype))
        })
    }
}

/// Products of bf16 whose rows have magnitudes that f16 lacks. Each element's error is measured against the magnitudes
/// of its own row and column. With `along_k`, the operands' magnitudes cancel within each term, so that no line has a
/// single scale.
fn of_any_magnitude(layout: &'static str, along_k: bool) -> Case {
    let [m, n, k] = [20, 24, 72];
    let name = format!("matmul bf16 {layout} of any magnitude{}", if along_k { ", along k too" } else { "" });
    Case::new(name, move |check| {
        let of_line = |line: usize| 2f64.powi((line * 37 % 101) as i32 - 50);
        let mut operand = |lines: usize, k_first: bool, sign: i32| -> Result<_> {
            let mut values = check.normal(DType::BF16, &[lines, k], 1.0)?.1;
            let of_k = |at: usize| if along_k { 2f64.powi(sign * ((at % k) as i32 - 36)) } else { 1.0 };
            values
                .iter_mut()
                .enumerate()
                .for_each(|(at, value)| *value *= of_line(at / k) * of_k(at) * f64::from(at % 7 > 0));
            let tensor = check.tensor(DType::BF16, &[lines, k], &values)?;
            Ok((if k_first { check.relaid(&tensor.t()?, 0)?.t()? } else { tensor }, values))
        };
        let ((a, a_values), (b, b_values)) = (operand(m, layout == "tn", 1)?, operand(n, layout != "nt", -1)?);
        let expected = reference::product(&a_values, &b_values, [m, n, k], 0..k);
        check.each_variant(&["tile_scaled", "tile_small"], |check| {
            let out = check.poisoned(DType::F32, &[m, n])?;
            Matmul::new(&a, &b.t()?).run(&out)?;
            check.close_in_units("out", &out, &expected, tolerance(DType::F32), |at| of_line(at / n) * of_line(at % n))
        })
    })
}

pub fn cases(suite: Suite) -> Vec<Case> {
    let plain = Problem::plain;
    let mut problems = Vec::new();
    match suite {
        Suite::Small => {
            for dtype in DType::FLOATS {
                problems.extend(LAYOUTS.map(|layout| plain(dtype, layout, [72, 136, 40])));
                problems.push(Problem { epilogue: true, ..plain(dtype, "nt", [3, 13, 264]) });
            }
            let small = plain(DType::BF16, "nn", [21, 19, 27]);
            let variants = &["mma_small", "tile_small", "tile_scaled"];
            let options = [
                Problem { batches: 2, out_is_f32: true, epilogue: true, margin: 3, ..small },
                Problem { batches: 3, grouping: Grouping::Rows, ..small },
                Problem { batches: 3, grouping: Grouping::Depth, layout: "tn", ..small },
                // Its rows lie 2,048 bytes apart, so the second column of tiles starts further along k.
                Problem { margin: 368, ..plain(DType::BF16, "nt", [40, 72, 288]) },
            ];
            return problems
                .iter()
                .map(|problem| problem.case(VARIANTS))
                .chain(options.map(|p| p.case(variants)))
                .chain(
                    LAYOUTS
                        .into_iter()
                        .flat_map(|layout| [false, true].map(|along_k| of_any_magnitude(layout, along_k))),
                )
                .collect();
        }
        Suite::Large => {
            for (dtype, layout) in DType::FLOATS.into_iter().flat_map(|dtype| LAYOUTS.map(|layout| (dtype, layout))) {
                problems.push(plain(
                    dtype,
                    layout,
                    if dtype == DType::BF16 { [1024, 9728, 2560] } else { [1000, 1024, 3072] },
                ));
            }
            let experts = Problem { batches: 16, ..plain(DType::BF16, "nt", [2048, 512, 2048]) };
            problems.extend([
                Problem { epilogue: true, ..plain(DType::BF16, "nt", [1, 151_936, 1024]) },
                plain(DType::F16, "nt", [7, 4096, 4096]),
                Problem { epilogue: true, out_is_f32: true, ..plain(DType::BF16, "tn", [32, 1024, 2047]) },
                Problem { grouping: Grouping::Rows, ..experts },
                Problem { grouping: Grouping::Depth, layout: "tn", ..experts },
            ]);
        }
        Suite::Random(seed) => {
            let mut random = Random::new(seed);
            problems.extend((0..6).map(|_| Problem::random(&mut random)));
        }
    }
    problems.into_iter().map(|problem| problem.case(VARIANTS)).collect()
}
