use approx::abs_diff_eq;
use lanefuse::CacheType::{self, BF16, F16, F32, Q4_0, Q8_0};
use lanefuse::internal::Random;
use lanefuse::{DType, DecodeAttention, Device, KvCache, PAGE_TOKENS, Tensor};

use crate::{assert_error, devices, devices_on_each_path, filled, floats, tensor};

fn indices(device: &Device, values: impl IntoIterator<Item = usize>) -> Tensor {
    let values: Vec<_> = values.into_iter().map(|value| value as u32).collect();
    Tensor::from_slice(device, &[values.len()], &values).unwrap()
}

/// One sequence with one cache head, whose pages are in order, and queries that see all of it.
struct Sequence {
    cache: KvCache,
    queries: Tensor,
    page_tables: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    length: usize,
}

impl Sequence {
    fn new(formats: [CacheType; 2], queries: Tensor, keys: &[f32], values: &[f32]) -> Self {
        let (device, tokens, head) = (queries.device(), queries.shape()[0], queries.shape()[2]);
        let length = keys.len() / head;
        let slots = length.next_multiple_of(64);
        let cache = KvCache::new(device, slots, 1, head, formats[0], formats[1]).unwrap();
        let nans = filled(device, DType::F32, &[slots, 1, head], f32::NAN);
        cache.write(&nans, &nans, &indices(device, 0..slots)).unwrap();
        let [keys, values] = [keys, values].map(|values| tensor(device, DType::F32, &[length, 1, head], values));
        cache.write(&keys, &values, &indices(device, 0..length)).unwrap();
        // Each query counts as a sequence of its own, with the same pages.
        let rows = tokens.max(1);
        Self {
            page_tables: indices(device, (0..rows).flat_map(|_| 0..cache.pages()))
                .reshape(&[rows, cache.pages()])
                .unwrap(),
            query_starts: indices(device, (0..=rows).map(|row| row.min(tokens))),
            lengths: indices(device, vec![length; rows]),
            cache,
            queries,
            length,
        }
    }

    fn attention(&self) -> DecodeAttention<'_> {
        let Self { cache, queries, page_tables, query_starts, lengths, length } = self;
        DecodeAttention::new(queries, cache, page_tables, lengths)
            .query_starts(query_starts, 1)
            .max_length(*length)
            .scale(1.0)
    }

    fn run(&self, attention: DecodeAttention) -> Vec<f32> {
        let out = self.queries.to_dtype(self.queries.dtype()).unwrap();
        attention.run(&out).unwrap();
        floats(&out)
    }

    /// The keys and the values that the cache gives back.
    fn stored(&self) -> [Vec<f32>; 2] {
        let shape = [self.length, 1, self.queries.shape()[2]];
        let out = [(); 2].map(|()| Tensor::empty(self.queries.device(), DType::F32, &shape).unwrap());
        self.cache.read(&self.page_tables.select(0, 0).unwrap(), 0, &out[0], &out[1]).unwrap();
        out.each_ref().map(floats)
    }

    #[track_caller]
    fn assert_matches_the_definition(&self) {
        let ([keys, values], head) = (self.stored(), self.queries.shape()[2]);
        for (query, found) in floats(&self.queries).chunks(head).zip(self.run(self.attention()).chunks(head)) {
            let dot = |key: &[f32]| key.iter().zip(query).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
            let weights: Vec<_> = keys.chunks(head).map(|key| dot(key).exp()).collect();
            for (column, &found) in found.iter().enumerate() {
                let sum: f64 = weights.iter().zip(values.chunks(head)).map(|(w, row)| w * f64::from(row[column])).sum();
                let expected = sum / weights.iter().sum::<f64>();
                let near = abs_diff_eq!(f64::from(found), expected, epsilon = 1e-5);
                assert!(near, "{found} is not {expected}: {:?}", self.queries);
            }
        }
    }
}

fn normal(count: usize, deviation: f64) -> Vec<f32> {
    let mut random = Random::new(count as u64 ^ deviation.to_bits());
    (0..count).map(|_| (random.normal() * deviation) as f32).collect()
}

/// Rows that each repeat one value.
fn rows(head: usize, values: &[f32]) -> Vec<f32> {
    values.iter().flat_map(|&value| vec![value; head]).collect()
}

#[test]
fn every_head_size_works_with_sixteen_heads_to_a_group() {
    for device in devices() {
        for head in [32, 64, 80, 96, 128, 256, 512] {
            let queries = tensor(&device, DType::F32, &[3, 16, head], &normal(48 * head, 0.1));
            Sequence::new([F16, F16], queries, &normal(70 * head, 0.9), &normal(70 * head, 1.0))
                .assert_matches_the_definition();
        }
    }
}

#[test]
fn scores_past_the_range_of_f16_do_not_overflow() {
    for device in devices() {
        let queries = filled(&device, DType::F16, &[1, 1, 128], 32.0);
        let sequence = Sequence::new([F16, F16], queries, &[32.0; 256], &rows(128, &[1.0, 3.0]));
        assert_eq!(sequence.run(sequence.attention()), [2.0; 128], "{device}");
    }
}

#[test]
fn sums_past_the_range_of_f16_do_not_overflow() {
    for device in devices() {
        let queries = filled(&device, DType::F16, &[1, 1, 32], 1.0);
        let sequence = Sequence::new([F16, F16], queries, &vec![1.0; 4096 * 32], &vec![100.0; 4096 * 32]);
        assert_eq!(sequence.run(sequence.attention()), [100.0; 32], "{device}");
    }
}

#[test]
fn a_huge_score_gives_its_value() {
    for device in devices() {
        for key in [30_000.0, -30_000.0] {
            let queries = filled(&device, DType::BF16, &[1, 1, 128], 50_000.0);
            let sequence = Sequence::new([BF16, BF16], queries, &[key; 128], &[1.5; 128]);
            assert_eq!(sequence.run(sequence.attention().scale(128f32.powf(-0.5))), [1.5; 128], "{device}");
        }
    }
}

#[test]
fn nans_in_tokens_that_are_not_seen_do_not_leak() {
    for device in devices() {
        let queries = filled(&device, DType::F16, &[1, 2, 32], 1.0);
        let values = [1.0, 2.0, 3.0, 4.0, 5.0];
        let sequence = Sequence::new([F16, F16], queries.clone(), &[0.5; 160], &rows(32, &values));
        assert_eq!(sequence.run(sequence.attention().max_length(64)), [3.0; 64], "{device}");
        let before_the_window = rows(32, &[f32::NAN, 2.0, 2.0]);
        let sequence = Sequence::new([F16, F16], queries, &before_the_window, &before_the_window);
        assert_eq!(sequence.run(sequence.attention().window(2)), [2.0; 64], "{device}");
    }
}

#[test]
fn keys_and_values_have_types_of_their_own() {
    let mut keys = normal(33 * 64, 0.9);
    keys[96..128].fill(0.0);
    for device in devices() {
        let queries = tensor(&device, DType::F32, &[1, 4, 64], &normal(256, 0.2));
        let sequence = Sequence::new([Q8_0, F16], queries, &keys, &normal(33 * 64, 1.0));
        assert_eq!(sequence.stored()[0][96..128], [0.0; 32]);
        sequence.assert_matches_the_definition();
    }
}

/// Each value picks out one key's weight, whose logarithm gives the capped score.
#[test]
fn the_soft_cap_saturates() {
    let values: Vec<_> = (0..48).map(|at| f32::from(at / 16 == at % 16)).collect();
    for device in devices() {
        let queries = filled(&device, DType::F32, &[1, 1, 16], 1.0 / 16.0);
        let sequence = Sequence::new([F32, F32], queries, &rows(16, &[-9000.0, 0.0, 9000.0]), &values);
        let weights = sequence.run(sequence.attention().soft_cap(30.0));
        for (weight, expected) in weights.iter().zip([-30.0, 0.0, 30.0]) {
            assert!(abs_diff_eq!((weight / weights[1]).ln(), expected, epsilon = 1e-4), "{device}: {weights:?}");
        }
    }
}

/// q8_0 sends ties away from zero. q4_0 gives -8 to the first element of the largest magnitude, and stops at 7.
#[test]
fn quants_are_rounded_as_ggml_rounds_them() {
    let block = |start: [f32; 5]| [&start[..], &[0.0; 27]].concat();
    for device in devices() {
        let queries = filled(&device, DType::F32, &[1, 1, 32], 0.0);
        let (keys, values) = (block([127.0, 0.5, -0.5, 2.5, -1.4]), block([8.0, -8.0, 0.5, -0.5, 2.6]));
        let expected = [block([127.0, 1.0, -1.0, 3.0, -1.0]), block([8.0, -7.0, 0.0, -1.0, 3.0])];
        assert_eq!(Sequence::new([Q8_0, Q4_0], queries, &keys, &values).stored(), expected, "{device}");
    }
}

#[test]
fn indices_past_the_end_stay_within_the_cache() {
    for device in devices() {
        let queries = filled(&device, DType::F16, &[1, 1, 16], 0.0);
        let sequence = Sequence::new([F16, F16], queries, &[0.0; 1024], &rows(512, &[1.0, 2.0]));
        let nans = filled(&device, DType::F16, &[2, 1, 16], f32::NAN);
        sequence.cache.write(&nans, &nans, &indices(&device, [64, usize::MAX])).unwrap();
        assert_eq!(sequence.run(sequence.attention()), [1.5; 16], "{device}");
        let far = &indices(&device, [usize::MAX]);
        let page_tables = &far.reshape(&[1, 1]).unwrap();
        let query_starts = &indices(&device, [0, usize::MAX]);
        let attention =
            DecodeAttention::new(&sequence.queries, &sequence.cache, page_tables, far).query_starts(query_starts, 1);
        assert_eq!(sequence.run(attention), [2.0; 16], "{device}");
    }
}

/// The simulator faults on any access past an allocation. Every slot holds ones, so any mix of slots gives one.
#[test]
fn tables_of_random_numbers_stay_within_the_tensors() {
    let mut random = Random::new(16);
    for device in devices_on_each_path() {
        for round in 0..6 {
            let cache = KvCache::new(&device, 3 * PAGE_TOKENS, 1, 32, F16, F16).unwrap();
            let ones = filled(&device, DType::F16, &[3 * PAGE_TOKENS, 1, 32], 1.0);
            cache.write(&ones, &ones, &indices(&device, 0..3 * PAGE_TOKENS)).unwrap();
            let mut wild = |count: usize| {
                indices(&device, (0..count).map(|_| random.pick(&[0, 1, 2, 3, 5, 70, 1 << 20, 1 << 31, usize::MAX])))
            };
            let (page_tables, lengths, starts) = (wild(3 * 9).reshape(&[3, 9]).unwrap(), wild(3), wild(4));
            let [queries, out] = [(); 2].map(|()| filled(&device, DType::F16, &[3, 2, 32], 0.0));
            let attention = DecodeAttention::new(&queries, &cache, &page_tables, &lengths);
            let attention = attention.window((round % 2 == 1).then_some(40));
            attention.query_starts(&starts, 2).run(&out).unwrap();
            attention.run(&out).unwrap();
            assert_eq!(floats(&out), [1.0; 3 * 2 * 32], "{device}");
        }
    }
}

#[test]
fn no_tokens_are_no_work() {
    for device in devices() {
        let none = Tensor::empty(&device, DType::F16, &[0, 1, 16]).unwrap();
        let sequence = Sequence::new([F16, F16], none.clone(), &[1.0; 16], &[2.0; 16]);
        let no_indices = indices(&device, []);
        sequence.cache.write(&none, &none, &no_indices).unwrap();
        sequence.cache.read(&no_indices, 0, &none, &none).unwrap();
        sequence.attention().max_length(0).run(&none).unwrap();
        assert_eq!(sequence.stored(), [[1.0; 16], [2.0; 16]]);
    }
}

#[test]
fn cache_types_have_llama_cpps_names_and_sizes() {
    for (name, block_bytes) in [("f32", 128), ("f16", 64), ("bf16", 64), ("q8_0", 34), ("q4_0", 18)] {
        let format: CacheType = name.parse().unwrap();
        assert_eq!(format.to_string(), name);
        assert_eq!(KvCache::new(&Device::cpu(), 64, 1, 32, format, format).unwrap().bytes(), 128 * block_bytes);
    }
    assert_error("q5_1".parse::<CacheType>(), "`q5_1` is not a supported cache type; use one of f32, f16");
}

#[test]
fn wrong_arguments_are_named() {
    let device = Device::cpu();
    assert_error(
        KvCache::new(&device, 32, 1, 80, F16, Q8_0),
        "a q8_0 cache needs a head size that is a multiple of 32",
    );
    assert_error(KvCache::new(&device, 32, 1, 72, F16, F16), "must be a multiple of 16, but is 72");
    assert_error(KvCache::new(&device, 32, 1, 576, F16, F16), "the limit is 512");
    assert_error(KvCache::new(&device, 0, 1, 64, F16, F16), "it needs a token");

    let [queries, out, other] = [(); 3].map(|()| filled(&device, DType::F16, &[1, 1, 16], 0.0));
    let sequence = Sequence::new([F16, F16], queries, &[0.0; 16], &[0.0; 16]);
    let (attention, two) = (sequence.attention(), indices(&device, 0..2));
    assert_error(sequence.cache.write(&out, &out, &two), "slots must have shape [1]");
    assert_error(sequence.cache.read(&two, 64, &out, &other), "1 tokens from 64 pass the end of 2 pages");
    assert_error(
        DecodeAttention::new(&other, &sequence.cache, &sequence.page_tables, &two).run(&out),
        "lengths must have shape [1]",
    );
    assert_error(attention.window(0).run(&out), "window must count");
    assert_error(attention.max_length(0).run(&out), "max_length must count");
    assert_error(attention.soft_cap(0.0).run(&out), "soft_cap must be positive");
    let cache = &KvCache::new(&device, 32, 2, 16, F16, F16).unwrap();
    let of = |queries, cache| DecodeAttention::new(queries, cache, &sequence.page_tables, &sequence.lengths);
    assert_error(of(&other, cache).run(&out), "1 query heads cannot share the cache's 2");
    assert_error(attention.query_starts(&two, 0).run(&out), "there are queries, but max_queries is 0");
    let [several, of_several] = [(); 2].map(|()| filled(&device, DType::F16, &[3, 1, 16], 0.0));
    assert_error(of(&several, &sequence.cache).run(&of_several), "3 queries of 1 sequences need query_starts");
    let elsewhere = KvCache::new(&Device::cpu(), 32, 1, 16, F16, F16).unwrap();
    assert_error(of(&other, &elsewhere).run(&out), "the cache is on cpu");
}
