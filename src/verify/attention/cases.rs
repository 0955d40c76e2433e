//! Attention problems to hold against the reference.

use std::ops::Range;

use rayon::prelude::*;

use super::reference::{self, Head, Settings};
use crate::ops::attention::{Attention, GRADIENT_NAMES, HEAD_SIZES, Sequences, VARIANTS};
use crate::random::Random;
use crate::verify::{Case, Check, Suite, tolerance};
use crate::{DType, Device, Error, Result, Tensor};

/// How the tensors lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Storage {
    Packed,
    /// With this many NaNs on either side of each head.
    Margin(usize),
    /// `[batch, heads, tokens, size]`; every sequence has the first one's lengths.
    HeadsFirst,
}

#[derive(Clone, Debug)]
pub struct Problem {
    dtype: DType,
    /// Each sequence's queries and keys.
    lengths: Vec<[usize; 2]>,
    /// Of queries and of keys.
    heads: [usize; 2],
    size: usize,
    causal: bool,
    window: Option<usize>,
    /// The left window and the right one.
    sides: [Option<usize>; 2],
    has_sinks: bool,
    natural_log: bool,
    /// Whether packed sequences are given as offsets on the device.
    by_offsets: bool,
    scale: Option<f32>,
    soft_cap: Option<f32>,
    storage: Storage,
    /// Whether the inputs have magnitudes that f16 lacks, and the values and the output's gradient one for each token.
    any_magnitude: bool,
}

impl Problem {
    pub fn causal(dtype: DType, lengths: &[[usize; 2]], heads: [usize; 2], size: usize) -> Self {
        let (lengths, storage) = (lengths.into(), Storage::Packed);
        Self {
            dtype,
            lengths,
            heads,
            size,
            causal: true,
            window: None,
            sides: [None; 2],
            has_sinks: false,
            natural_log: false,
            by_offsets: false,
            scale: None,
            soft_cap: None,
            storage,
            any_magnitude: false,
        }
    }

    fn random(random: &mut Random) -> Self {
        let size = random.pick(&[32, 64, 80, 96, 128, 128, 256, 512]);
        let (longest, same) = (if size > 128 { 80 } else { 180 }, random.flip());
        let storage = random.pick(&[Storage::Packed, Storage::Margin(8), Storage::Margin(1), Storage::HeadsFirst]);
        let count = random.range(1..4);
        let mut draw = |shortest| {
            let [queries, keys] = [(); 2].map(|()| random.range(shortest..longest));
            [queries, if same { queries } else { keys }]
        };
        // If every query saw only one key, two gradients would be all zeros, and there would be no scale to measure
        // errors by.
        let mut lengths = vec![draw(8); count];
        if storage != Storage::HeadsFirst {
            lengths[1..].fill_with(|| draw(0));
        }
        Self {
            dtype: random.pick(&DType::FLOATS),
            lengths,
            heads: random.pick(&[[1, 1], [2, 2], [4, 2], [3, 1]]),
            size,
            causal: random.range(0..3) > 0,
            window: random.pick(&[None, None, Some(2), Some(19), Some(70)]),
            scale: random.pick(&[None, None, Some(0.03), Some(-0.05)]),
            soft_cap: random.pick(&[None, None, Some(1.5)]),
            sides: [[None, None, Some(1), Some(40)], [None, None, Some(1), Some(33)]].map(|sides| random.pick(&sides)),
            has_sinks: random.flip(),
            natural_log: random.flip(),
            by_offsets: random.flip() && storage != Storage::HeadsFirst,
            storage,
            any_magnitude: false,
        }
    }

    /// Checks each of `variants` that can run the problem, forward and backward.
    pub fn case(self, variants: &[&'static str]) -> Case {
        let Self { dtype, lengths, heads: [heads, key_heads], size, .. } = &self;
        let details = [
            self.causal.then(|| ", causal".into()),
            self.window.map(|window| format!(", window {window}")),
            self.sides[0].map(|keys| format!(", {keys} to the left")),
            self.sides[1].map(|keys| format!(", {keys} to the right")),
            self.has_sinks.then(|| ", sinks".into()),
            self.natural_log.then(|| ", natural log".into()),
            self.by_offsets.then(|| ", offsets".into()),
            self.scale.map(|scale| format!(", scale {scale}")),
            self.soft_cap.map(|cap| format!(", soft cap {cap}")),
            self.any_magnitude.then(|| ", any magnitude".into()),
            (self.storage != Storage::Packed).then(|| format!(", {:?}", self.storage)),
        ];
        let details: String = details.into_iter().flatten().collect();
        let (name, variants) =
            (format!("attention {dtype} {heads}/{key_heads} x {size} {lengths:?}{details}"), variants.to_vec());
        Case::new(name, move |check| self.run(check, &variants))
    }

    /// Of the queries' side (0) or the keys' (1).
    fn shape(&self, side: usize) -> [usize; 3] {
        [self.lengths.iter().map(|lengths| lengths[side]).sum(), self.heads[side], self.size]
    }

    /// A copy of a `[tokens, heads, size]` tensor in this problem's storage.
    fn stored(&self, check: &Check, tensor: &Tensor) -> Result<Tensor> {
        let (&[tokens, heads, size], batches) = (tensor.shape(), self.lengths.len()) else { unreachable!() };
        match self.storage {
            Storage::Packed => check.relaid(tensor, 0),
            Storage::Margin(margin) => check.relaid(tensor, margin),
            Storage::HeadsFirst => check
                .relaid(&tensor.reshape(&[batches, tokens / batches, heads, size])?.transpose(1, 2)?, 0)?
                .transpose(1, 2),
        }
    }

    /// As `[tokens, heads, size]`, and what belongs to a query as `[tokens, heads]`.
    fn expected(&self, inputs: [&[f64]; 4], sinks: &[f64]) -> Head {
        let (Self { size, causal, window, heads: [heads, key_heads], .. }, sides) = (self, [0, 1, 1, 0]);
        let scale = self.scale.map_or(1.0 / (*size as f64).sqrt(), f64::from);
        let settings = Settings {
            dtype: self.dtype,
            size: *size,
            causal: *causal,
            window: *window,
            sides: self.sides,
            scale,
            soft_cap: self.soft_cap.map(f64::from),
        };
        let mut tasks: Vec<([Range<usize>; 2], [usize; 2])> = Vec::new();
        let mut starts = [0; 2];
        for lengths in &self.lengths {
            let tokens = [0, 1].map(|side| starts[side]..starts[side] + lengths[side]);
            starts = [tokens[0].end, tokens[1].end];
            tasks.extend((0..*heads).map(|head| (tokens.clone(), [head, head / (heads / key_heads)])));
        }
        let places = |(tokens, head): &([Range<usize>; 2], [usize; 2]), side: usize, width: usize| {
            let (heads, head) = (self.heads[side], head[side]);
            tokens[side]
                .clone()
                .flat_map(move |token| (token * heads + head) * width..(token * heads + head + 1) * width)
        };
        let of_task = |task: &([Range<usize>; 2], [usize; 2])| {
            let gather =
                |input: usize| places(task, sides[input], *size).map(|at| inputs[input][at]).collect::<Vec<_>>();
            reference::head([&gather(0), &gather(1), &gather(2), &gather(3)], sinks[task.1[0]], &settings)
        };
        let results: Vec<_> = tasks.par_iter().map(of_task).collect();
        let assemble = |side: usize, width: usize, part: &dyn Fn(&Head) -> &[f64]| {
            let mut whole = vec![0.0; self.shape(side)[0] * self.heads[side] * width];
            for (task, result) in tasks.iter().zip(&results) {
                places(task, side, width).zip(part(result)).for_each(|(at, value)| whole[at] += value);
            }
            whole
        };
        Head {
            out: assemble(0, *size, &|head| &head.out),
            log_sums: assemble(0, 1, &|head| &head.log_sums),
            of_sink: assemble(0, 1, &|head| &head.of_sink),
            gradients: [0, 1, 2].map(|input| assemble(sides[input], *size, &|head| &head.gradients[input])),
        }
    }

    fn sequences(&self, device: &Device) -> Result<Sequences> {
        let lengths = [0, 1].map(|side| self.lengths.iter().map(|lengths| lengths[side]).collect::<Vec<_>>());
        if !self.by_offsets {
            return Sequences::with_key_lengths(device, &lengths[0], &lengths[1]);
        }
        let [queries, keys] = lengths.each_ref().map(|lengths| {
            let offsets = Vec::from_iter((0..=lengths.len()).map(|end| lengths[..end].iter().sum::<usize>() as u32));
            Tensor::from_slice(device, &[offsets.len()], &offsets)
        });
        let [max_queries, max_keys] = lengths.map(|lengths| lengths.into_iter().max().unwrap_or(0));
        Sequences::from_offsets(&queries?, &keys?, max_queries, max_keys)
    }

    fn run(&self, check: &mut Check, variants: &[&'static str]) -> Result<()> {
        // Scores that spread over a few units, so that the running maximum moves.
        let mut draw = |side, deviation| check.normal(self.dtype, &self.shape(side), deviation);
        let mut inputs = [draw(0, 2.0)?, draw(1, 1.0)?, draw(1, 1.0)?, draw(0, 1.0)?];
        if self.any_magnitude {
            // The early queries see only tiny values, and the late keys only tiny gradients.
            let orders: [fn(i32) -> i32; 4] = [|_| 40, |_| -40, |token| token * 2 - 100, |token| 40 - token * 3 / 2];
            for ((tensor, values), order) in inputs.iter_mut().zip(orders) {
                let tokens = values.chunks_mut(tensor.shape()[1] * self.size).zip(0..);
                tokens.for_each(|(row, token)| row.iter_mut().for_each(|value| *value *= 2f64.powi(order(token))));
                *tensor = check.tensor(self.dtype, tensor.shape(), values)?;
            }
        }
        let sinks = self.has_sinks.then(|| check.normal(DType::F32, &[self.heads[0]], 3.0)).transpose()?;
        let sink_values = sinks.as_ref().map_or(vec![f64::NEG_INFINITY; self.heads[0]], |(_, values)| values.clone());
        let mut expected = self.expected(inputs.each_ref().map(|(_, values)| &values[..]), &sink_values);
        if self.natural_log {
            expected.log_sums.iter_mut().for_each(|log_sum| *log_sum *= std::f64::consts::LN_2);
        }
        let [queries, keys, values, out_gradient] = inputs.each_ref().map(|(tensor, _)| self.stored(check, tensor));
        let (queries, keys, values, out_gradient) = (queries?, keys?, values?, out_gradient?);

        let exact_out = self.stored(check, &check.tensor(self.dtype, &self.shape(0), &expected.out)?)?;

        let sequences = self.sequences(check.device)?;
        let mut attention =
            Attention::new(&queries, &keys, &values).causal(self.causal).window(self.window).soft_cap(self.soft_cap);
        attention = attention.left_window(self.sides[0]).right_window(self.sides[1]).natural_log(self.natural_log);
        attention = attention.sinks(sinks.as_ref().map(|(tensor, _)| tensor));
        attention.scale = self.scale;
        let log_sums_shape = if self.storage == Storage::HeadsFirst {
            vec![self.lengths.len(), self.heads[0], self.lengths[0][0]]
        } else {
            attention = attention.sequences(&sequences);
            vec![self.heads[0], self.shape(0)[0]]
        };

        check.each_variant(variants, |check| {
            let fresh = |side| self.stored(check, &check.poisoned(self.dtype, &self.shape(side))?);
            let (out, gradients) = (fresh(0)?, [fresh(0)?, fresh(1)?, fresh(1)?]);
            let log_sums = check.poisoned(DType::F32, &log_sums_shape)?;
            attention.forward(&out, &log_sums)?;
            // The weights are rounded to the inputs' type for the second product, and so is the result. A gradient's terms
            // are rounded likewise, and mostly cancel.
            check.close("out", &out, &expected.out, 2.0 * tolerance(self.dtype))?;
            check.close("log_sums", &log_sums.t()?, &expected.log_sums, tolerance(DType::F32))?;
            let (of_sinks, [of_queries, of_keys, of_values]) =
                (check.poisoned(DType::F32, &self.heads[..1])?, &gradients);
            let result = if self.has_sinks {
                attention.backward_with_sinks(
                    &exact_out,
                    &log_sums,
                    &out_gradient,
                    [of_queries, of_keys, of_values, &of_sinks],
                )
            } else {
                attention.backward(&exact_out, &log_sums, &out_gradient, gradients.each_ref())
            };
            match result {
                Err(Error::IllegalOverride { .. }) if check.variant == Some("mma_narrow") => return Ok(()),
                result => result?,
            }
            if self.has_sinks {
                // The terms cancel, so the error is measured by their size.
                let terms = |head: usize| expected.of_sink.iter().skip(head).step_by(self.heads[0]);
                let sums = Vec::from_iter((0..self.heads[0]).map(|head| terms(head).sum()));
                let size = |head: usize| terms(head).map(|term| term.abs()).sum();
                check.close_in_units("the sinks' gradient", &of_sinks, &sums, tolerance(DType::F32), size)?;
            }
            if self.any_magnitude {
                for (name, tensor, expected, units) in [
                    ("each row of out", &out, &expected.out, 2.0),
                    ("each value's gradient", &gradients[2], &expected.gradients[2], 8.0),
                ] {
                    let row = |at: usize| &expected[at / self.size * self.size..][..self.size];
                    let length = |at: usize| row(at).iter().map(|value| value * value).sum::<f64>().sqrt();
                    check.close_in_units(name, tensor, expected, units * tolerance(self.dtype), length)?;
                }
            }
            (0..3).try_for_each(|input| {
                check.close(
                    GRADIENT_NAMES[input],
                    &gradients[input],
                    &expected.gradients[input],
                    8.0 * tolerance(self.dtype),
                )
            })
        })
    }
}

pub fn cases(suite: Suite) -> Vec<Case> {
    let causal = Problem::causal;
    let mut problems = Vec::new();
    match suite {
        Suite::Small => {
            for dtype in DType::FLOATS {
                problems.extend(HEAD_SIZES.map(|size| causal(dtype, &[[5, 21]], [1, 1], size)));
            }
            problems.push(Problem {
                window: Some(30),
                soft_cap: Some(2.0),
                storage: Storage::Margin(8),
                ..causal(DType::BF16, &[[70, 70], [3, 0]], [2, 1], 40)
            });
            problems.push(Problem {
                causal: false,
                sides: [Some(9), Some(3)],
                has_sinks: true,
                natural_log: true,
                by_offsets: true,
                ..causal(DType::BF16, &[[20, 25], [3, 0]], [2, 1], 64)
            });
            problems.push(Problem { any_magnitude: true, ..causal(DType::BF16, &[[70, 70]], [1, 1], 64) });
        }
        Suite::Large => {
            for dtype in DType::FLOATS {
                problems.extend(HEAD_SIZES.map(|size| causal(dtype, &[[300, 700], [513, 513]], [4, 2], size)));
            }
            problems.extend([
                causal(DType::BF16, &[[2048, 2048]], [16, 8], 128),
                causal(DType::F16, &[[1000, 1000], [24, 24]], [28, 4], 128),
                Problem { window: Some(1024), ..causal(DType::BF16, &[[1500, 1500]], [16, 8], 256) },
                Problem {
                    window: Some(128),
                    has_sinks: true,
                    natural_log: true,
                    by_offsets: true,
                    ..causal(DType::BF16, &[[900, 900], [300, 300]], [64, 8], 64)
                },
                Problem { soft_cap: Some(30.0), ..causal(DType::BF16, &[[1024, 1024]], [16, 1], 512) },
                Problem {
                    causal: false,
                    storage: Storage::HeadsFirst,
                    ..causal(DType::F16, &[[577, 577]; 4], [16, 16], 80)
                },
            ]);
        }
        Suite::Random(seed) => {
            let mut random = Random::new(seed);
            problems.extend((0..3).map(|_| Problem::random(&mut random)));
        }
    }
    problems.into_iter().map(|problem| problem.case(VARIANTS)).collect()
}
