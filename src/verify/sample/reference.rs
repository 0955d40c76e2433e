//! The definition, in f64 and with a sort.

use std::collections::HashMap;

use crate::DType;
use crate::ops::sample::Draw;
use crate::verify::round_to;

/// The tokens that can be drawn, likeliest first, and their probabilities.
pub fn distribution(logits: &[f64], Draw { settings, recent, .. }: &Draw) -> Vec<(u32, f64)> {
    let mut counts = HashMap::new();
    recent.iter().for_each(|&token| *counts.entry(token).or_insert(0.0) += 1.0);
    // Penalties work on the logits in f32, whose rounding decides ties: 1.375 / 1.1 then equals 1.25.
    let single = |value| round_to(DType::F32, value);
    let penalised = |(token, &logit): (u32, &f64)| {
        let Some(count) = counts.get(&token) else { return (token, logit) };
        let repeat = f64::from(settings.repeat_penalty);
        let scaled = single(if logit > 0.0 { logit / repeat } else { logit * repeat });
        let subtract = single(count * f64::from(settings.frequency_penalty)) + f64::from(settings.presence_penalty);
        (token, single(scaled - single(subtract)))
    };
    let mut tokens: Vec<_> = (0..).zip(logits).map(penalised).collect();
    tokens.sort_by(|a, b| b.1.partial_cmp(&a.1).expect("the cases have no NaN"));
    let best = tokens[0].1;
    if settings.temperature <= 0.0 {
        return vec![(tokens[0].0, 1.0)];
    }
    let softmax = |tokens: &[(u32, f64)], temperature: f64| -> Vec<_> {
        let weight = |logit: f64| ((logit - best) / temperature).exp();
        let total: f64 = tokens.iter().map(|&(_, logit)| weight(logit)).sum();
        tokens.iter().map(|&(token, logit)| (token, weight(logit) / total)).collect()
    };

    if settings.top_k > 0 {
        tokens.truncate(settings.top_k);
    }
    if settings.top_p < 1.0 {
        let last = running_sums(&softmax(&tokens, 1.0)).position(|sum| sum >= settings.top_p.into());
        tokens.truncate(last.map_or(usize::MAX, |last| last + 1));
    }
    tokens.retain(|&(_, logit)| (logit - best).exp() >= settings.min_p.into());
    softmax(&tokens, settings.temperature.into())
}

pub fn running_sums(distribution: &[(u32, f64)]) -> impl Iterator<Item = f64> {
    distribution.iter().scan(0.0, |sum, (_, probability)| {
        *sum += probability;
        Some(*sum)
    })
}
