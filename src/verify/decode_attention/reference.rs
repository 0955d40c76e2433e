//! The definition, in f64.

/// One head of one query, over the keys and values that it sees. A sink of minus infinity is none.
pub fn attend(query: &[f64], seen: &[(&[f64], &[f64])], scale: f64, soft_cap: Option<f64>, sink: f64) -> Vec<f64> {
    let score = |key: &[f64]| {
        let score = scale * query.iter().zip(key).map(|(a, b)| a * b).sum::<f64>();
        soft_cap.map_or(score, |cap| cap * (score / cap).tanh())
    };
    let scores: Vec<_> = seen.iter().map(|(key, _)| score(key)).collect();
    let largest = scores.iter().copied().fold(sink, f64::max);
    let total: f64 = scores.iter().chain([&sink]).map(|score| (score - largest).exp()).sum();
    let mut out = vec![0.0; query.len()];
    for (score, (_, value)) in scores.iter().zip(seen) {
        let weight = (score - largest).exp() / total;
        out.iter_mut().zip(*value).for_each(|(sum, value)| *sum += weight * value);
    }
    out
}
