//! Times attention with its backward pass: lanefuse's, and one made of candle's matmul and softmax.
//!
//! `cargo run --release --features cuda --example time_attention [TOKENS]`, for 4,096 tokens by default. It runs in bf16 on
//! the first NVIDIA GPU, or without the feature in f32 on the CPU.

use std::time::Instant;

use candle_core::{D, DType, Device, Error, Result, Tensor, Var, bail};
use lanefuse_candle::Attention;

const HEADS: usize = 8;
const HEAD_SIZE: usize = 128;
const RUNS: usize = 9;

/// Tensors are `[heads, tokens, size]`, the layout that suits candle's matmul.
fn unfused([queries, keys, values]: &[Var; 3], mask: Option<&Tensor>) -> Result<Tensor> {
    let scores = (queries.as_tensor() / (HEAD_SIZE as f64).sqrt())?.matmul(&keys.t()?)?;
    let scores = mask.map_or(Ok(scores.clone()), |mask| scores.broadcast_add(mask))?;
    candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(values)
}

fn fused([queries, keys, values]: &[Var; 3], causal: bool) -> Result<Tensor> {
    let (queries, keys, values) = (queries.transpose(0, 1)?, keys.transpose(0, 1)?, values.transpose(0, 1)?);
    Attention::new(&queries, &keys, &values).causal(causal).run()?.transpose(0, 1)
}

/// The median milliseconds of a forward and a backward pass, after one that loads the kernels.
fn time(device: &Device, forward: impl Fn() -> Result<Tensor>) -> Result<f64> {
    let run = |_| {
        device.synchronize()?;
        let start = Instant::now();
        forward()?.backward()?;
        device.synchronize().map(|()| start.elapsed().as_secs_f64() * 1e3)
    };
    let mut times = (0..=RUNS).map(run).collect::<Result<Vec<_>>>()?.split_off(1);
    times.sort_by(f64::total_cmp);
    Ok(times[RUNS / 2])
}

fn main() -> Result<()> {
    let tokens: usize = std::env::args().nth(1).map_or(Ok(4096), |text| text.parse()).map_err(Error::wrap)?;
    let (device, dtype) =
        if cfg!(feature = "cuda") { (Device::new_cuda(0)?, DType::BF16) } else { (Device::Cpu, DType::F32) };
    let random = || Var::from_tensor(&Tensor::randn(0f32, 1.0, (HEADS, tokens, HEAD_SIZE), &device)?.to_dtype(dtype)?);
    let inputs = [random()?, random()?, random()?];
    // 0 where a query sees a key, and minus infinity elsewhere.
    let mask = Tensor::tril2(tokens, DType::F32, &device)?.log()?.to_dtype(dtype)?;

    println!("{tokens} tokens, {HEADS} heads of {HEAD_SIZE}, {} on {:?}", dtype.as_str(), device.location());
    for (name, mask) in [("no mask", None), ("causal", Some(&mask))] {
        let (ours, theirs) = (|| fused(&inputs, mask.is_some()), || unfused(&inputs, mask));
        let difference = (ours()? - theirs()?)?.to_dtype(DType::F32)?.sqr()?.mean_all()?.sqrt()?.to_scalar::<f32>()?;
        if difference.is_nan() || difference > 0.01 {
            bail!("{name}: the results differ by a root mean square of {difference}");
        }
        let (ours, theirs) = (time(&device, ours)?, time(&device, theirs)?);
        println!("{name}: lanefuse {ours:.2} ms, candle {theirs:.2} ms, {:.1} times as fast", theirs / ours);
    }
    Ok(())
}
