//! The reference attends to what the cache stores, so a quantised cache gets no more tolerance than any other.

use rayon::prelude::*;

use super::reference;
use crate::ops::decode_attention::{DecodeAttention, VARIANTS};
use crate::ops::kv_cache::CacheType::{BF16, F16, F32, Q4_0, Q8_0};
use crate::random::Random;
use crate::verify::kv_cache::cases::{Filled, Setup};
use crate::verify::{Case, Check, Suite, tolerance};
use crate::{DType, Result, Tensor};

#[derive(Clone, Debug)]
pub struct Problem {
    setup: Setup,
    group: usize,
    /// Each sequence's tokens, and how many of the last are queries.
    sequences: Vec<(usize, usize)>,
    window: Option<usize>,
    soft_cap: Option<f32>,
    has_sinks: bool,
}

pub fn cases(suite: Suite) -> Vec<Case> {
    let plain = Problem::plain;
    let with_sinks = |setup, group, sequences| Problem { has_sinks: true, ..plain(setup, group, sequences) };
    let problems = match suite {
        Suite::Small => {
            let mut problems = vec![
                plain(Setup::new(2, 32, [Q8_0, Q4_0], DType::F32, 0), 1, &[(131, 1), (3, 1)]),
                with_sinks(Setup::new(2, 64, [F16, F16], DType::BF16, 0), 2, &[(70, 1)][..]),
                with_sinks(Setup::new(1, 48, [BF16, BF16], DType::BF16, 0), 3, &[(270, 1)]),
                plain(Setup::new(1, 80, [F16, BF16], DType::BF16, 1), 2, &[(37, 2)]),
                Problem { window: Some(20), ..plain(Setup::new(1, 64, [Q4_0, Q8_0], DType::F16, 8), 7, &[(45, 1)]) },
                Problem { soft_cap: Some(2.0), ..plain(Setup::new(1, 16, [F32, F16], DType::F32, 0), 18, &[(9, 1)]) },
                Problem {
                    window: Some(70),
                    soft_cap: Some(2.0),
                    ..plain(Setup::new(1, 272, [F16, F16], DType::F16, 3), 3, &[(90, 3), (2, 2)])
                },
            ];
            for formats in [[BF16, BF16], [F16, F16], [Q8_0, Q4_0]] {
                let shapes = [(64, 2), (96, 1), (128, 6), (160, 2), (256, 6), (512, 1)];
                problems.extend(
                    shapes.map(|(head, queries)| {
                        plain(Setup::new(1, head, formats, DType::BF16, 0), 3, &[(19, queries)])
                    }),
                );
            }
            problems
        }
        Suite::Large => vec![
            with_sinks(Setup::new(8, 64, [F16, F16], DType::BF16, 0), 8, &[(8000, 1), (3, 2)]),
            Problem {
                window: Some(128),
                ..with_sinks(Setup::new(8, 64, [Q8_0, Q8_0], DType::BF16, 0), 8, &[(700, 4)])
            },
            plain(Setup::new(8, 128, [F16, F16], DType::BF16, 0), 4, &[(8000, 1)]),
            plain(Setup::new(4, 128, [Q8_0, Q8_0], DType::BF16, 0), 7, &[(4000, 4), (1, 1), (700, 1), (2049, 1)]),
            plain(Setup::new(4, 128, [BF16, BF16], DType::BF16, 0), 7, &[(16_400, 16)]),
            plain(Setup::new(1, 512, [F16, F16], DType::F16, 0), 16, &[(4100, 2)]),
            plain(Setup::new(2, 256, [Q4_0, Q8_0], DType::BF16, 0), 8, &[(3000, 5), (40, 1)]),
            plain(Setup::new(1, 512, [BF16, Q4_0], DType::F32, 0), 16, &[(20_000, 3)]),
            plain(Setup::new(32, 96, [F32, F32], DType::F16, 0), 1, &[(1500, 40)]),
            Problem {
                window: Some(1024),
                soft_cap: Some(50.0),
                ..plain(Setup::new(4, 256, [Q4_0, BF16], DType::BF16, 0), 2, &[(5000, 2), (600, 1)])
            },
        ],
        Suite::Random(seed) => {
            let mut random = Random::new(seed);
            // Many queries leave no room for splits, and so take several steps in one block.
            let problem = |most_queries: usize| {
                let mut setup = Setup::random(&mut random);
                // Few draws would otherwise suit the MMA path.
                if random.flip() {
                    (setup.dtype, setup.formats[1]) = (DType::BF16, setup.formats[0]);
                }
                let count = random.range(1..3);
                let lengths: Vec<_> = (0..count).map(|_| random.range(1..400.min(40_000 / setup.head))).collect();
                Problem {
                    setup,
                    group: random.pick(&[1, 2, 3, 4, 7, 8, 16, 20]),
                    sequences: lengths.into_iter().map(|length| (length, length.min(most_queries))).collect(),
                    window: random.flip().then(|| random.range(1..300)),
                    soft_cap: random.flip().then_some(3.0),
                    has_sinks: random.flip(),
                }
            };
            [1, 16].map(problem).into()
        }
    };
    problems.into_iter().map(|problem| problem.case(VARIANTS)).collect()
}

impl Problem {
    pub fn plain(setup: Setup, group: usize, sequences: &[(usize, usize)]) -> Self {
        Self { setup, group, sequences: sequences.into(), window: None, soft_cap: None, has_sinks: false }
    }

    /// Checks each of `variants` that can run the problem.
    pub fn case(self, variants: &[&'static str]) -> Case {
        let variants = variants.to_vec();
        Case::new(format!("decode_attention {self:?}"), move |check| self.run(check, &variants))
    }

    fn run(&self, check: &mut Check, variants: &[&'static str]) -> Result<()> {
        let Setup { kv_heads, head, dtype, .. } = self.setup;
        let lengths: Vec<_> = self.sequences.iter().map(|&(length, _)| length).collect();
        let Filled { cache, page_tables, stored } = self.setup.fill(check, &lengths)?;
        let (sequences, positions): (Vec<_>, Vec<_>) = (0u32..)
            .zip(&self.sequences)
            .flat_map(|(sequence, &(length, queries))| (length - queries..length).map(move |at| (sequence, at as u32)))
            .unzip();
        let (tokens, heads, scale) = (positions.len(), kv_heads * self.group, 2.0 / (head as f32).sqrt());
        let (queries, query_values) = self.setup.normal(check, tokens, heads)?;
        let starts = Vec::from_iter(
            (0..=lengths.len() as u32).map(|own| sequences.partition_point(|&other| other < own) as u32),
        );
        let upload = |values: &[u32]| Tensor::from_slice(check.device, &[values.len()], values);
        let (starts, longest) = (upload(&starts)?, lengths.iter().copied().max().unwrap_or(0));
        let lengths = upload(&Vec::from_iter(lengths.iter().map(|&length| length as u32)))?;
        let mut attention = DecodeAttention::new(&queries, &cache, &page_tables, &lengths).max_length(longest);
        // The first sink takes about as much weight as all of the keys.
        let level = (longest as f64).ln() + 2.0;
        let sink_values = Vec::from_iter((0..heads).map(|head| f64::from((level - 0.7 * (head % 9) as f64) as f32)));
        let sinks = self.has_sinks.then(|| check.tensor(DType::F32, &[heads], &sink_values)).transpose()?;
        attention = attention.scale(scale).window(self.window).soft_cap(self.soft_cap).sinks(sinks.as_ref());
        if let Some(max_queries @ 2..) = self.sequences.iter().map(|&(_, queries)| queries).max() {
            attention = attention.query_starts(&starts, max_queries);
        }

        let of_head = |(row, query): (usize, &[f64])| {
            let ([keys, values], length) =
                (&stored[sequences[row / heads] as usize], positions[row / heads] as usize + 1);
            let starts = (length.saturating_sub(self.window.unwrap_or(length))..length)
                .map(|token| (token * kv_heads + row % heads / self.group) * head);
            let seen: Vec<_> = starts.map(|start| (&keys[start..][..head], &values[start..][..head])).collect();
            let sink = if self.has_sinks { sink_values[row % heads] } else { f64::NEG_INFINITY };
            reference::attend(query, &seen, scale.into(), self.soft_cap.map(f64::from), sink)
        };
        let expected: Vec<_> = query_values.par_chunks(head).enumerate().flat_map_iter(of_head).collect();
        check.each_variant(variants, |check| {
            let out = self.setup.poisoned(check, tokens, heads)?;
            attention.run(&out)?;
            check.close("the output", &out, &expected, tolerance(dtype))
        })
    }
}
