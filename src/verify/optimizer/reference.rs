//! The optimisers' definitions, in f64, for one parameter whose gradient is already clipped.

/// What one step is given.
#[derive(Clone, Copy)]
pub struct Settings {
    pub step: u64,
    pub learning_rate: f64,
    pub weight_decay: f64,
}

impl Settings {
    fn apply(self, weight: &mut f64, update: f64) {
        *weight -= self.learning_rate * (self.weight_decay * *weight + update);
    }
}

pub fn norm<'a>(gradients: impl Iterator<Item = &'a f64>) -> f64 {
    gradients.map(|gradient| gradient * gradient).sum::<f64>().sqrt()
}

pub fn clip(norm: f64, max_norm: f64) -> f64 {
    (max_norm / (norm + 1e-6)).min(1.0)
}

pub fn adamw(
    settings: Settings,
    [beta1, beta2, epsilon]: [f64; 3],
    weights: &mut [f64],
    gradients: &[f64],
    [first, second]: [&mut [f64]; 2],
) {
    let [first_bias, second_bias] = [beta1, beta2].map(|beta| 1.0 - beta.powf(settings.step as f64));
    for (at, gradient) in gradients.iter().enumerate() {
        first[at] = beta1 * first[at] + (1.0 - beta1) * gradient;
        second[at] = beta2 * second[at] + (1.0 - beta2) * gradient * gradient;
        settings.apply(&mut weights[at], first[at] / first_bias / ((second[at] / second_bias).sqrt() + epsilon));
    }
}

/// The values of an 8-bit moment.
pub fn decode(bytes: &[u8], exponents: &[u8], is_signed: bool) -> Vec<f64> {
    let value = |(at, &byte): (usize, &u8)| {
        let (sign, code) = if is_signed && byte >= 128 { (-1.0, byte - 128) } else { (1.0, byte) };
        let power = i32::from(exponents[at / 64]) + i32::from(code / 8) - 127;
        if code == 0 { 0.0 } else { sign * (1.0 + f64::from(code % 8) / 8.0) * 2f64.powi(power) }
    };
    bytes.iter().enumerate().map(value).collect()
}

#[derive(Clone, Copy)]
pub struct AdafactorSettings {
    pub decay_rate: f64,
    pub clip_threshold: f64,
    /// Given for a step that is relative to the weights' size.
    pub least_rms: Option<f64>,
}

pub fn adafactor(
    settings: Settings,
    AdafactorSettings { decay_rate, clip_threshold, least_rms }: AdafactorSettings,
    shape: &[usize],
    weights: &mut [f64],
    gradients: &[f64],
    [row_means, column_means]: [&mut [f64]; 2],
) {
    let beta2 = 1.0 - (settings.step as f64).powf(decay_rate);
    let squares: Vec<_> = gradients.iter().map(|gradient| gradient * gradient + 1e-30).collect();
    let second: Vec<_> = if let [.., rows, columns] = *shape {
        let row_of = |at: usize| at / columns;
        let column_of = |at: usize| at / (rows * columns) * columns + at % columns;
        row_means.iter_mut().chain(&mut *column_means).for_each(|mean| *mean *= beta2);
        for (at, square) in squares.iter().enumerate() {
            row_means[row_of(at)] += (1.0 - beta2) * square / columns as f64;
            column_means[column_of(at)] += (1.0 - beta2) * square / rows as f64;
        }
        let means: Vec<_> = row_means.chunks(rows).map(|batch| batch.iter().sum::<f64>() / rows as f64).collect();
        let product = |at| row_means[row_of(at)] * column_means[column_of(at)] / means[row_of(at) / rows];
        (0..squares.len()).map(product).collect()
    } else {
        column_means.iter_mut().zip(squares).for_each(|(mean, square)| *mean = beta2 * *mean + (1.0 - beta2) * square);
        column_means.to_vec()
    };
    let updates: Vec<_> = gradients.iter().zip(second).map(|(gradient, second)| gradient / second.sqrt()).collect();
    let rms = |values: &[f64]| norm(values.iter()) / (values.len() as f64).sqrt();
    let divisor = (rms(&updates) / clip_threshold).max(1.0);
    // `apply` multiplies by the learning rate.
    let rate = settings.learning_rate.min(1.0 / (settings.step as f64).sqrt()) / settings.learning_rate;
    let factor = least_rms.map_or(1.0, |least| rate * rms(weights).max(least));
    weights.iter_mut().zip(updates).for_each(|(weight, update)| settings.apply(weight, factor * update / divisor));
}
