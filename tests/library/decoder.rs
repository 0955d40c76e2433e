//! The decoder's small ops, where a comparison on random inputs would not notice a fault.

use approx::abs_diff_eq;
use lanefuse::internal::ops::*;
use lanefuse::{DType, Device, Tensor};

use crate::{assert_error, devices, filled, floats, tensor};

/// In bf16, 256 + 1 is 256.
#[test]
fn long_sums_are_rounded_once() {
    for device in devices() {
        let (ones, table) = (filled(&device, DType::BF16, &[1020, 8], 1.0), filled(&device, DType::BF16, &[2, 8], 4.0));
        scatter_add_rows(&ones, &Tensor::from_slice(&device, &[1020], &[1u32; 1020]).unwrap(), &table).unwrap();
        assert_eq!(floats(&table), [[4.0; 8], [1024.0; 8]].concat(), "{device}");
        column_sum(&ones, &table.select(0, 0).unwrap()).unwrap();
        assert_eq!(floats(&table), [1024.0; 16], "{device}");
    }
}

#[test]
fn a_norm_of_f16_does_not_overflow() {
    for device in devices() {
        let x = tensor(&device, DType::F16, &[2, 8], &[[60_000.0; 8], [0.0; 8]].concat());
        RmsNorm { weight: &filled(&device, DType::F16, &[8], 2.0), offset: 0.0, eps: 1e-6 }.forward(&x, &x).unwrap();
        assert_eq!(floats(&x), [[2.0; 8], [0.0; 8]].concat(), "{device}");
    }
}

#[test]
fn a_quarter_turn_swaps_the_halves_of_the_rotated_part() {
    let numbered: Vec<_> = (0..32u8).map(f32::from).collect();
    let negated: Vec<_> = numbered[8..16].iter().map(|value| -value).collect();
    for device in devices() {
        let table = tensor(&device, DType::F32, &[1, 16], &[[0.0; 8], [1.0; 8]].concat());
        let positions = Tensor::from_slice(&device, &[1], &[5u32]).unwrap();
        let rope =
            Rope { table: &table, positions: &positions, query_heads: 1, norms: None, norm_offset: 0.0, eps: 0.0 };
        let x = tensor(&device, DType::BF16, &[1, 1, 32], &numbered);
        rope.forward(&x, &x).unwrap();
        assert_eq!(floats(&x), [&negated, &numbered[..8], &numbered[16..]].concat(), "{device}");
        rope.backward(&x, &x, None).unwrap();
        assert_eq!(floats(&x), numbered, "{device}");
    }
}

#[test]
fn activations_saturate() {
    for device in devices() {
        for kind in [Activation::Silu, Activation::GeluTanh] {
            let gates = tensor(&device, DType::F32, &[1, 8], &[-1e30, -200.0, 200.0, 1e30].repeat(2));
            let [ups, out, of_gates, of_ups] = [(); 4].map(|()| filled(&device, DType::F32, &[1, 8], 1.0));
            gated_activation_backward(kind, [&gates, &ups], &out, [&of_gates, &of_ups]).unwrap();
            assert_eq!(floats(&of_gates)[..4], [0.0, 0.0, 1.0, 1.0], "{device}");
            gated_activation(kind, &gates, &ups, &out).unwrap();
            assert_eq!(floats(&out)[..4], [0.0, 0.0, 200.0, 1e30], "{device}");
        }
    }
}

#[test]
fn the_cap_on_logits_saturates() {
    for device in devices() {
        let logits = tensor(&device, DType::F32, &[3], &[-9000.0, 0.0, 9000.0]);
        soft_cap(&logits, 30.0).unwrap();
        assert_eq!(floats(&logits), [-30.0, 0.0, 30.0], "{device}");
    }
}

#[test]
fn dropout_drops_its_share_and_goes_by_the_row_number() {
    let x = filled(&Device::cpu(), DType::F32, &[1000, 1000], 0.99);
    let dropped = |x: &Tensor, seed, first_row| {
        let out = x.to_dtype(DType::F32).unwrap();
        dropout(&out, 0.01, seed, first_row, false, &out).unwrap();
        floats(&out)
    };
    let (first, second) = (dropped(&x, 1, 0), dropped(&x, 2, 0));
    assert!(first.iter().all(|&value| value == 0.0 || (value - 1.0).abs() < 1e-6));
    // The bounds are four standard deviations.
    assert!(first.iter().filter(|&&value| value == 0.0).count().abs_diff(10_000) < 400);
    for other in [&second, &first[1..], &first[2..], &first[1000..]] {
        assert!(first.iter().zip(other).filter(|&(a, b)| a + b == 0.0).count().abs_diff(100) < 40);
    }
    assert_eq!(dropped(&x.narrow(0, 0, 10).unwrap(), 1, 990), first[990_000..]);
}

#[test]
fn random_weights_have_a_normal_distribution() {
    let out = Tensor::empty(&Device::cpu(), DType::F32, &[999, 1001]).unwrap();
    fill_normal(&out, 0.02, 3).unwrap();
    let values = floats(&out);
    for (power, expected, allowed) in [(1, 0.0, 0.004), (2, 1.0, 0.006), (4, 3.0, 0.04)] {
        let moment =
            values.iter().map(|&value| (f64::from(value) / 0.02).powi(power)).sum::<f64>() / values.len() as f64;
        assert!(abs_diff_eq!(moment, expected, epsilon = allowed), "moment {power} is {moment}");
    }
}

#[test]
fn empty_tensors_change_nothing() {
    for device in devices() {
        for [rows, width] in [[0, 16], [3, 0]] {
            let ones = |shape: &[usize]| filled(&device, DType::BF16, shape, 1.0);
            let [x, out, gradient] = [(); 3].map(|()| ones(&[rows, width]));
            let [weight, sums, other_sums] = [(); 3].map(|()| ones(&[width]));
            let (table, norm) = (ones(&[2, width]), RmsNorm { weight: &weight, offset: 0.0, eps: 1e-6 });
            let indices = Tensor::zeros(&device, DType::U32, &[rows]).unwrap();
            gather_rows(&table, &indices, &out).unwrap();
            scatter_add_rows(&x, &indices, &table).unwrap();
            norm.forward(&x, &out).unwrap();
            norm.backward(&x, &out, None, &gradient, Some(&sums)).unwrap();
            gated_activation(Activation::Silu, &x, &out, &out).unwrap();
            gated_activation_backward(Activation::Silu, [&x, &gradient], &out, [&x, &gradient]).unwrap();
            scale(&x, 2.0, None, &out).unwrap();
            column_sum(&x, &sums).unwrap();
            dropout(&x, 0.5, 0, 0, true, &out).unwrap();
            fill_normal(&out, 1.0, 0).unwrap();
            if rows == 0 {
                let (angles, heads) = (filled(&device, DType::F32, &[1, 16], 1.0), ones(&[0, 2, 16]));
                let norms = Some((&weight, &weight));
                let rope =
                    Rope { table: &angles, positions: &indices, query_heads: 1, norms, norm_offset: 0.0, eps: 1e-6 };
                rope.forward(&heads, &heads).unwrap();
                rope.backward(&heads, &ones(&[0, 2, 16]), Some((&sums, &other_sums))).unwrap();
            }
            assert_eq!([floats(&table), floats(&sums)].concat(), vec![1.0; 3 * width], "{device}");
        }
    }
}

#[test]
fn wrong_arguments_are_named() {
    let device = Device::cpu();
    let zeros = |shape: &[usize]| Tensor::zeros(&device, DType::F16, shape).unwrap();
    let (x, out, weight) = (zeros(&[2, 16]), zeros(&[2, 16]), zeros(&[16]));
    let indices = Tensor::zeros(&device, DType::U32, &[2]).unwrap();
    assert_error(column_sum(&zeros(&[2, 12]), &zeros(&[12])), "the width of x must be a multiple of 8, but is 12");
    assert_error(column_sum(&zeros(&[2, 24]).narrow(1, 4, 16).unwrap(), &weight), "a multiple of 16 bytes");
    assert_error(column_sum(&zeros(&[2, 20]).narrow(1, 0, 16).unwrap(), &weight), "a multiple of 16 bytes");
    assert_error(gather_rows(&x, &zeros(&[2]), &out), "indices must be u32, but is f16");
    assert_error(scatter_add_rows(&zeros(&[3, 16]), &indices, &out), "rows must have shape [2, 16]");
    let norm = RmsNorm { weight: &weight, offset: 0.0, eps: 0.0 };
    assert_error(RmsNorm { weight: &zeros(&[8]), ..norm }.forward(&x, &out), "weight must have shape [16]");
    assert_error(RmsNorm { eps: -1.0, ..norm }.forward(&x, &out), "eps must be finite and not negative");
    assert_error(norm.backward(&x, &out, None, &out, None), "overlaps out_gradient");
    assert_error(gated_activation(Activation::Silu, &x, &zeros(&[2, 32]), &out), "ups must have shape [2, 16]");
    assert_error(soft_cap(&x, 30.0), "logits must be f32");
    assert_error(dropout(&x, 1.0, 0, 0, false, &out), "probability must be at least 0 and below 1");
    assert_error(fill_normal(&x.t().unwrap(), 1.0, 0), "out must be contiguous");

    let table = Tensor::zeros(&device, DType::F32, &[4, 32]).unwrap();
    let rope = Rope { table: &table, positions: &indices, query_heads: 2, norms: None, norm_offset: 0.0, eps: 0.0 };
    let forward = |rope: Rope, shape| rope.forward(&zeros(shape), &zeros(shape));
    assert_error(forward(rope, &[2, 3, 16]), "the table turns 32 elements, but a head has 16");
    assert_error(forward(rope, &[2, 3, 40]), "must be multiples of 16");
    assert_error(forward(rope, &[2, 3, 528]), "the limit is 512");
    assert_error(forward(rope, &[2, 1, 32]), "query_heads is 2, but out has 1 heads");
    assert_error(forward(Rope { table: &table.narrow(0, 0, 0).unwrap(), ..rope }, &[2, 3, 32]), "table is empty");
    let (heads, sums) = (zeros(&[2, 3, 32]), (&zeros(&[32]), &zeros(&[32])));
    assert_error(rope.backward(&heads, &heads, Some(sums)), "there are norm_gradients, but no norms");
}
