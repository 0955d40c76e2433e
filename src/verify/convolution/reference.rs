//! The convolution of one sequence in f64. Its `inputs` are the `width - 1` rows of history, and then its own.

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn sums(inputs: &[f64], weight: &[f64], width: usize) -> impl Iterator<Item = f64> {
    let channels = weight.len() / width;
    let sum =
        move |at: usize| (0..width).map(|tap| weight[at % channels * width + tap] * inputs[at + tap * channels]).sum();
    (0..inputs.len() - (width - 1) * channels).map(sum)
}

pub fn forward(inputs: &[f64], weight: &[f64], width: usize) -> impl Iterator<Item = f64> {
    sums(inputs, weight, width).map(|sum| sum * sigmoid(sum))
}

/// Returns the gradient of `inputs`, and adds to the weight's.
pub fn backward(inputs: &[f64], weight: &[f64], width: usize, of_out: &[f64], of_weight: &mut [f64]) -> Vec<f64> {
    let (channels, mut of_inputs) = (weight.len() / width, vec![0.0; inputs.len()]);
    for (at, sum) in sums(inputs, weight, width).enumerate() {
        let of_sum = of_out[at] * sigmoid(sum) * (1.0 + sum * sigmoid(-sum));
        for tap in 0..width {
            let (input, tap) = (at + tap * channels, at % channels * width + tap);
            of_inputs[input] += of_sum * weight[tap];
            of_weight[tap] += of_sum * inputs[input];
        }
    }
    of_inputs
}
