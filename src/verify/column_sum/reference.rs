//! Sums over rows in f64.

/// `start` plus every row of `x`.
pub fn column_sum(x: &[f64], start: &[f64]) -> Vec<f64> {
    let mut sums = start.to_vec();
    for row in x.chunks(start.len()) {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
    sums
}
