//! Fits a linear layer with AdamW and gradient clipping: `cargo run --example optimizer_step [DEVICE]`.

use lanefuse::{AdamW, DType, Device, GradientNorm, Matmul, Optimizer, Parameter, Result, Tensor};

const SAMPLES: usize = 256;
const INPUTS: usize = 32;
const OUTPUTS: usize = 16;

fn main() -> Result<()> {
    let device = Device::open(std::env::args().nth(1).as_deref().unwrap_or("auto"))?;
    let zeros = |shape: &[usize]| Tensor::zeros(&device, DType::BF16, shape);
    let wavy = |shape: &[usize]| {
        let values: Vec<_> = (0..shape.iter().product()).map(|at: usize| ((at * at) as f32).sin()).collect();
        Tensor::from_slice(&device, shape, &values)?.to_dtype(DType::BF16)
    };

    let (inputs, negated_targets) = (wavy(&[SAMPLES, INPUTS])?, zeros(&[SAMPLES, OUTPUTS])?);
    Matmul::new(&inputs, &wavy(&[INPUTS, OUTPUTS])?).scale(-1.0).run(&negated_targets)?;
    let (weight, gradient) = (zeros(&[INPUTS, OUTPUTS])?, zeros(&[INPUTS, OUTPUTS])?);
    let errors = zeros(&[SAMPLES, OUTPUTS])?;

    let parameters = [Parameter::new(&weight, &gradient).weight_decay(0.001)];
    let mut optimizer = Optimizer::new(&parameters, AdamW::new())?.seed(3407);
    let norm = GradientNorm::new(&parameters, 1.0)?;

    for step in 0..=100 {
        // The gradient of half the squared error, averaged over the samples.
        Matmul::new(&inputs, &weight).addend(&negated_targets).run(&errors)?;
        Matmul::new(&inputs.t()?, &errors).scale(1.0 / SAMPLES as f32).run(&gradient)?;
        norm.update()?;
        optimizer.step(0.05, Some(&norm))?;
        // Nothing above waits for the device; reading the norm does.
        if step % 20 == 0 {
            println!("step {step:3}: gradient norm {:.4}", norm.value()?);
        }
    }
    Ok(())
}
