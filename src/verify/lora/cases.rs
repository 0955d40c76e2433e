//! Runs with no adapter, with one and with several. The adapters differ in rank and in targets, and the one that no row
//! chooses holds NaNs.

use super::reference::update;
use crate::ops::lora::{LoraBank, LoraRows};
use crate::random::Random;
use crate::verify::{Case, Check, Suite, tolerance};
use crate::{DType, Result};

/// The runs take these in turn.
const CHOICES: [&[(usize, f32)]; 4] = [&[(1, 1.0)], &[(0, 0.5), (1, -1.5), (3, 2.0)], &[], &[(3, 1.0)]];
const UNUSED: usize = 2;

#[derive(Clone, Copy, Debug)]
struct Problem {
    inputs: usize,
    widths: [usize; 3],
    rank: usize,
    /// The rows of each run.
    runs: [usize; 6],
}

pub fn cases(suite: Suite) -> Vec<Case> {
    let small = [
        Problem { inputs: 40, widths: [1030, 3, 18], rank: 5, runs: [1, 11, 2, 8, 3, 1] },
        Problem { inputs: 8200, widths: [8, 8, 8], rank: 2, runs: [1, 0, 0, 0, 2, 0] },
    ];
    let large = [
        Problem { inputs: 3584, widths: [3584, 512, 512], rank: 16, runs: [1; 6] },
        Problem { inputs: 18944, widths: [2048, 1024, 512], rank: 32, runs: [1, 100, 1, 411, 1, 1] },
    ];
    let draw = |random: &mut Random| Problem {
        inputs: 8 * random.range(1..300),
        widths: [(); 3].map(|()| random.range(1..200)),
        rank: random.range(1..12),
        runs: [(); 6].map(|()| random.range(1..12)),
    };
    suite.float_cases("lora", &small, &large, draw, run)
}

fn run(check: &mut Check, dtype: DType, Problem { inputs, widths, rank, runs }: Problem) -> Result<()> {
    let ranks = [[rank, 0, rank], [2 * rank, rank, 1], [rank; 3], [0, rank, 0]];
    let sizes = ranks.map(|ranks| Vec::from_iter(ranks.into_iter().zip([0.5, 1.0, 2.0])));
    let bank = LoraBank::new(check.device, dtype, inputs, &widths, &sizes)?;
    let runs = Vec::from_iter(runs.into_iter().zip(CHOICES.into_iter().cycle()));
    let choices = Vec::from_iter(runs.iter().flat_map(|&(rows, chosen)| std::iter::repeat_n(chosen, rows)));
    let outputs = widths.iter().sum::<usize>().next_multiple_of(8);
    let (input, values) = check.normal_slice(dtype, &[choices.len(), inputs], 1.0)?;
    let (out, mut expected) = check.normal_slice(dtype, &[choices.len(), outputs], 1.0)?;

    for (adapter, sizes) in sizes.iter().enumerate() {
        for (projection, &(rank, scale)) in sizes.iter().enumerate().filter(|(_, size)| size.0 > 0) {
            let (a, of_a) = check.normal(dtype, &[rank, inputs], (inputs as f64).powf(-0.5))?;
            let (b, of_b) = check.normal(dtype, &[widths[projection], rank], (rank as f64).powf(-0.5))?;
            let a = if adapter == UNUSED { check.poisoned(dtype, a.shape())? } else { a };
            bank.set(adapter, projection, &a, &b)?;
            let first_output: usize = widths[..projection].iter().sum();
            for ((chosen, values), sums) in choices.iter().zip(values.chunks(inputs)).zip(expected.chunks_mut(outputs))
            {
                let Some((_, strength)) = chosen.iter().find(|(index, _)| *index == adapter) else { continue };
                let terms = sums[first_output..].iter_mut().zip(update(values, &of_a, &of_b));
                terms.for_each(|(sum, term)| *sum += f64::from(strength * scale) * term);
            }
        }
    }
    bank.add_to(&LoraRows::new(check.device, runs)?, &input, &out)?;
    check.close("out", &out, &expected, tolerance(dtype))
}
