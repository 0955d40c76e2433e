//! Attention against candle's matmul and softmax.

use candle_core::{D, DType, Result, Tensor, Var};
use lanefuse_candle::Attention;

use crate::{DEVICE, assert_refused, assert_same_with_gradients, random, tolerance, variable};

#[derive(Clone, Copy, Default)]
pub struct Case {
    pub causal: bool,
    pub window: Option<usize>,
    pub scale: Option<f32>,
    pub soft_cap: Option<f32>,
}

impl Case {
    pub fn causal() -> Self {
        Self { causal: true, ..Self::default() }
    }

    pub fn fused(self, [queries, keys, values]: [&Tensor; 3]) -> Result<Tensor> {
        let op = Attention::new(queries, keys, values).causal(self.causal).window(self.window).soft_cap(self.soft_cap);
        self.scale.map_or(op, |scale| op.scale(scale)).run()
    }

    /// In f32, for `[batch, tokens, heads, size]`.
    pub fn unfused(self, inputs: [&Tensor; 3]) -> Result<Tensor> {
        let ((batch, query_count, heads, size), key_count) = (inputs[0].dims4()?, inputs[1].dim(1)?);
        let [queries, keys, values] = inputs.map(|input| {
            let (_, tokens, own_heads, _) = input.dims4()?;
            let by_head = input.to_dtype(DType::F32)?.transpose(1, 2)?.unsqueeze(2)?;
            let shared = by_head.broadcast_as((batch, own_heads, heads / own_heads, tokens, size))?;
            shared.contiguous()?.reshape((batch, heads, tokens, size))
        });
        let mut scores = (queries?.matmul(&keys?.t()?)? * self.scale.map_or((size as f64).powf(-0.5), f64::from))?;
        if let Some(cap) = self.soft_cap.map(f64::from) {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        let mask = (0..query_count * key_count).map(|at| {
            let (position, key) = (at / key_count + key_count - query_count, at % key_count);
            let is_hidden = (self.causal && key > position) || self.window.is_some_and(|w| position.abs_diff(key) >= w);
            if is_hidden { f32::NEG_INFINITY } else { 0.0 }
        });
        let mask = Tensor::from_vec(mask.collect(), (query_count, key_count), &DEVICE)?;
        candle_nn::ops::softmax(&scores.broadcast_add(&mask)?, D::Minus1)?.matmul(&values?)?.transpose(1, 2)
    }

    #[track_caller]
    fn compare(self, inputs: [&Tensor; 3], variables: &[&Var]) {
        let (fused, unfused) = (self.fused(inputs).unwrap(), self.unfused(inputs).unwrap());
        assert_eq!(fused.dtype(), inputs[0].dtype());
        assert_same_with_gradients(&fused, &unfused, variables, tolerance(fused.dtype()));
    }
}

#[test]
fn every_option_matches_with_grouped_heads_and_more_keys_than_queries() {
    let (queries, keys, values) =
        (variable((2, 19, 4, 16), 1), variable((2, 37, 2, 16), 2), variable((2, 37, 2, 16), 3));
    for case in [
        Case::default(),
        Case::causal(),
        Case { window: Some(5), ..Case::default() },
        Case { window: Some(5), ..Case::causal() },
        Case { scale: Some(1.5), ..Case::default() },
        Case { scale: Some(1.5), soft_cap: Some(2.0), ..Case::causal() },
    ] {
        case.compare([&queries, &keys, &values], &[&queries, &keys, &values]);
    }
}

#[test]
fn half_precision_matches_f32() {
    for dtype in [DType::BF16, DType::F16] {
        let [queries, keys, values] =
            [1, 2, 3].map(|seed| Var::from_tensor(&random((1, 21, 2, 32), seed).to_dtype(dtype).unwrap()).unwrap());
        Case::causal().compare([&queries, &keys, &values], &[&queries, &keys, &values]);
    }
}

#[test]
fn strided_offset_broadcast_and_repeated_inputs_match() -> Result<()> {
    // Three parts of one projection.
    let packed = variable((2, 13, 6, 8), 1);
    let parts = packed.chunk(3, 2)?;
    Case::causal().compare([&parts[0], &parts[1], &parts[2]], &[&packed]);

    // Heads before tokens; one batch of keys for all; and values whose last axis is not the dense one.
    let (by_head, shared, by_size) =
        (variable((2, 2, 13, 8), 2), variable((1, 13, 2, 8), 3), variable((2, 8, 2, 13), 4));
    let inputs = [&by_head.transpose(1, 2)?, &shared.broadcast_as((2, 13, 2, 8))?, &by_size.transpose(1, 3)?];
    assert!(inputs.iter().all(|input| !input.is_contiguous()));
    Case::causal().compare(inputs, &[&by_head, &shared, &by_size]);

    Case::default().compare([&shared, &shared, &shared], &[&shared]);
    Ok(())
}

#[test]
fn the_batch_axis_is_optional_and_inputs_need_not_be_variables() -> Result<()> {
    let (queries, keys, values) = (random((9, 2, 8), 1), variable((9, 2, 8), 2), random((9, 2, 8), 3));
    let fused = Case::causal().fused([&queries, &keys, &values])?;
    let unfused = Case::causal().unfused([&queries.unsqueeze(0)?, &keys.unsqueeze(0)?, &values.unsqueeze(0)?])?;
    assert_same_with_gradients(&fused, &unfused.squeeze(0)?, &[&keys], tolerance(DType::F32));
    assert!(!Case::causal().fused([&queries; 3])?.track_op());
    assert_eq!(Case::causal().fused([&queries.narrow(0, 0, 0)?; 3])?.dims(), [0, 2, 8]);
    Ok(())
}

#[test]
fn wrong_input_is_an_error() -> Result<()> {
    let (good, run) = (random((1, 4, 2, 8), 1), |inputs: [&Tensor; 3]| Case::default().fused(inputs));
    assert_refused(run([&random((4, 8), 1), &good, &good]), &["queries are [4, 8]"]);
    assert_refused(run([&good, &good.squeeze(0)?, &good]), &["keys [4, 2, 8]"]);
    assert_refused(run([&good, &good, &random((1, 5, 2, 8), 1)]), &["values", "[1, 5, 2, 8]"]);
    assert_refused(run([&good, &good.to_dtype(DType::BF16)?, &good]), &["keys", "bf16"]);
    assert_refused(run([&good, &good, &good.to_dtype(DType::F64)?]), &["values", "not f64"]);
    assert_refused(run([&random((1, 4, 3, 8), 1), &good, &good]), &["3 query heads", "2 key heads"]);
    assert_refused(run([&random((1, 4, 1, 520), 1); 3]), &["head size is 520"]);
    assert_refused(Attention::new(&good, &good, &good).window(0).run(), &["window"]);
    Ok(())
}

#[test]
fn a_second_derivative_is_an_error() -> Result<()> {
    let input = variable((4, 1, 8), 1);
    let gradients = Case::default().fused([&input, &input, &input])?.sum_all()?.backward()?;
    assert_refused(
        gradients.get(&input).unwrap().sqr()?.sum_all()?.backward(),
        &["attention has no second derivative"],
    );
    Ok(())
}
