//! The fused optimisers, on weights, gradients and state that are all the caller's.

use lanefuse::{Adafactor, AdamW, Parameter};
use pyo3::prelude::*;

use crate::device::{Device, View, parse_dtype, run};

#[pyclass(frozen, eq)]
#[derive(PartialEq)]
pub struct Algorithm(lanefuse::Algorithm);

#[pymethods]
impl Algorithm {
    #[staticmethod]
    fn adamw(beta1: f32, beta2: f32, epsilon: f32, eight_bit: bool) -> Self {
        Self(AdamW::new().betas(beta1, beta2).epsilon(epsilon).eight_bit(eight_bit).into())
    }

    #[staticmethod]
    fn adafactor(decay_rate: f64, clip_threshold: f32, least_rms: f32) -> Self {
        Self(Adafactor::new().decay_rate(decay_rate).clip_threshold(clip_threshold).relative_step(least_rms).into())
    }

    /// The type and the padded length of each tensor of a weight's state.
    fn state_layout(&self, dtype: &str, shape: Vec<usize>) -> PyResult<Vec<(String, usize)>> {
        let layout = self.0.state_layout(parse_dtype(dtype)?, &shape);
        Ok(layout.iter().map(|part| (part.dtype.to_string(), part.len)).collect())
    }
}

#[pyclass]
pub struct Optimizer(lanefuse::Optimizer);

#[pymethods]
impl Optimizer {
    /// Each of `parameters` is a weight, its gradient and its state. They must be live at every step.
    #[new]
    fn new(
        python: Python,
        device: &Device,
        algorithm: &Algorithm,
        parameters: Vec<(View, View, Vec<View>)>,
        weight_decay: f32,
        seed: u64,
    ) -> PyResult<Self> {
        let parameter = |(weight, gradient, state): &(View, View, Vec<View>)| {
            let state = state.iter().map(|view| device.tensor(view)).collect::<PyResult<Vec<_>>>()?;
            let parameter = Parameter::new(&device.tensor(weight)?, &device.tensor(gradient)?);
            Ok(parameter.weight_decay(weight_decay).state(&state))
        };
        let parameters = parameters.iter().map(parameter).collect::<PyResult<Vec<_>>>()?;
        run(python, || Ok(Self(lanefuse::Optimizer::new(&parameters, algorithm.0)?.seed(seed))))
    }

    fn step(&mut self, python: Python, learning_rate: f32, steps_so_far: u64) -> PyResult<()> {
        self.0.set_steps(steps_so_far);
        run(python, || self.0.step(learning_rate, None))
    }
}
