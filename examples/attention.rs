//! Causal grouped-query attention in bf16: `cargo run --example attention [DEVICE]`.

use lanefuse::{Attention, DType, Device, Result, Tensor};

fn main() -> Result<()> {
    let device = Device::open(std::env::args().nth(1).as_deref().unwrap_or("auto"))?;
    let (tokens, size) = (128, 64);
    let wavy = |heads: usize, pace: f32| {
        let values: Vec<_> = (0..tokens * heads * size).map(|at| (at as f32 * pace).sin()).collect();
        Tensor::from_slice(&device, &[tokens, heads, size], &values)?.to_dtype(DType::BF16)
    };
    let (queries, keys, values) = (wavy(8, 0.1)?, wavy(2, 0.2)?, wavy(2, 0.3)?);
    let out = Tensor::empty(&device, DType::BF16, queries.shape())?;

    Attention::new(&queries, &keys, &values).causal(true).run(&out)?;

    let first_token = out.select(0, 0)?.to_dtype(DType::F32)?.to_vec::<f32>()?;
    println!("On {device}, the first token sees only its own value: {:.2?}", &first_token[..4]);
    Ok(())
}
