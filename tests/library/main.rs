//! The library's tests, in one binary.

mod attention;
mod cross_entropy;
mod decode_attention;
mod decoder;
mod decoder_example;
mod delta_rule;
mod downloads;
mod experts;
// It calls the simulator's functions, which only Linux has.
#[cfg(target_os = "linux")]
mod guest;
mod linear_cross_entropy;
mod matmul;
mod optimizer;
mod quant;
mod references;
mod sample;
mod tensor;
mod threads;
mod watchdog;

use lanefuse::{DType, Device, KernelPath, Tensor};

const SIMULATED: [&str; 4] = ["sim:gfx1031", "sim:gfx1151", "sim:gfx1201", "sim:gfx942"];

/// The CPU and each simulated family.
fn devices() -> impl Iterator<Item = Device> {
    ["cpu"].into_iter().chain(SIMULATED).map(|name| Device::open(name).unwrap())
}

/// The same, and the families with a matrix unit once more, on the tile path.
fn devices_on_each_path() -> impl Iterator<Item = Device> {
    devices().chain(devices().skip(2).inspect(|device| device.set_path(KernelPath::Tile)))
}

fn tensor(device: &Device, dtype: DType, shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_slice(device, shape, values).unwrap().to_dtype(dtype).unwrap()
}

fn filled(device: &Device, dtype: DType, shape: &[usize], value: f32) -> Tensor {
    tensor(device, dtype, shape, &vec![value; shape.iter().product()])
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.to_dtype(DType::F32).unwrap().to_vec().unwrap()
}

fn ids(device: &Device, values: &[u32]) -> Tensor {
    Tensor::from_slice(device, &[values.len()], values).unwrap()
}

/// Irregular values from -1 to 1.
fn wavy(count: usize, seed: usize) -> Vec<f32> {
    (0..count).map(|at| ((at * at + 100 * seed) as f32).sin()).collect()
}

#[track_caller]
fn assert_near(found: &[f32], expected: &[f32]) {
    let near = |(found, expected): (&f32, &f32)| (found - expected).abs() <= 1e-5 * expected.abs().max(1.0);
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(near), "{found:?} is not {expected:?}");
}

#[track_caller]
fn assert_error<T>(result: lanefuse::Result<T>, wanted: &str) {
    let message = result.err().expect("it should have failed").to_string();
    assert!(message.contains(wanted), "`{message}` does not say `{wanted}`");
}
