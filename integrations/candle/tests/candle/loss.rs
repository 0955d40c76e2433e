//! The fused head and loss against candle's matmul and cross-entropy.

use candle_core::{DType, Result, Tensor, Var};
use lanefuse_candle::LinearCrossEntropy;

use crate::{DEVICE, assert_refused, assert_same_with_gradients, random, tolerance, values, variable};

const ROWS: usize = 11;
const WIDTH: usize = 16;
const VOCABULARY: usize = 45;

fn targets(count: usize) -> Tensor {
    Tensor::from_iter((0..count).map(|row| (row * 7 % VOCABULARY) as u32), &DEVICE).unwrap()
}

/// Each row's loss, in f32.
fn unfused(hidden: &Tensor, weight: &Tensor, targets: &Tensor, soft_cap: Option<f64>) -> Result<Tensor> {
    let mut logits =
        hidden.to_dtype(DType::F32)?.contiguous()?.matmul(&weight.to_dtype(DType::F32)?.contiguous()?.t()?)?;
    if let Some(cap) = soft_cap {
        logits = ((logits / cap)?.tanh()? * cap)?;
    }
    candle_nn::ops::log_softmax(&logits, 1)?.gather(&targets.contiguous()?.unsqueeze(1)?, 1)?.squeeze(1)?.neg()
}

#[test]
fn each_rows_loss_matches_in_every_type_and_with_a_soft_cap() -> Result<()> {
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let typed = |rows, seed| Var::from_tensor(&random((rows, WIDTH), seed).to_dtype(dtype)?);
        let (hidden, weight, targets) = (typed(ROWS, 1)?, typed(VOCABULARY, 2)?, targets(ROWS));
        for cap in [None, Some(1.5)] {
            let fused = LinearCrossEntropy::new(&hidden, &weight, &targets).soft_cap(cap).run()?;
            assert_eq!(fused.dtype(), DType::F32);
            let unfused = unfused(&hidden, &weight, &targets, cap.map(f64::from))?;
            assert_same_with_gradients(&fused, &unfused, &[&hidden, &weight], tolerance(dtype));
        }
    }
    Ok(())
}

#[test]
fn ignored_rows_drop_out_of_candles_cross_entropy() -> Result<()> {
    let (hidden, weight, labelled) = (variable((ROWS, WIDTH), 1), variable((VOCABULARY, WIDTH), 2), targets(ROWS - 3));
    let all = Tensor::cat(&[&Tensor::new(&[LinearCrossEntropy::IGNORE; 3], &DEVICE)?, &labelled], 0)?;
    let losses = LinearCrossEntropy::new(&hidden, &weight, &all).run()?;
    assert_eq!(values(&losses)[..3], [0.0; 3]);
    let expected = candle_nn::loss::cross_entropy(&hidden.narrow(0, 3, ROWS - 3)?.matmul(&weight.t()?)?, &labelled)?;
    let mean = (losses.sum_all()? / (ROWS - 3) as f64)?;
    assert_same_with_gradients(&mean, &expected, &[&hidden, &weight], tolerance(DType::F32));
    Ok(())
}

#[test]
fn strided_inputs_match() -> Result<()> {
    let (wide, transposed) = (variable((ROWS + 1, 3 * WIDTH), 1), variable((WIDTH, VOCABULARY), 2));
    let (hidden, weight) = (wide.narrow(0, 1, ROWS)?.narrow(1, 5, WIDTH)?, transposed.t()?);
    let targets = targets(2 * ROWS).reshape((ROWS, 2))?.narrow(1, 1, 1)?.squeeze(1)?;
    assert!([&hidden, &weight, &targets].iter().all(|input| !input.is_contiguous()));
    let fused = LinearCrossEntropy::new(&hidden, &weight, &targets).run()?;
    let unfused = unfused(&hidden, &weight, &targets, None)?;
    assert_same_with_gradients(&fused, &unfused, &[&wide, &transposed], tolerance(DType::F32));
    Ok(())
}

#[test]
fn a_frozen_head_gets_no_gradient() -> Result<()> {
    let (hidden, weight, targets) = (variable((ROWS, WIDTH), 1), random((VOCABULARY, WIDTH), 2), targets(ROWS));
    let fused = LinearCrossEntropy::new(&hidden, &weight, &targets).run()?;
    assert_same_with_gradients(&fused, &unfused(&hidden, &weight, &targets, None)?, &[&hidden], tolerance(DType::F32));
    assert!(fused.backward()?.get(&weight).is_none());
    Ok(())
}

#[test]
fn wrong_input_is_an_error() -> Result<()> {
    let (hidden, weight, good) = (random((ROWS, WIDTH), 1), random((VOCABULARY, WIDTH), 2), targets(ROWS));
    let run =
        |hidden: &Tensor, weight: &Tensor, targets: &Tensor| LinearCrossEntropy::new(hidden, weight, targets).run();
    assert_refused(run(&hidden.unsqueeze(0)?, &weight, &good), &["hidden is [1, 11, 16]", "flatten"]);
    assert_refused(run(&hidden, &weight.t()?, &good), &["16 wide", "45"]);
    assert_refused(run(&hidden, &weight.to_dtype(DType::BF16)?, &good), &["weight", "bf16"]);
    assert_refused(run(&hidden, &weight, &good.to_dtype(DType::I64)?), &["targets", "u32", "not i64"]);
    assert_refused(run(&hidden, &weight, &targets(ROWS + 1)), &["targets", "12"]);
    assert_refused(LinearCrossEntropy::new(&hidden, &weight, &good).soft_cap(0.0).run(), &["soft_cap"]);
    Ok(())
}

#[test]
fn a_tensor_that_is_larger_than_its_buffer_is_refused() -> Result<()> {
    let hidden = random((1, WIDTH), 1);
    let one_row = hidden.storage_and_layout().0.try_clone(hidden.layout())?;
    let weight = Tensor::from_storage(one_row, (VOCABULARY, WIDTH), candle_core::op::BackpropOp::none(), false);
    assert_refused(LinearCrossEntropy::new(&hidden, &weight, &targets(1)).run(), &["past its buffer of 16"]);
    Ok(())
}
