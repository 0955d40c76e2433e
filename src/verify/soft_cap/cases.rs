//! Logits on both sides of the cap, in rows of any length.

use super::reference::capped;
use crate::DType;
use crate::ops::soft_cap::soft_cap;
use crate::random::Random;
use crate::verify::{Case, Check, Suite, tolerance};

const CAP: f32 = 30.0;

pub fn cases(suite: Suite) -> Vec<Case> {
    let shape = match suite {
        Suite::Small => [3, 101],
        Suite::Large => [17, 262_144],
        Suite::Random(seed) => [2, Random::new(seed).range(1..600)],
    };
    let run = move |check: &mut Check| {
        let (logits, values) = check.normal(DType::F32, &shape, 40.0)?;
        soft_cap(&logits, CAP)?;
        check.close("the logits", &logits, &capped(&values, CAP.into()), tolerance(DType::F32))
    };
    vec![Case::new(format!("soft_cap {shape:?}"), run)]
}
