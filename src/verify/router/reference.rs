//! The definitions, in f64, for one token.

use crate::ops::router::Router;

/// The chosen experts, likeliest first.
pub fn choose(router: Router, logits: &[f64]) -> Vec<usize> {
    let mut experts: Vec<_> = (0..router.experts).collect();
    experts.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).expect("the logits are numbers"));
    experts[..router.chosen].into()
}

/// The weight of each of `chosen`, and then any shared expert's.
pub fn weights(router: Router, logits: &[f64], chosen: &[usize]) -> Vec<f64> {
    let share = |expert: usize| logits[expert].exp();
    let total: f64 =
        if router.normalise { chosen.iter().copied().map(share).sum() } else { (0..router.experts).map(share).sum() };
    let gate = router.shared.then(|| 1.0 / (1.0 + (-logits[router.experts]).exp()));
    chosen.iter().map(|&expert| share(expert) / total).chain(gate).collect()
}

/// The logits' gradient, from the weights' by central differences.
pub fn logit_gradient(router: Router, logits: &[f64], chosen: &[usize], slopes: &[f64]) -> Vec<f64> {
    const STEP: f64 = 1e-5;
    let loss = |at: usize, step: f64| {
        let mut moved = logits.to_vec();
        moved[at] += step;
        std::iter::zip(weights(router, &moved, chosen), slopes).map(|(weight, slope)| weight * slope).sum::<f64>()
    };
    (0..logits.len()).map(|at| (loss(at, STEP) - loss(at, -STEP)) / (2.0 * STEP)).collect()
}
