//! Each case takes a few steps with fresh gradients, and holds each step against the reference's from the same state.

use super::reference::{self, AdafactorSettings, Settings};
use crate::DType::{self, BF16, F32, U8};
use crate::ops::optimizer::{Adafactor, AdamW, Algorithm, GradientNorm, Optimizer, Parameter};
use crate::random::Random;
use crate::verify::{Case, Check, Suite, tolerance};
use crate::{Result, Tensor};

/// Large, so that a wrong update shows beside the weight and its rounding.
const LEARNING_RATE: f32 = 0.5;
const ADAMW: [f32; 3] = [0.75, 0.875, 1e-3];
const TRAINERS: AdafactorSettings = AdafactorSettings { decay_rate: -0.8, clip_threshold: 1.0, least_rms: None };
/// The weights' root mean square is about 0.5, so that it is below `least_rms` for some, and above for others.
const RELATIVE: AdafactorSettings = AdafactorSettings { decay_rate: -0.5, clip_threshold: 1.125, least_rms: Some(0.5) };
/// One unit in the last place of an 8-bit moment.
const CODE_TOLERANCE: f64 = 1.0 / 8.0;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    AdamW,
    EightBit,
    Adafactor,
    /// With every option changed.
    RelativeAdafactor,
}

/// A parameter's type, its shape, and how many elements into its buffers it starts.
type Spec = (DType, Vec<usize>, usize);

pub fn cases(suite: Suite) -> Vec<Case> {
    let (specs, max_norm): (Vec<Spec>, f32) = match suite {
        Suite::Small => {
            let wide = [(BF16, vec![35, 72], 8), (F32, vec![2, 5, 8], 0), (BF16, vec![24], 0)];
            let narrow = [(F32, vec![0, 3], 0), (BF16, vec![3, 11], 0), (F32, vec![67], 1), (BF16, vec![], 3)];
            ([&wide[..], &narrow].concat(), 1.0)
        }
        Suite::Large => {
            let matrices = [(BF16, vec![2560, 1024], 0), (BF16, vec![20_000, 64], 0), (F32, vec![4, 96, 768], 0)];
            let others = [(BF16, vec![2560], 0), (BF16, vec![4096, 1, 4], 0), (BF16, vec![333, 1001], 1)];
            ([matrices, others].concat(), 1.0)
        }
        Suite::Random(seed) => {
            let mut random = Random::new(seed);
            let specs = (0..random.range(1..6)).map(|_| random_spec(&mut random)).collect();
            (specs, random.pick(&[1.0, 1e6]))
        }
    };
    let kinds = [
        (Kind::AdamW, "adamw"),
        (Kind::EightBit, "adamw_8bit"),
        (Kind::Adafactor, "adafactor"),
        (Kind::RelativeAdafactor, "adafactor_relative"),
    ];
    let case = |(kind, name)| {
        let list: Vec<_> = specs.iter().map(|(dtype, shape, offset)| format!("{dtype} {shape:?}+{offset}")).collect();
        let specs = specs.clone();
        Case::new(format!("optimizer {name} {}", list.join(", ")), move |check| run(check, kind, &specs, max_norm))
    };
    kinds.map(case).into()
}

fn random_spec(random: &mut Random) -> Spec {
    let unit = random.pick(&[1, 8]);
    let shape = match random.range(0..4) {
        0 => vec![unit * random.range(1..12_000 / unit)],
        1 => vec![random.range(1..40), unit * random.range(1..400 / unit)],
        2 => vec![random.range(1..600), unit * random.range(1..24 / unit)],
        _ => vec![random.range(1..3), random.range(1..22), random.range(1..4), unit * random.range(1..4)],
    };
    (random.pick(&[BF16, F32]), shape, random.pick(&[0, 0, 8, 1, 4]))
}

/// A view with NaNs on either side of it, and the buffer that holds them.
fn guarded(check: &Check, (dtype, shape, offset): &Spec) -> Result<(Tensor, Tensor)> {
    let count = shape.iter().product();
    let buffer = check.poisoned(*dtype, &[offset + count + 8])?;
    Ok((buffer.narrow(0, *offset, count)?.reshape(shape)?, buffer))
}

/// Fills a tensor with random values, and returns them.
fn randomise(check: &mut Check, tensor: &Tensor, deviation: f64) -> Result<Vec<f64>> {
    let (source, values) = check.normal(tensor.dtype(), &[tensor.len()], deviation)?;
    tensor.reshape(&[tensor.len()])?.copy_from(&source)?;
    Ok(values)
}

fn run(check: &mut Check, kind: Kind, specs: &[Spec], max_norm: f32) -> Result<()> {
    let (mut parameters, mut buffers) = (Vec::new(), Vec::new());
    for (index, spec) in specs.iter().enumerate() {
        let ((weight, buffer), (gradient, _)) = (guarded(check, spec)?, guarded(check, spec)?);
        randomise(check, &weight, 0.5)?;
        parameters.push(Parameter::new(&weight, &gradient).weight_decay([0.25, 0.0][index % 2]));
        buffers.push(buffer);
    }
    let algorithm: Algorithm = match kind {
        Kind::Adafactor => Adafactor::new().into(),
        Kind::RelativeAdafactor => {
            let options =
                Adafactor::new().decay_rate(RELATIVE.decay_rate).clip_threshold(RELATIVE.clip_threshold as f32);
            options.relative_step(RELATIVE.least_rms.map(|least| least as f32)).into()
        }
        _ => AdamW::new().betas(ADAMW[0], ADAMW[1]).epsilon(ADAMW[2]).eight_bit(kind == Kind::EightBit).into(),
    };
    let mut optimizer = Optimizer::new(&parameters, algorithm)?.seed(check.random.bits());
    let norm = GradientNorm::new(&parameters, max_norm)?;

    // The second step is not clipped, so its gradients are the larger, and Adafactor has to scale its update down.
    for (step, is_clipped) in [(1, true), (2, false)] {
        let fill = |parameter: &Parameter| randomise(check, &parameter.gradient, step as f64);
        let gradients = parameters.iter().map(fill).collect::<Result<Vec<_>>>()?;
        let weights = parameters.iter().map(|parameter| check.values(&parameter.weight)).collect::<Result<Vec<_>>>()?;
        let mut expected = State::read(check, &optimizer)?;
        let mut clip = 1.0;
        if is_clipped {
            norm.update()?;
            let (found, wanted) =
                (Tensor::from_slice(check.device, &[], &[norm.value()?])?, gradients.iter().flatten());
            let wanted = reference::norm(wanted);
            check.close("the norm", &found, &[wanted], tolerance(F32))?;
            clip = reference::clip(wanted, max_norm.into());
        }
        optimizer.step(LEARNING_RATE, is_clipped.then_some(&norm))?;

        for (index, (mut weights, gradients)) in weights.into_iter().zip(gradients).enumerate() {
            let Parameter { weight, weight_decay, .. } = &parameters[index];
            if weight.is_empty() {
                continue;
            }
            let settings = Settings { step, learning_rate: LEARNING_RATE.into(), weight_decay: (*weight_decay).into() };
            let gradients: Vec<_> = gradients.iter().map(|gradient| gradient * clip).collect();
            let state = expected.take(kind, weight);
            match kind {
                Kind::Adafactor | Kind::RelativeAdafactor => {
                    let own = if kind == Kind::Adafactor { TRAINERS } else { RELATIVE };
                    reference::adafactor(settings, own, weight.shape(), &mut weights, &gradients, state);
                }
                _ => reference::adamw(settings, ADAMW.map(f64::from), &mut weights, &gradients, state),
            }
            check.close(&format!("weight {index} after step {step}"), weight, &weights, tolerance(weight.dtype()))?;
        }
        for (found, expected) in State::read(check, &optimizer)?.0.into_iter().zip(expected.0) {
            let allowed = if found.dtype == U8 { CODE_TOLERANCE } else { tolerance(found.dtype) };
            let tensor = check.tensor(F32, &[found.values.len()], &found.values)?;
            check.close(&format!("{} after step {step}", found.name), &tensor, &expected.values, allowed)?;
        }
    }
    for (buffer, parameter) in buffers.iter().zip(&parameters) {
        let numbers = check.values(buffer)?.iter().filter(|value| !value.is_nan()).count();
        check.that("nothing is written beside a weight", numbers == parameter.weight.len());
    }
    Ok(())
}

/// One tensor of the state as numbers, and how far the parameters so far reach into it.
struct Part {
    name: String,
    dtype: DType,
    values: Vec<f64>,
    cursor: usize,
}

/// The state, read by its documented layout.
struct State(Vec<Part>);

impl State {
    fn read(check: &Check, optimizer: &Optimizer) -> Result<Self> {
        let (state, mut parts) = (optimizer.state(), Vec::new());
        for (index, (name, tensor)) in state.iter().enumerate().filter(|(_, (name, _))| !name.ends_with("exponents")) {
            let values = match tensor.dtype() {
                U8 => reference::decode(&tensor.to_vec()?, &state[index + 1].1.to_vec()?, name.starts_with("first")),
                _ => check.values(tensor)?,
            };
            parts.push(Part { name: name.clone(), dtype: tensor.dtype(), values, cursor: 0 });
        }
        Ok(Self(parts))
    }

    /// The next parameter's two moments, or its row and column means.
    fn take(&mut self, kind: Kind, weight: &Tensor) -> [&mut [f64]; 2] {
        let count = weight.len();
        let moments = |part: &str| ["first", "second"].map(|moment| (format!("{moment}_moment.{part}"), count));
        let means = |rows, columns| [("row_means".into(), rows), ("column_means".into(), columns)];
        let wanted = match (kind, weight.shape()) {
            (Kind::AdamW, _) => moments(weight.dtype().name()),
            (Kind::EightBit, _) => moments("codes"),
            (_, &[.., rows, columns]) => means(count / columns, count / rows),
            _ => means(0, count),
        };
        let mut slices: [&mut [f64]; 2] = [&mut [], &mut []];
        for part in &mut self.0 {
            if let Some(which) = wanted.iter().position(|(name, _)| *name == part.name) {
                let count = wanted[which].1;
                slices[which] = &mut part.values[part.cursor..][..count];
                part.cursor += count.next_multiple_of(64);
            }
        }
        slices
    }
}
