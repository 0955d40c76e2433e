//! The ops and optimisers against candle's own unfused ones, in one binary because linking is slow.

mod attention;
mod loss;
mod optimizer;
mod training;

use std::sync::LazyLock;

use candle_core::{DType, Device, Result, Shape, Tensor, Var};

/// The CPU, or with the feature `cuda` the first NVIDIA GPU.
static DEVICE: LazyLock<Device> =
    LazyLock::new(|| if cfg!(feature = "cuda") { Device::new_cuda(0).unwrap() } else { Device::Cpu });

/// f32 from -1 to 1, the same at every run. candle's generator for the CPU takes no seed.
fn random(shape: impl Into<Shape>, seed: u64) -> Tensor {
    let (shape, mut state) = (shape.into(), seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let values = (0..shape.elem_count()).map(|_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    });
    Tensor::from_vec(values.collect(), &shape, &DEVICE).unwrap()
}

fn variable(shape: impl Into<Shape>, seed: u64) -> Var {
    Var::from_tensor(&random(shape, seed)).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_dtype(DType::F32).and_then(|tensor| tensor.flatten_all()?.to_vec1()).unwrap()
}

/// The error that a result in `dtype` may have, as a part of the largest value: four of a 16-bit type's roundings.
fn tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => 4.0 / 256.0,
        DType::F16 => 4.0 / 2048.0,
        _ => 2e-5,
    }
}

#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f32) {
    assert_eq!(found.dims(), expected.dims());
    let (found, expected) = (values(found), values(expected));
    let largest = expected.iter().fold(0f32, |largest, value| largest.max(value.abs()));
    assert!(largest > 0.0 && largest.is_finite(), "the reference has nothing to compare with");
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        assert!((found - expected).abs() <= tolerance * largest, "element {index} is {found}, not {expected}");
    }
}

/// Compares two results, and their gradients for each of `variables` under one random gradient of the result.
#[track_caller]
fn assert_same_with_gradients(fused: &Tensor, unfused: &Tensor, variables: &[&Var], tolerance: f32) {
    assert_close(fused, unfused, tolerance);
    let weights = random(fused.shape(), 99);
    let [fused, unfused] = [fused, unfused]
        .map(|result| (result.to_dtype(DType::F32)? * &weights)?.sum_all()?.backward())
        .map(Result::unwrap);
    for variable in variables {
        assert_close(fused.get(variable).unwrap(), unfused.get(variable).unwrap(), tolerance);
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, parts: &[&str]) {
    let Err(error) = result else { panic!("expected an error that says {parts:?}") };
    let message = error.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} does not say all of {parts:?}");
}
