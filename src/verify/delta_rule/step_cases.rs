//! The delta net's whole step, against the four ops apart, each of which has its own reference.

use crate::ops::convolution::Convolution;
use crate::ops::delta_rule::{DeltaHeads, DeltaNetStep, DeltaRule};
use crate::ops::gated_activation::{Activation, GatedActivation};
use crate::ops::rms_norm::RmsNorm;
use crate::ops::spans::{Span, Spans};
use crate::random::Random;
use crate::verify::{Case, Check, Suite};
use crate::{DType, Result};

#[derive(Clone, Copy, Debug)]
struct Problem {
    dtype: DType,
    heads: DeltaHeads,
    taps: usize,
    tokens: usize,
}

pub fn cases(suite: Suite) -> Vec<Case> {
    let problem = |dtype, [key_heads, value_heads, key_dim, value_dim]: [usize; 4], taps, tokens| Problem {
        dtype,
        heads: DeltaHeads { key_heads, value_heads, key_dim, value_dim },
        taps,
        tokens,
    };
    let problems = match suite {
        Suite::Small => vec![
            problem(DType::BF16, [2, 4, 48, 16], 4, 2),
            problem(DType::F16, [1, 1, 16, 32], 1, 1),
            problem(DType::F32, [1, 3, 16, 96], 3, 1),
        ],
        Suite::Large => {
            vec![problem(DType::BF16, [16, 32, 128, 128], 4, 5), problem(DType::F32, [16, 48, 128, 128], 4, 2)]
        }
        Suite::Random(seed) => {
            let mut random = Random::new(seed ^ 0x57e9);
            let (key_heads, sizes) = (random.range(1..3), [(); 2].map(|()| 16 * random.range(1..9)));
            let heads = [key_heads, key_heads * random.range(1..4), sizes[0], sizes[1]];
            vec![problem(random.pick(&DType::FLOATS), heads, random.range(1..5), random.range(1..4))]
        }
    };
    let case = |problem: Problem| Case::new(format!("delta_net_step {problem:?}"), move |check| problem.run(check));
    problems.into_iter().map(case).collect()
}

impl Problem {
    fn run(self, check: &mut Check) -> Result<()> {
        let Self { dtype, heads, taps, tokens } = self;
        let (channels, width) = (heads.channels(), heads.value_width());
        // The states' rows run backwards and leave the first unused. The second token starts its sequence.
        let span = |token| Span { tokens: 1, state: Some(tokens - token), resumes: token != 1, kept: 1 };
        let spans = Vec::from_iter((0..tokens).map(span));
        let history = check.states(&spans, [taps - 1, channels], 1.0)?.0;
        let memory = check.states(&spans, [heads.value_heads, heads.key_dim * heads.value_dim], 0.3)?.0;
        let spans = &Spans::new(check.device, &spans)?;
        let mut draw = |shape: &[usize]| check.normal(dtype, shape, 1.0).map(|(tensor, _)| tensor);
        let (x, z, gates) =
            (draw(&[tokens, channels])?, draw(&[tokens, width])?, draw(&[tokens, 2 * heads.value_heads])?);
        let (filter, norm_weight) = (draw(&[channels, taps])?, draw(&[heads.value_dim])?);
        let (a_log, dt_bias) = (draw(&[heads.value_heads])?, draw(&[heads.value_heads])?);
        let rule = DeltaRule { heads, qkv: &x, gates: &gates, a_log: &a_log, dt_bias: &dt_bias, spans };
        let step = DeltaNetStep { rule, filter: &filter, z: &z, norm_weight: &norm_weight, eps: 0.01 };
        check.that("just a GPU has the fused step", step.can_run() == check.device.gpu().is_some());
        if !step.can_run() {
            return Ok(());
        }

        let apart =
            [history.to_dtype(DType::F32)?, memory.to_dtype(DType::F32)?, check.poisoned(dtype, &[tokens, width])?];
        let (qkv, by_head) =
            (check.poisoned(dtype, x.shape())?, apart[2].reshape(&[tokens * heads.value_heads, heads.value_dim])?);
        Convolution { x: &x, weight: &filter, spans }.forward(Some(&apart[0]), &qkv)?;
        DeltaRule { qkv: &qkv, ..rule }.forward(Some(&apart[1]), &apart[2])?;
        RmsNorm::new(&by_head, &norm_weight, step.eps).run(&by_head)?;
        GatedActivation::new(Activation::Silu, &z, &apart[2]).run(&apart[2])?;

        let out = check.poisoned(dtype, &[tokens, width])?;
        step.run(&history, &memory, &out)?;
        for ((name, found), expected) in [("history", history), ("memory", memory), ("out", out)].into_iter().zip(apart)
        {
            check.close(name, &found, &check.values(&expected)?, 0.0)?;
        }
        Ok(())
    }
}
