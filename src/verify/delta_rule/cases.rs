//! Delta rules whose spans are stepped, chunked or both, under decays from next to none to next to total.

use std::ops::Range;

use rayon::prelude::*;

use super::reference::{Head, Token};
use crate::ops::delta_rule::{DeltaGradients, DeltaHeads, DeltaRule};
use crate::ops::spans::{Span, Spans};
use crate::random::Random;
use crate::verify::{Case, Check, SpanMix, Suite, round_to, tolerance};
use crate::{DType, Result, Tensor};

/// A gradient's terms partly cancel, most of all where keys repeat.
const GRADIENT_UNITS: f64 = 2.0;

#[derive(Clone, Copy, Debug)]
enum Regime {
    /// From head to head, a state lasts for one token or for hundreds.
    Mixed,
    /// Next to no decay, and a few keys that come again and again with beta near one: the worst case for the inverse.
    Repeating,
    /// Some tokens erase the state, with a log decay of minus hundreds, and others leave it be.
    Erasing,
}

#[derive(Clone, Copy, Debug)]
struct Problem {
    /// Key heads, value heads, and the size of each.
    heads: [usize; 4],
    spans: SpanMix,
    regime: Regime,
}

pub fn cases(suite: Suite) -> Vec<Case> {
    use Regime::{Erasing, Mixed, Repeating};
    let problem = |heads, longest, short, regime| Problem { heads, spans: SpanMix { longest, short }, regime };
    let draw = |random: &mut Random| {
        let (key_heads, per_key) = random.pick(&[(1, 2), (2, 1), (2, 2), (3, 4), (2, 9)]);
        let sizes = if key_heads * per_key > 2 { &[16, 32][..] } else { &[16, 48, 80, 128] };
        let heads = [key_heads, key_heads * per_key, random.pick(sizes), random.pick(sizes)];
        problem(heads, random.range(1..100), random.range(0..8), random.pick(&[Mixed, Repeating, Erasing]))
    };
    let real = [16, 32, 128, 128];
    let large = [
        problem(real, 200, 7, Mixed),
        problem(real, 1024, 0, Mixed),
        problem(real, 1024, 1, Repeating),
        problem(real, 500, 1, Erasing),
        problem([16, 48, 128, 128], 1, 16, Mixed),
        problem([2, 4, 128, 128], 4099, 1, Repeating),
    ];
    // The type only chooses a branch around each load and store, so one type has the problem with several chunks.
    let mut cases = suite.float_cases("delta_rule", &[problem([1, 2, 16, 16], 3, 0, Erasing)], &large, draw, run);
    if suite == Suite::Small {
        let chunked = problem([1, 2, 32, 16], 39, 3, Mixed);
        cases.push(Case::new(format!("delta_rule bf16 {chunked:?}"), move |check| run(check, DType::BF16, chunked)));
    }
    cases
}

/// A problem's inputs, or their gradients, as the tensors have them.
struct Values {
    heads: DeltaHeads,
    qkv: Vec<f64>,
    gates: Vec<f64>,
    a_log: Vec<f64>,
    dt_bias: Vec<f64>,
}

impl Values {
    fn draw(random: &mut Random, dtype: DType, heads: DeltaHeads, tokens: usize, regime: Regime) -> Self {
        let (count, channels) = (heads.value_heads, heads.channels());
        let mut normal = |count, mean, deviation: f64| {
            Vec::from_iter((0..count).map(|_| round_to(dtype, mean + deviation * random.normal())))
        };
        let (mut qkv, dt_bias) = (normal(tokens * channels, 0.3, 1.0), normal(count, 0.0, 1.0));
        let ([first, last], b_mean, a_deviation) = match regime {
            Regime::Mixed => ([-5.0, 1.0], 0.0, 1.5),
            Regime::Repeating => ([-9.0, -6.0], 5.0, 1.0),
            Regime::Erasing => ([1.0, 3.0], 0.0, 12.0),
        };
        let gates =
            (0..tokens).flat_map(|_| [normal(count, b_mean, 2.0), normal(count, 0.0, a_deviation)].concat()).collect();
        let a_log = (0..count).map(|head| round_to(dtype, first + (last - first) * head as f64 / (count - 1) as f64));
        if let Regime::Repeating = regime {
            let keys = |token: usize| token * channels + heads.key_width();
            for token in 3..tokens {
                let earlier = keys(random.range(0..3));
                qkv.copy_within(earlier..earlier + heads.key_width(), keys(token));
            }
        }
        Self { heads, qkv, gates, a_log: a_log.collect(), dt_bias }
    }

    /// Where a head's query, key and value lie in `qkv`, and its b and a in `gates`.
    fn places(&self, token: usize, head: usize) -> ([Range<usize>; 3], [usize; 2]) {
        let heads = self.heads;
        let part = |index: usize, head: usize, size: usize| {
            let start = token * heads.channels() + index * heads.key_width() + head * size;
            start..start + size
        };
        let [query, key] = [0, 1].map(|index| part(index, head / heads.per_key(), heads.key_dim));
        (
            [query, key, part(2, head, heads.value_dim)],
            [0, 1].map(|which| (2 * token + which) * heads.value_heads + head),
        )
    }

    fn sequence(&self, tokens: Range<usize>, head: usize) -> (Head, Vec<Token>) {
        let token = |token| {
            let (parts, gates) = self.places(token, head);
            let ([query, key, value], [b, a]) =
                (parts.map(|part| self.qkv[part].to_vec()), gates.map(|at| self.gates[at]));
            Token { query, key, value, b, a }
        };
        (Head { a_log: self.a_log[head], dt_bias: self.dt_bias[head] }, tokens.map(token).collect())
    }

    fn add(&mut self, first: usize, head: usize, (tokens, weights): (Vec<Token>, Head)) {
        for (index, Token { query, key, value, b, a }) in tokens.into_iter().enumerate() {
            let (parts, [b_at, a_at]) = self.places(first + index, head);
            parts.into_iter().flatten().zip([query, key, value].concat()).for_each(|(at, term)| self.qkv[at] += term);
            (self.gates[b_at], self.gates[a_at]) = (b, a);
        }
        self.a_log[head] += weights.a_log;
        self.dt_bias[head] += weights.dt_bias;
    }
}

fn run(check: &mut Check, dtype: DType, problem: Problem) -> Result<()> {
    let [key_heads, value_heads, key_dim, value_dim] = problem.heads;
    let heads = DeltaHeads { key_heads, value_heads, key_dim, value_dim };
    let (serving, training) = problem.spans.draw(&mut check.random);
    let tokens = serving.iter().map(|span| span.tokens).sum();
    let values = Values::draw(&mut check.random, dtype, heads, tokens, problem.regime);
    let qkv = check.relaid(&check.tensor(dtype, &[tokens, heads.channels()], &values.qkv)?, 8)?;
    let gates = check.relaid(&check.tensor(dtype, &[tokens, 2 * value_heads], &values.gates)?, 1)?;
    let a_log = check.tensor(dtype, &[value_heads], &values.a_log)?;
    let dt_bias = check.tensor(dtype, &[value_heads], &values.dt_bias)?;
    let spans = Spans::new(check.device, &serving)?;
    let rule = DeltaRule { heads, qkv: &qkv, gates: &gates, a_log: &a_log, dt_bias: &dt_bias, spans: &spans };
    forward(check, rule, &serving, &values)?;
    backward(check, DeltaRule { spans: &Spans::new(check.device, &training)?, ..rule }, &training, &values)
}

fn forward(check: &mut Check, rule: DeltaRule, spans: &[Span], values: &Values) -> Result<()> {
    let (DeltaHeads { value_heads, key_dim, value_dim, .. }, dtype) = (rule.heads, rule.qkv.dtype());
    let (memory, mut states) = check.states(spans, [value_heads, key_dim * value_dim], 0.3)?;
    let out = check.relaid(&check.poisoned(dtype, &[rule.qkv.shape()[0], rule.heads.value_width()])?, 8)?;
    rule.forward(Some(&memory), &out)?;

    let (size, mut first, mut expected) = (value_heads * key_dim * value_dim, 0, Vec::new());
    for span in spans {
        let mut zeros = vec![0.0; size];
        let state = span.state.map_or(&mut zeros[..], |row| &mut states[row * size..][..size]);
        let of_head = |(head, state): (usize, &mut [f64])| {
            let (head, tokens) = values.sequence(first..first + span.tokens, head);
            let (kept, draft_tokens) = tokens.split_at(span.kept);
            [head.forward(kept, state), head.forward(draft_tokens, &mut state.to_owned())].concat()
        };
        let heads: Vec<_> = state.par_chunks_mut(key_dim * value_dim).enumerate().map(of_head).collect();
        expected.extend((0..span.tokens).flat_map(|token| heads.iter().flat_map(move |head| &head[token])));
        first += span.tokens;
    }
    check.close("out", &out, &expected, tolerance(dtype))?;
    check.close("the memory", &memory, &states, tolerance(DType::F32))
}

fn backward(check: &mut Check, rule: DeltaRule, spans: &[Span], values: &Values) -> Result<()> {
    let (heads, dtype, tokens) = (rule.heads, rule.qkv.dtype(), rule.qkv.shape()[0]);
    let (out_gradient, of_out) = check.normal_slice(dtype, &[tokens, heads.value_width()], 1.0)?;
    let poisoned = |like: &Tensor, margin| check.relaid(&check.poisoned(dtype, like.shape())?, margin);
    let (of_qkv, of_gates) = (poisoned(rule.qkv, 8)?, poisoned(rule.gates, 3)?);
    let (of_a_log, a_log) = check.normal(dtype, &[heads.value_heads], 0.5)?;
    let (of_dt_bias, dt_bias) = check.normal(dtype, &[heads.value_heads], 0.5)?;
    rule.backward(
        &out_gradient,
        DeltaGradients { qkv: &of_qkv, gates: &of_gates, weights: Some((&of_a_log, &of_dt_bias)) },
    )?;

    let mut expected = Values { heads, qkv: vec![0.0; of_qkv.len()], gates: vec![0.0; of_gates.len()], a_log, dt_bias };
    let mut first = 0;
    for span in spans {
        let of_head = |head: usize| {
            let own = first..first + span.tokens;
            let of_token =
                |token| of_out[(token * heads.value_heads + head) * heads.value_dim..][..heads.value_dim].to_vec();
            let (weights, tokens) = values.sequence(own.clone(), head);
            weights.backward(&tokens, &Vec::from_iter(own.map(of_token)))
        };
        let gradients: Vec<_> = (0..heads.value_heads).into_par_iter().map(of_head).collect();
        gradients.into_iter().enumerate().for_each(|(head, gradients)| expected.add(first, head, gradients));
        first += span.tokens;
    }
    // Each part is held to its own size.
    let (keys, count) = (heads.key_width(), heads.value_heads);
    let parts = [
        ("the queries' gradient", &of_qkv, &expected.qkv, 0..keys),
        ("the keys' gradient", &of_qkv, &expected.qkv, keys..2 * keys),
        ("the values' gradient", &of_qkv, &expected.qkv, 2 * keys..heads.channels()),
        ("b's gradient", &of_gates, &expected.gates, 0..count),
        ("a's gradient", &of_gates, &expected.gates, count..2 * count),
    ];
    let tolerance = GRADIENT_UNITS * tolerance(dtype);
    for (what, found, expected, columns) in parts {
        let expected: Vec<_> =
            expected.chunks(found.shape()[1]).flat_map(|row| &row[columns.clone()]).copied().collect();
        check.close(what, &found.narrow(1, columns.start, columns.len())?, &expected, tolerance)?;
    }
    check.close("a_log's gradient", &of_a_log, &expected.a_log, tolerance)?;
    check.close("dt_bias's gradient", &of_dt_bias, &expected.dt_bias, tolerance)
}
