//! The definition, in f64.

use std::ops::Range;

use rayon::prelude::*;

/// `a` is `[m, k]` and `b_transposed` is `[n, k]`. Sums over `depth` alone.
pub fn product(a: &[f64], b_transposed: &[f64], [m, n, k]: [usize; 3], depth: Range<usize>) -> Vec<f64> {
    let element = |at: usize| {
        let (row, column) = (&a[at / n * k..][depth.clone()], &b_transposed[at % n * k..][depth.clone()]);
        row.iter().zip(column).map(|(a, b)| a * b).sum()
    };
    (0..m * n).into_par_iter().map(element).collect()
}
