//! The definition, in f64, for one head of one sequence.

use crate::DType;
use crate::verify::round_to;

pub struct Settings {
    /// The backward pass takes the output as an argument, so it gets it rounded to this.
    pub dtype: DType,
    pub size: usize,
    pub causal: bool,
    pub window: Option<usize>,
    /// The most keys to the left of a query, and to its right.
    pub sides: [Option<usize>; 2],
    pub scale: f64,
    pub soft_cap: Option<f64>,
}

#[derive(Default)]
pub struct Head {
    pub out: Vec<f64>,
    pub log_sums: Vec<f64>,
    /// Of the queries, the keys and the values.
    pub gradients: [Vec<f64>; 3],
    /// Each query's part of the sink's gradient.
    pub of_sink: Vec<f64>,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(sum: &mut [f64], factor: f64, values: &[f64]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

/// The inputs are the queries, keys, values and the output's gradient, each as `[tokens, size]`. A sink of
/// minus infinity is none.
pub fn head([queries, keys, values, out_gradient]: [&[f64]; 4], sink: f64, settings: &Settings) -> Head {
    let &Settings { dtype, size, causal, window, sides, scale, soft_cap } = settings;
    let row = |index: usize| index * size..(index + 1) * size;
    let (query_count, key_count) = (queries.len() / size, keys.len() / size);
    let (mut out, mut log_sums, mut of_sink) = (vec![0.0; queries.len()], Vec::new(), Vec::new());
    let [mut of_queries, mut of_keys, mut of_values] = [queries, keys, values].map(|input| vec![0.0; input.len()]);
    for i in 0..query_count {
        let position = (i + key_count) as i64 - query_count as i64;
        let sees = |&j: &usize| {
            !(causal && j as i64 > position)
                && window.is_none_or(|window| position.abs_diff(j as i64) < window as u64)
                && sides[0].is_none_or(|left| j as i64 >= position - left as i64)
                && sides[1].is_none_or(|right| j as i64 <= position + right as i64)
        };
        let score = |j: usize| {
            let product = scale * dot(&queries[row(i)], &keys[row(j)]);
            (j, soft_cap.map_or(product, |cap| cap * (product / cap).tanh()))
        };
        let scores: Vec<_> = (0..key_count).filter(sees).map(score).collect();
        let top = scores.iter().fold(sink.max(f64::MIN), |top, &(_, score)| top.max(score));
        let log_sum = top + scores.iter().fold((sink - top).exp(), |sum, (_, score)| sum + (score - top).exp()).ln();
        log_sums.push(log_sum / std::f64::consts::LN_2);
        for &(j, score) in &scores {
            add_scaled(&mut out[row(i)], (score - log_sum).exp(), &values[row(j)]);
        }
        let upstream = &out_gradient[row(i)];
        let delta: f64 = out[row(i)].iter().zip(upstream).map(|(&out, upstream)| round_to(dtype, out) * upstream).sum();
        of_sink.push(-(sink - log_sum.max(f64::MIN)).exp() * delta);
        for &(j, score) in &scores {
            let (weight, slope) = ((score - log_sum).exp(), soft_cap.map_or(1.0, |cap| 1.0 - (score / cap).powi(2)));
            let change = weight * (dot(upstream, &values[row(j)]) - delta) * slope * scale;
            add_scaled(&mut of_queries[row(i)], change, &keys[row(j)]);
            add_scaled(&mut of_keys[row(j)], change, &queries[row(i)]);
            add_scaled(&mut of_values[row(j)], weight, upstream);
        }
    }
    Head { out, log_sums, gradients: [of_queries, of_keys, of_values], of_sink }
}
