use lanefuse::internal::ops::cross_entropy;
use lanefuse::{DType, Device, Tensor};

use crate::{assert_error, assert_near, devices, filled, floats, tensor};

/// The losses. The logits become their gradients.
fn losses(logits: &Tensor, targets: &[u32], soft_cap: Option<f32>) -> Vec<f32> {
    let targets = Tensor::from_slice(logits.device(), &[targets.len()], targets).unwrap();
    let losses = filled(logits.device(), DType::F32, targets.shape(), 7.0);
    let ones = filled(logits.device(), DType::F32, targets.shape(), 1.0);
    cross_entropy(logits, &targets, soft_cap, Some(&ones), &losses).unwrap();
    floats(&losses)
}

#[test]
fn rows_lie_past_32_bit_offsets() {
    for device in devices() {
        let logits = Tensor::empty(&device, DType::BF16, &[3, (1 << 30) + 64]).unwrap().narrow(1, 0, 8).unwrap();
        logits.fill_with_zeros().unwrap();
        assert_near(&losses(&logits, &[0, 3, 7], None), &[8f32.ln(); 3]);
        assert_near(&floats(&logits)[16..], &[0.125, 0.125, 0.125, 0.125, 0.125, 0.125, 0.125, -0.875]);
    }
}

#[test]
fn the_soft_cap_saturates() {
    for device in devices() {
        let logits = tensor(&device, DType::F32, &[3, 3], &[-9000.0, 0.0, 9000.0].repeat(3));
        assert_near(&losses(&logits, &[0, 1, 2], Some(30.0)), &[60.0, 30.0, 0.0]);
        assert_near(&floats(&logits), &[0.0, 0.0, 0.0, 0.0, -1.0, 0.0, 0.0, 0.0, 0.0]);
    }
}

#[test]
fn huge_logits_do_not_overflow() {
    for device in devices() {
        let logits = tensor(&device, DType::F32, &[2, 2], &[3e38, 3e38, -60_000.0, -60_100.0]);
        assert_near(&losses(&logits, &[0, 1], None), &[2f32.ln(), 100.0]);
        assert_near(&floats(&logits), &[-0.5, 0.5, 1.0, -1.0]);
    }
}

#[test]
fn a_logit_that_is_not_finite_shows_unless_its_row_has_no_target() {
    let mut values = [0.0; 5 * 41];
    for (row, value) in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::INFINITY].into_iter().enumerate() {
        values[row * 41 + 20] = value;
    }
    for device in devices() {
        for soft_cap in [None, Some(30.0)] {
            let logits = tensor(&device, DType::BF16, &[5, 41], &values);
            let losses = losses(&logits, &[1, 1, 1, 41, u32::MAX], soft_cap);
            assert!(losses[..3].iter().all(|loss| loss.is_nan()), "{device}: {losses:?}");
            assert_eq!(losses[3..], [0.0; 2], "{device}");
            assert_eq!(floats(&logits)[3 * 41..], [0.0; 82], "{device}");
        }
    }
}

#[test]
fn nothing_to_predict_costs_nothing() {
    for device in devices() {
        let empty = |shape: &[usize]| Tensor::empty(&device, DType::F16, shape).unwrap();
        assert!(losses(&empty(&[0, 9]), &[], None).is_empty(), "{device}");
        assert_eq!(losses(&empty(&[2, 0]), &[0, 5], None), [0.0; 2], "{device}");
    }
}

#[test]
fn wrong_arguments_are_named() {
    let device = Device::cpu();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&device, dtype, shape).unwrap();
    let (logits, targets, losses) = (zeros(DType::F16, &[2, 2]), zeros(DType::U32, &[2]), zeros(DType::F32, &[2]));
    assert_error(cross_entropy(&logits, &zeros(DType::U32, &[3]), None, None, &losses), "targets must have shape [2]");
    assert_error(cross_entropy(&logits, &targets, None, None, &zeros(DType::F16, &[2])), "losses must be f32");
    assert_error(cross_entropy(&logits.t().unwrap(), &targets, None, None, &losses), "logits must have stride 1");
    assert_error(cross_entropy(&logits, &targets, Some(0.0), None, &losses), "soft_cap must be finite and positive");
    assert_error(cross_entropy(&logits, &targets, None, Some(&targets), &losses), "loss_gradients must be f32");
}
