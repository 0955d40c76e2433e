//! RMSNorm of one row in f64.

fn rms(x: &[f64], eps: f64) -> f64 {
    (x.iter().map(|x| x * x).sum::<f64>() / x.len() as f64 + eps).sqrt()
}

pub fn forward(x: &[f64], weight: &[f64], eps: f64) -> Vec<f64> {
    let rms = rms(x, eps);
    x.iter().zip(weight).map(|(x, weight)| x / rms * weight).collect()
}

/// The gradients of `x` and of the weight.
pub fn backward(x: &[f64], weight: &[f64], eps: f64, out_gradient: &[f64]) -> (Vec<f64>, Vec<f64>) {
    let (rms, width) = (rms(x, eps), x.len());
    let rms_gradient: f64 = (0..width).map(|i| -out_gradient[i] * weight[i] * x[i] / (rms * rms)).sum();
    let of_x = |i: usize| out_gradient[i] * weight[i] / rms + rms_gradient * x[i] / (width as f64 * rms);
    (0..width).map(|i| (of_x(i), out_gradient[i] * x[i] / rms)).unzip()
}
