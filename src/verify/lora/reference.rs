//! One adapter's update of one row, in f64.

/// `input A' B'`, where `a` is `[rank, inputs]` and `b` is `[outputs, rank]`.
pub fn update(input: &[f64], a: &[f64], b: &[f64]) -> Vec<f64> {
    let apply = |matrix: &[f64], vector: &[f64]| {
        let dot = |row: &[f64]| row.iter().zip(vector).map(|(weight, value)| weight * value).sum::<f64>();
        Vec::from_iter(matrix.chunks(vector.len()).map(dot))
    };
    apply(b, &apply(a, input))
}
