//! The product in f64.

pub fn scaled(x: &[f64], factor: f32) -> Vec<f64> {
    x.iter().map(|x| x * f64::from(factor)).collect()
}
