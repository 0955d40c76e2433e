//! The rotation of one head in f64.

/// `angles` is a row of the table. The backward pass is the rotation with `direction` -1.
pub fn turn(x: &[f64], angles: &[f64], direction: f64) -> Vec<f64> {
    let half = angles.len() / 2;
    let element = |i: usize| match i.checked_div(half).unwrap_or(2) {
        0 => x[i] * angles[i] - x[i + half] * angles[i + half] * direction,
        1 => x[i] * angles[i - half] + x[i - half] * angles[i] * direction,
        _ => x[i],
    };
    (0..x.len()).map(element).collect()
}
