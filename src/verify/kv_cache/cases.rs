//! What is written must come back exactly as the reference stores it.

use super::reference;
use crate::ops::kv_cache::CacheType::{self, BF16, F16, F32, Q4_0, Q8_0};
use crate::ops::kv_cache::{BLOCK, KvCache, PAGE_TOKENS};
use crate::random::Random;
use crate::verify::{Case, Check, Suite, round_to};
use crate::{DType, Result, Tensor};

/// A cache, and the tensors that go in and out of it.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub kv_heads: usize,
    pub head: usize,
    pub formats: [CacheType; 2],
    pub dtype: DType,
    /// The NaNs on either side of each row. An odd number takes away the rows' alignment.
    pub margin: usize,
}

/// A cache whose sequences have their pages in a random order.
pub struct Filled {
    pub cache: KvCache,
    /// `[sequences, pages]`
    pub page_tables: Tensor,
    /// Each sequence's keys and values, as they are stored.
    pub stored: Vec<[Vec<f64>; 2]>,
}

impl Setup {
    pub fn new(kv_heads: usize, head: usize, formats: [CacheType; 2], dtype: DType, margin: usize) -> Self {
        Self { kv_heads, head, formats, dtype, margin }
    }

    pub fn random(random: &mut Random) -> Self {
        let head: usize = random.pick(&[16, 32, 48, 64, 80, 96, 128, 256, 512]);
        let allowed = &CacheType::ALL[..if head.is_multiple_of(BLOCK) { 5 } else { 3 }];
        let formats = [random.pick(allowed), random.pick(allowed)];
        Self::new(random.range(1..3), head, formats, random.pick(&DType::FLOATS), random.pick(&[0, 3, 8]))
    }

    pub fn fill(&self, check: &mut Check, lengths: &[usize]) -> Result<Filled> {
        let width = lengths.iter().max().map_or(1, |longest| longest.div_ceil(PAGE_TOKENS));
        let mut pages: Vec<u32> = (0..(lengths.len() * width) as u32).collect();
        (0..pages.len()).for_each(|at| pages.swap(at, check.random.range(0..at + 1)));
        let [key_type, value_type] = self.formats;
        let cache =
            KvCache::new(check.device, pages.len() * PAGE_TOKENS, self.kv_heads, self.head, key_type, value_type)?;
        let mut stored = Vec::new();
        for (&length, pages) in lengths.iter().zip(pages.chunks(width)) {
            let slot = |token: usize| pages[token / PAGE_TOKENS] * PAGE_TOKENS as u32 + (token % PAGE_TOKENS) as u32;
            let slots = Tensor::from_slice(check.device, &[length], &(0..length).map(slot).collect::<Vec<_>>())?;
            let (keys, key_values) = self.normal(check, length, self.kv_heads)?;
            let (values, value_values) = self.normal(check, length, self.kv_heads)?;
            cache.write(&keys, &values, &slots)?;
            stored.push([reference::stored(key_type, &key_values), reference::stored(value_type, &value_values)]);
        }
        Ok(Filled { cache, page_tables: Tensor::from_slice(check.device, &[lengths.len(), width], &pages)?, stored })
    }

    pub fn normal(&self, check: &mut Check, tokens: usize, heads: usize) -> Result<(Tensor, Vec<f64>)> {
        let (tensor, values) = check.normal(self.dtype, &[tokens, heads, self.head], 1.0)?;
        Ok((if self.margin == 0 { tensor } else { check.relaid(&tensor, self.margin)? }, values))
    }

    pub fn poisoned(&self, check: &Check, tokens: usize, heads: usize) -> Result<Tensor> {
        check.poisoned(self.dtype, &[tokens, heads, self.head + 2 * self.margin])?.narrow(2, self.margin, self.head)
    }
}

pub fn cases(suite: Suite) -> Vec<Case> {
    let problems = match suite {
        Suite::Small => vec![
            (Setup::new(2, 48, [F16, BF16], DType::F32, 1), 30, 35),
            (Setup::new(2, 64, [Q8_0, Q4_0], DType::BF16, 8), 3, 34),
            (Setup::new(1, 96, [Q4_0, Q8_0], DType::F32, 0), 0, 33),
            (Setup::new(1, 16, [BF16, F32], DType::F16, 0), 0, 5),
        ],
        Suite::Large => {
            CacheType::ALL.map(|format| (Setup::new(8, 128, [format; 2], DType::BF16, 0), 100, 4000)).into()
        }
        Suite::Random(seed) => {
            let mut random = Random::new(seed);
            let length = random.range(1..100);
            vec![(Setup::random(&mut random), random.range(0..length), length)]
        }
    };
    let case = |(setup, first, length)| {
        let name = format!("kv_cache {setup:?}, tokens {first}..{length}");
        Case::new(name, move |check| round_trip(check, setup, first, length))
    };
    problems.into_iter().map(case).collect()
}

fn round_trip(check: &mut Check, setup: Setup, first: usize, length: usize) -> Result<()> {
    let Filled { cache, page_tables, stored } = setup.fill(check, &[length, 2])?;
    let out = || setup.poisoned(check, length - first, setup.kv_heads);
    let (keys, values) = (out()?, out()?);
    cache.read(&page_tables.select(0, 0)?, first, &keys, &values)?;
    for ((what, tensor), stored) in [("the keys", keys), ("the values", values)].into_iter().zip(&stored[0]) {
        let run = &stored[first * setup.kv_heads * setup.head..];
        check.close(what, &tensor, &run.iter().map(|&value| round_to(setup.dtype, value)).collect::<Vec<_>>(), 0.0)?;
    }
    Ok(())
}
