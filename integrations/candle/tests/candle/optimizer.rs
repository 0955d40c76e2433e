//! AdamW against candle's, and Adafactor against its formula in candle's ops.

use candle_core::backprop::GradStore;
use candle_core::{D, DType, Result, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};
use lanefuse_candle::{Adafactor, AdamW, ParamsAdafactor};

use crate::{DEVICE, assert_close, assert_refused, random, tolerance, values, variable};

fn variables() -> Vec<Var> {
    let shapes: [&[usize]; 4] = [&[37, 70], &[5], &[], &[2, 3, 9]];
    (1..).zip(shapes).map(|(seed, shape)| variable(shape, seed)).collect()
}

/// Only a backward pass makes a store.
fn store<'a>(gradients: impl IntoIterator<Item = (&'a Var, Tensor)>) -> GradStore {
    let mut store = variable((), 0).backward().unwrap();
    gradients.into_iter().for_each(|(variable, gradient)| drop(store.insert(variable, gradient)));
    store
}

/// New for each step. A matrix's is a transposed view.
fn gradient(variable: &Var, step: u64) -> Tensor {
    match *variable.dims() {
        [rows, columns] => random((columns, rows), 100 + step).t().unwrap(),
        _ => random(variable.shape(), 100 + step),
    }
}

#[test]
fn adamw_follows_candles_under_a_schedule_and_with_missing_gradients() -> Result<()> {
    let other = ParamsAdamW { lr: 0.05, beta1: 0.8, beta2: 0.9, eps: 1e-2, weight_decay: 0.3 };
    for params in [ParamsAdamW { lr: 0.05, ..ParamsAdamW::default() }, other] {
        let (ours, theirs) = (variables(), variables());
        let mut fused = AdamW::new(ours.clone(), params.clone())?;
        let mut unfused = candle_nn::AdamW::new(theirs.clone(), params)?;
        for step in 0..8 {
            let gradients = |variables: &[Var]| {
                let present = variables.iter().filter(|variable| variable.rank() != 1 || step % 3 != 0);
                store(present.map(|variable| (variable, gradient(variable, step))))
            };
            fused.step(&gradients(&ours))?;
            unfused.step(&gradients(&theirs))?;
            ours.iter().zip(&theirs).for_each(|(ours, theirs)| assert_close(ours, theirs, tolerance(DType::F32)));
            fused.set_learning_rate(fused.learning_rate() * 0.8);
            unfused.set_learning_rate(unfused.learning_rate() * 0.8);
        }
    }
    Ok(())
}

#[test]
fn adafactor_follows_its_formula() -> Result<()> {
    let (lr, weight_decay) = (0.05, 0.2);
    for variable in variables() {
        let mut optimizer = Adafactor::new(vec![variable.clone()], ParamsAdafactor { lr: 1.0, weight_decay })?;
        optimizer.set_learning_rate(lr);
        assert_eq!(optimizer.learning_rate(), lr);
        let (mut expected, zero) = (variable.copy()?.detach(), Tensor::new(0f32, &DEVICE)?);
        let (mut rows, mut columns) = (zero.clone(), zero);
        for step in 1..=6 {
            let gradient = (gradient(&variable, step) * step as f64)?;
            let (squares, share) = ((gradient.sqr()? + 1e-30)?, (step as f64).powf(-0.8));
            let average = |old: &Tensor, new: Tensor| (old * (1.0 - share))?.broadcast_add(&(new * share)?);
            let second_moment = if variable.rank() < 2 {
                columns = average(&columns, squares)?;
                columns.clone()
            } else {
                rows = average(&rows, squares.mean_keepdim(D::Minus1)?)?;
                columns = average(&columns, squares.mean_keepdim(D::Minus2)?)?;
                rows.broadcast_div(&rows.mean_keepdim(D::Minus2)?)?.broadcast_mul(&columns)?
            };
            let update = (&gradient / second_moment.sqrt()?)?;
            let size = f64::from(update.sqr()?.mean_all()?.to_scalar::<f32>()?).sqrt();
            expected = ((expected * (1.0 - lr * weight_decay))? - (update * (lr / size.max(1.0)))?)?;

            optimizer.step(&store([(&variable, gradient)]))?;
            assert_close(&variable, &expected, tolerance(DType::F32));
        }
    }
    Ok(())
}

#[test]
fn updates_too_small_for_bf16_add_up_with_other_noise_in_each_variable() -> Result<()> {
    let ones = Tensor::ones(4096, DType::BF16, &DEVICE)?;
    let variables = [Var::from_tensor(&ones)?, Var::from_tensor(&ones)?];
    // Below 1, bf16's numbers are 0.0039 apart.
    let params = ParamsAdamW { lr: 5e-4, weight_decay: 0.0, ..ParamsAdamW::default() };
    let mut optimizer = AdamW::new(variables.to_vec(), params)?;
    for _ in 0..20 {
        optimizer.step(&store(variables.iter().map(|variable| (variable, ones.clone()))))?;
    }
    let [first, second] = variables.map(|variable| values(&variable));
    let mean = first.iter().map(|&value| f64::from(value)).sum::<f64>() / 4096.0;
    assert!((mean - 0.99).abs() < 5e-4 && first != second, "{mean}");
    Ok(())
}

#[test]
fn a_step_writes_into_the_variables_own_memory() -> Result<()> {
    let (variable, indices) = (variable((4, 8), 1), Var::new(&[1u32, 2], &DEVICE)?);
    let (view, before) = (variable.as_detached_tensor().t()?, values(&variable));
    AdamW::new(vec![indices, variable.clone()], ParamsAdamW::default())?.backward_step(&variable.sum_all()?)?;
    assert!(values(&variable) != before && values(&view.t()?) == values(&variable));
    Ok(())
}

#[test]
fn wrong_input_is_an_error_and_changes_nothing() -> Result<()> {
    let usual = ParamsAdamW::default;
    for dtype in [DType::F16, DType::F64] {
        let variables = vec![variable(2, 1), Var::zeros(2, dtype, &DEVICE)?];
        assert_refused(AdamW::new(variables, usual()), &["variable 1", dtype.as_str()]);
    }
    assert_refused(AdamW::new(variables(), ParamsAdamW { beta2: 1.0, ..usual() }), &["betas"]);
    assert_refused(AdamW::new(variables(), ParamsAdamW { weight_decay: -1.0, ..usual() }), &["weight decay"]);
    assert_refused(Adafactor::new(variables(), ParamsAdafactor { lr: -1.0, weight_decay: 0.0 }), &["learning rate"]);

    let (first, second) = (variable(4, 1), variable(4, 2));
    let (mut optimizer, before) = (AdamW::new(vec![first.clone(), second.clone()], usual())?, values(&first));
    for (wrong, part) in [(random(3, 1), "[3] of f32"), (random(4, 1).to_dtype(DType::BF16)?, "[4] of bf16")] {
        assert_refused(optimizer.step(&store([(&first, random(4, 3)), (&second, wrong)])), &[part, "is [4] of f32"]);
    }
    assert_refused(optimizer.step(&store([(&first, first.as_detached_tensor())])), &["shares storage"]);
    optimizer.set_learning_rate(f64::NAN);
    assert_refused(optimizer.step(&store([(&first, random(4, 3))])), &["learning rate"]);
    assert_eq!(values(&first), before);
    Ok(())
}

#[test]
fn variables_may_have_five_axes_or_no_elements() -> Result<()> {
    let make = || vec![variable((2, 3, 2, 4, 5), 1), variable((3, 0), 2)];
    let gradients = |variables: &[Var]| store(variables.iter().map(|variable| (variable, random(variable.shape(), 3))));
    let (ours, theirs, params) = (make(), make(), ParamsAdamW { lr: 0.1, ..ParamsAdamW::default() });
    AdamW::new(ours.clone(), params.clone())?.step(&gradients(&ours))?;
    candle_nn::AdamW::new(theirs.clone(), params)?.step(&gradients(&theirs[..1]))?;
    assert_close(&ours[0], &theirs[0], tolerance(DType::F32));

    let folded = vec![Var::from_tensor(&ours[0].reshape((12, 4, 5))?.copy()?.detach())?];
    for variables in [&ours, &folded] {
        Adafactor::new(variables.clone(), ParamsAdafactor::default())?.step(&gradients(variables))?;
    }
    assert_eq!(values(&ours[0]), values(&folded[0]));
    Ok(())
}
