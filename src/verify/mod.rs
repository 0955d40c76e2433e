//! Holds every kernel against its f64 reference. The tests, `selftest` and `autotune` all run these cases.

pub(crate) mod attention;
pub(crate) mod column_sum;
pub(crate) mod convolution;
pub(crate) mod copy;
pub(crate) mod cross_entropy;
pub(crate) mod decode_attention;
pub(crate) mod delta_rule;
pub(crate) mod dropout;
pub(crate) mod embedding;
pub(crate) mod experts;
pub(crate) mod fill_normal;
pub(crate) mod gated_activation;
pub(crate) mod kv_cache;
pub(crate) mod lora;
pub(crate) mod matmul;
pub(crate) mod optimizer;
pub(crate) mod quant;
pub(crate) mod rms_norm;
pub(crate) mod rope;
pub(crate) mod router;
mod rows;
pub(crate) mod sample;
pub(crate) mod scale;
pub(crate) mod soft_cap;
mod spans;

use std::hash::{DefaultHasher, Hash, Hasher};

use half::{bf16, f16};

pub(crate) use self::rows::added;
pub(crate) use self::spans::SpanMix;
use crate::random::Random;
use crate::{DType, Device, Error, Result, Tensor};

/// Which cases to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suite {
    /// Every kernel at least once, at ragged sizes that are small enough for an instruction-level emulator.
    Small,
    /// The shapes of real models, for a real GPU.
    Large,
    /// Shapes, strides, masks and types drawn from a seed.
    Random(u64),
}

impl Suite {
    /// The cases of every op.
    pub fn cases(self) -> Vec<Case> {
        let ops = [
            attention::cases::cases,
            column_sum::cases::cases,
            convolution::cases::cases,
            copy::cases::cases,
            cross_entropy::cases::cases,
            cross_entropy::linear_cases::cases,
            decode_attention::cases::cases,
            delta_rule::cases::cases,
            delta_rule::step_cases::cases,
            dropout::cases::cases,
            embedding::cases::cases,
            fill_normal::cases::cases,
            gated_activation::cases::cases,
            kv_cache::cases::cases,
            kv_cache::rotated_cases::cases,
            lora::cases::cases,
            matmul::cases::cases,
            optimizer::cases::cases,
            quant::cases::cases,
            experts::cases::cases,
            experts::decode_cases::cases,
            router::cases::cases,
            sample::cases::cases,
            rms_norm::cases::cases,
            rope::cases::cases,
            scale::cases::cases,
            soft_cap::cases::cases,
        ];
        ops.into_iter().flat_map(|cases| cases(self)).collect()
    }
}

type Body = dyn Fn(&mut Check) -> Result<()> + Send + Sync;

/// One problem, which every variant that can run it must get right.
pub struct Case {
    /// The op's name, and then the problem.
    pub name: String,
    body: Box<Body>,
}

/// What a case found.
#[derive(Debug, Default)]
pub struct Outcome {
    /// Empty if it passed.
    pub failures: Vec<String>,
    /// The largest error, as a part of its tolerance.
    pub worst: f64,
    /// A hash of the bits of every result that was compared.
    pub digest: u64,
}

impl Case {
    pub(crate) fn new(name: String, body: impl Fn(&mut Check) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { name, body: Box::new(body) }
    }

    /// Runs the case on inputs that depend on its name alone.
    pub fn run(&self, device: &Device) -> Outcome {
        let seed = self.name.bytes().fold(0, |seed, byte| Random::new(seed ^ u64::from(byte)).bits());
        let mut check = Check { device, random: Random::new(seed), variant: None, outcome: Outcome::default() };
        if let Err(error) = (self.body)(&mut check).and_then(|()| device.synchronize()) {
            check.fail(error.to_string());
        }
        check.outcome
    }
}

/// The error that rounding to a type allows, relative to the size of the values: one unit in the last place of the
/// 16-bit types, and for f32 what long sums and fast transcendentals add.
pub(crate) fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 1.0 / 128.0,
        DType::F16 => 1.0 / 1024.0,
        _ => 2e-5,
    }
}

pub(crate) fn round_to(dtype: DType, value: f64) -> f64 {
    match dtype {
        DType::BF16 => bf16::from_f32(value as f32).into(),
        DType::F16 => f16::from_f32(value as f32).into(),
        _ => (value as f32).into(),
    }
}

/// A case under way.
pub(crate) struct Check<'a> {
    pub device: &'a Device,
    pub random: Random,
    /// The variant that is pinned.
    pub variant: Option<&'static str>,
    outcome: Outcome,
}

impl Check<'_> {
    /// A tensor of these values, rounded on the host.
    pub fn tensor(&self, dtype: DType, shape: &[usize], values: &[f64]) -> Result<Tensor> {
        let floats = values.iter().map(|&value| value as f32);
        match dtype {
            DType::BF16 => Tensor::from_slice(self.device, shape, &floats.map(bf16::from_f32).collect::<Vec<_>>()),
            DType::F16 => Tensor::from_slice(self.device, shape, &floats.map(f16::from_f32).collect::<Vec<_>>()),
            _ => Tensor::from_slice(self.device, shape, &floats.collect::<Vec<_>>()),
        }
    }

    /// A tensor of random values around zero, and exactly those values.
    pub fn normal(&mut self, dtype: DType, shape: &[usize], deviation: f64) -> Result<(Tensor, Vec<f64>)> {
        let count = shape.iter().product();
        let values: Vec<_> = (0..count).map(|_| round_to(dtype, self.random.normal() * deviation)).collect();
        Ok((self.tensor(dtype, shape, &values)?, values))
    }

    /// A tensor of NaNs, in which an element that is never written shows.
    pub fn poisoned(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let tensor = Tensor::empty(self.device, dtype, shape)?;
        tensor.write_bytes(&vec![0xff; tensor.bytes()])?;
        Ok(tensor)
    }

    /// A row-major copy whose rows have `margin` NaNs on either side, which a kernel must not use.
    pub fn relaid(&self, tensor: &Tensor, margin: usize) -> Result<Tensor> {
        let (mut shape, last) = (tensor.shape().to_vec(), tensor.shape().len() - 1);
        shape[last] += 2 * margin;
        let view = self.poisoned(tensor.dtype(), &shape)?.narrow(last, margin, tensor.shape()[last])?;
        view.copy_from(tensor)?;
        Ok(view)
    }

    /// A float tensor's values, converted on the host.
    pub fn values(&self, tensor: &Tensor) -> Result<Vec<f64>> {
        Ok(match tensor.dtype() {
            DType::BF16 => tensor.to_vec::<bf16>()?.into_iter().map(f64::from).collect(),
            DType::F16 => tensor.to_vec::<f16>()?.into_iter().map(f64::from).collect(),
            _ => tensor.to_vec::<f32>()?.into_iter().map(f64::from).collect(),
        })
    }

    /// Every element must lie within `tolerance` times the sum of its expected size and the root mean square of all that
    /// are expected. NaN never passes, and an infinity only where the same one is expected.
    pub fn close(&mut self, what: &str, tensor: &Tensor, expected: &[f64], tolerance: f64) -> Result<()> {
        self.close_in_units(what, tensor, expected, tolerance, |_| 1.0)
    }

    /// The same, with each element measured in a unit of its own, so that large ones hide no error in small ones.
    pub fn close_in_units(
        &mut self,
        what: &str,
        tensor: &Tensor,
        expected: &[f64],
        tolerance: f64,
        unit: impl Fn(usize) -> f64,
    ) -> Result<()> {
        let in_units = |values: &[f64]| Vec::from_iter(values.iter().enumerate().map(|(at, value)| value / unit(at)));
        let (found, expected) = (in_units(&self.values(tensor)?), in_units(expected));
        assert_eq!(found.len(), expected.len(), "the reference for {what} has another size");
        let mut hasher = DefaultHasher::new();
        self.outcome.digest.hash(&mut hasher);
        found.iter().for_each(|value| value.to_bits().hash(&mut hasher));
        self.outcome.digest = hasher.finish();

        let squares: f64 = expected.iter().filter(|value| value.is_finite()).map(|value| value * value).sum();
        let typical = (squares / expected.len() as f64).sqrt();
        let error = |index: usize| match (found[index], expected[index]) {
            (found, expected) if found == expected => 0.0,
            (found, expected) => ((found - expected) / (tolerance * (expected.abs() + typical))).abs(),
        };
        // In the total order, the NaN that `abs` leaves is larger than any number.
        let Some(worst) = (0..found.len()).max_by(|&a, &b| error(a).total_cmp(&error(b))) else { return Ok(()) };
        if error(worst) <= 1.0 {
            self.outcome.worst = self.outcome.worst.max(error(worst));
        } else {
            let wrong = (0..found.len()).filter(|&index| error(index) > 1.0 || error(index).is_nan()).count();
            let (count, found, expected) = (found.len(), found[worst], expected[worst]);
            self.fail(format!("{what}: {wrong} of {count} are wrong; element {worst} is {found:e}, not {expected:e}"));
        }
        Ok(())
    }

    pub fn that(&mut self, claim: &str, holds: bool) {
        if !holds {
            self.fail(format!("it is not true that {claim}"));
        }
    }

    /// Runs `body` with each of the variants pinned that can run it, of which there must be one; on the CPU, once.
    pub fn each_variant(&mut self, variants: &[&'static str], body: impl Fn(&mut Self) -> Result<()>) -> Result<()> {
        let Some(gpu) = self.device.gpu() else { return body(self) };
        let pin = |variant| std::mem::replace(&mut gpu.dispatcher.lock().unwrap().overrides.variant, variant);
        let mut ran = false;
        for &variant in variants {
            let before = pin(Some(variant.into()));
            self.variant = Some(variant);
            match body(self) {
                Ok(()) => ran = true,
                Err(Error::IllegalOverride { .. }) => {}
                Err(error) => self.fail(error.to_string()),
            }
            self.variant = None;
            pin(before);
        }
        self.that("some variant can run this", ran);
        Ok(())
    }

    fn fail(&mut self, message: String) {
        self.outcome.failures.push(self.variant.map(|variant| format!("{variant}: ")).unwrap_or_default() + &message);
    }
}
