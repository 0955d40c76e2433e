//! RoPE with the write to the cache, against the two ops apart, each of which has its own reference.

use super::cases::Setup;
use crate::ops::kv_cache::CacheType::{BF16, F16, F32, Q4_0, Q8_0};
use crate::ops::kv_cache::{KvCache, PAGE_TOKENS, Rotation};
use crate::ops::rope::NormedRope;
use crate::random::Random;
use crate::verify::{Case, Check, Suite};
use crate::{DType, Result, Tensor};

const QUERY_HEADS: usize = 3;

#[derive(Clone, Copy, Debug)]
struct Problem {
    setup: Setup,
    tokens: usize,
    rotated: usize,
    with_norms: bool,
}

pub fn cases(suite: Suite) -> Vec<Case> {
    let problem = |setup, tokens, rotated, with_norms| Problem { setup, tokens, rotated, with_norms };
    let problems = match suite {
        Suite::Small => vec![
            problem(Setup::new(2, 96, [Q8_0, Q4_0], DType::BF16, 0), 3, 48, true),
            problem(Setup::new(1, 48, [F16, BF16], DType::F16, 8), 1, 48, false),
            problem(Setup::new(3, 512, [Q4_0, F32], DType::F32, 0), 3, 128, true),
        ],
        Suite::Large => vec![problem(Setup::new(8, 256, [Q8_0, F16], DType::BF16, 0), 700, 256, true)],
        Suite::Random(seed) => {
            let mut random = Random::new(seed ^ 0x707e);
            let setup = Setup { margin: 8, ..Setup::random(&mut random) };
            vec![problem(setup, random.range(1..20), 16 * random.range(1..setup.head / 16 + 1), random.flip())]
        }
    };
    let case =
        |problem: Problem| Case::new(format!("rope_and_cache_write {problem:?}"), move |check| problem.run(check));
    problems.into_iter().map(case).collect()
}

impl Problem {
    fn run(self, check: &mut Check) -> Result<()> {
        let Self { setup: setup @ Setup { kv_heads, head, dtype, formats, .. }, tokens, rotated, with_norms } = self;
        let (all, turning) = (setup.normal(check, tokens, QUERY_HEADS + 2 * kv_heads)?.0, QUERY_HEADS + kv_heads);
        let (table, norms) = (check.normal(DType::F32, &[7, rotated], 1.0)?.0, check.normal(dtype, &[3, head], 1.0)?.0);
        let norms = [norms.select(0, 0)?, norms.select(0, 1)?, norms.select(0, 2)?];
        let (positions, pages) = (check.indices(tokens, 7), tokens.div_ceil(PAGE_TOKENS));
        let upload = |values: Vec<u32>| Tensor::from_slice(check.device, &[values.len()], &values);
        let (slots, page_table) = (upload((0..tokens as u32).rev().collect())?, upload((0..pages as u32).collect())?);
        let rope = NormedRope {
            table: &table,
            positions: &upload(positions)?,
            query_heads: QUERY_HEADS,
            norms: with_norms.then_some((&norms[0], &norms[1])),
            norm_offset: 0.5,
            eps: 0.25,
        };
        let new_cache = || KvCache::new(check.device, tokens, kv_heads, head, formats[0], formats[1]);
        let (apart, fused, values) = (new_cache()?, new_cache()?, all.narrow(1, turning, kv_heads)?);

        let (turned, normed) = (setup.poisoned(check, tokens, turning)?, values.to_dtype(dtype)?);
        rope.forward(&all.narrow(1, 0, turning)?, &turned)?;
        if with_norms {
            let (table, norms) = (&table.narrow(1, 0, 0)?, Some((&norms[2], &norms[2])));
            NormedRope { table, norms, norm_offset: 1.0, query_heads: 0, ..rope }.forward(&values, &normed)?;
        }
        apart.write(&turned.narrow(1, QUERY_HEADS, kv_heads)?, &normed, &slots)?;

        let (queries, keys) = (all.narrow(1, 0, QUERY_HEADS)?, all.narrow(1, QUERY_HEADS, kv_heads)?);
        let (rotation, out) = (
            Rotation { rope, value_norm: with_norms.then_some((&norms[2], 1.0)) },
            setup.poisoned(check, tokens, QUERY_HEADS)?,
        );
        fused.write_rotated(rotation, [&queries, &keys, &values], &slots, &out)?;
        check.close("the queries", &out, &check.values(&turned.narrow(1, 0, QUERY_HEADS)?)?, 0.0)?;

        let stored = |cache: &KvCache| -> Result<_> {
            let both = check.poisoned(DType::F32, &[2, tokens, kv_heads, head])?;
            cache.read(&page_table, 0, &both.select(0, 0)?, &both.select(0, 1)?).map(|()| both)
        };
        let (found, expected) = (stored(&fused)?, check.values(&stored(&apart)?)?);
        check.close("the cache", &found, &expected, 0.0)
    }
}
