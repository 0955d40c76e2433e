//! The loss of one row in f64.

/// The loss, and its gradient with respect to the logits.
pub fn cross_entropy(logits: &[f64], target: usize, soft_cap: Option<f64>) -> (f64, Vec<f64>) {
    if target >= logits.len() {
        return (0.0, vec![0.0; logits.len()]);
    }
    let capped = |&x: &f64| soft_cap.map_or((x, 1.0), |cap| (cap * (x / cap).tanh(), (x / cap).cosh().powi(-2)));
    let (z, slopes): (Vec<_>, Vec<_>) = logits.iter().map(capped).unzip();
    let log_total = z.iter().map(|z| z.exp()).sum::<f64>().ln();
    let gradient = (0..z.len()).map(|i| ((z[i] - log_total).exp() - f64::from(i == target)) * slopes[i]);
    (log_total - z[target], gradient.collect())
}
