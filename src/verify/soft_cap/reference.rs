//! The cap in f64.

pub fn capped(logits: &[f64], cap: f64) -> Vec<f64> {
    logits.iter().map(|logit| cap * (logit / cap).tanh()).collect()
}
