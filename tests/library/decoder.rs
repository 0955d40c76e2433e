//! The decoder's small ops, where a comparison on random inputs would not notice a fault.

use approx::abs_diff_eq;
use lanefuse::internal::ops::*;
use lanefuse::{Activation, DType, Device, Embedding, GatedActivation, RmsNorm, Rope, Tensor};

use crate::{assert_error, assert_near, devices, filled, floats, ids, tensor};

/// In bf16, 256 + 1 is 256.
#[test]
fn long_sums_are_rounded_once() {
    for device in devices() {
        let (ones, table) = (filled(&device, DType::BF16, &[1020, 8], 1.0), filled(&device, DType::BF16, &[2, 8], 4.0));
        Embedding::new(&table, &Tensor::from_slice(&device, &[1020], &[1u32; 1020]).unwrap())
            .backward(&ones, &table)
            .unwrap();
        assert_eq!(floats(&table), [[4.0; 8], [1024.0; 8]].concat(), "{device}");
        column_sum(&ones, &table.select(0, 0).unwrap()).unwrap();
        assert_eq!(floats(&table), [1024.0; 16], "{device}");
    }
}

#[test]
fn a_norm_of_f16_does_not_overflow() {
    for device in devices() {
        let x = tensor(&device, DType::F16, &[2, 8], &[[60_000.0; 8], [0.0; 8]].concat());
        RmsNorm::new(&x, &filled(&device, DType::F16, &[8], 2.0), 1e-6).run(&x).unwrap();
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
        let rope = Rope::new(&table, &positions);
        let x = tensor(&device, DType::BF16, &[1, 1, 32], &numbered);
        rope.run(&x, &x).unwrap();
        assert_eq!(floats(&x), [&negated, &numbered[..8], &numbered[16..]].concat(), "{device}");
        rope.backward(&x, &x).unwrap();
        assert_eq!(floats(&x), numbered, "{device}");
    }
}

#[test]
fn a_table_holds_cosines_and_then_sines() {
    let table = floats(&Rope::table(&Device::cpu(), 3, 4, 100.0).unwrap());
    let row = |position: f32| [position.cos(), (position / 10.0).cos(), position.sin(), (position / 10.0).sin()];
    assert_near(&table, [0.0, 1.0, 2.0].map(row).as_flattened());
}

#[test]
fn ids_and_positions_past_their_tables_touch_nothing_else() {
    for device in devices() {
        let (far, ones) =
            (ids(&device, &[2, 1 << 31, u32::MAX]), |shape: &[usize]| filled(&device, DType::F32, shape, 1.0));
        let (table, rows, table_gradient) = (ones(&[2, 16]), ones(&[3, 16]), ones(&[2, 16]));
        Embedding::new(&table, &far).backward(&rows, &table_gradient).unwrap();
        Embedding::new(&table, &far).run(&rows).unwrap();
        assert_eq!([floats(&table_gradient), floats(&rows)], [vec![1.0; 32], vec![0.0; 48]], "{device}");

        let (table, heads) = (Rope::table(&device, 2, 16, 100.0).unwrap(), ones(&[3, 1, 16]));
        let turned = |positions: &Tensor| {
            let out = ones(heads.shape());
            Rope::new(&table, positions).run(&heads, &out).unwrap();
            floats(&out)
        };
        assert_eq!(turned(&far), turned(&ids(&device, &[1; 3])), "{device}");
    }
}

#[test]
fn activations_saturate() {
    for device in devices() {
        for kind in [Activation::Silu, Activation::GeluTanh] {
            let gates = tensor(&device, DType::F32, &[1, 8], &[-1e30, -200.0, 200.0, 1e30].repeat(2));
            let [ups, out, of_gates, of_ups] = [(); 4].map(|()| filled(&device, DType::F32, &[1, 8], 1.0));
            GatedActivation::new(kind, &gates, &ups).backward(&out, [&of_gates, &of_ups]).unwrap();
            assert_eq!(floats(&of_gates)[..4], [0.0, 0.0, 1.0, 1.0], "{device}");
            GatedActivation::new(kind, &gates, &ups).run(&out).unwrap();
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
            let (table, norm) = (ones(&[2, width]), RmsNorm::new(&x, &weight, 1e-6));
            let indices = Tensor::zeros(&device, DType::U32, &[rows]).unwrap();
            Embedding::new(&table, &indices).run(&out).unwrap();
            Embedding::new(&table, &indices).backward(&x, &table).unwrap();
            norm.run(&out).unwrap();
            norm.backward(&out, &gradient, Some(&sums)).unwrap();
            GatedActivation::new(Activation::Silu, &x, &out).run(&out).unwrap();
            GatedActivation::new(Activation::Silu, &x, &gradient).backward(&out, [&x, &gradient]).unwrap();
            scale(&x, 2.0, None, &out).unwrap();
            column_sum(&x, &sums).unwrap();
            dropout(&x, 0.5, 0, 0, true, &out).unwrap();
            fill_normal(&out, 1.0, 0).unwrap();
            if rows == 0 {
                let (angles, heads) = (filled(&device, DType::F32, &[1, 16], 1.0), ones(&[0, 2, 16]));
                let norms = Some((&weight, &weight));
                let rope = NormedRope {
                    table: &angles,
                    positions: &indices,
                    query_heads: 1,
                    norms,
                    norm_offset: 0.0,
                    eps: 1e-6,
                };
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
    assert_error(Embedding::new(&x, &zeros(&[2])).run(&out), "embedding: ids must be u32, but is f16");
    assert_error(
        Embedding::new(&out, &indices).backward(&zeros(&[3, 16]), &out),
        "out_gradient must have shape [2, 16]",
    );
    assert_error(
        Embedding::new(&x, &indices).backward(&out, &zeros(&[5, 16])),
        "table_gradient must have shape [2, 16]",
    );
    assert_error(Embedding::new(&x, &ids(&Device::cpu(), &[0, 1])).run(&out), "ids is on cpu");
    let norm = RmsNorm::new(&x, &weight, 0.0);
    assert_error(RmsNorm::new(&x, &zeros(&[8]), 0.0).run(&out), "weight must have shape [16]");
    assert_error(RmsNorm::new(&x, &weight, -1.0).run(&out), "eps must be finite and not negative");
    assert_error(norm.weight_offset(f32::NAN).run(&out), "offset must be finite");
    assert_error(norm.run(&out.to_dtype(DType::F32).unwrap()), "out must be f16, but is f32");
    assert_error(norm.backward(&out, &out, None), "overlaps out_gradient");
    assert_error(GatedActivation::new(Activation::Silu, &x, &zeros(&[2, 32])).run(&out), "ups must have shape [2, 16]");
    assert_error(soft_cap(&x, 30.0), "logits must be f32");
    assert_error(dropout(&x, 1.0, 0, 0, false, &out), "probability must be at least 0 and below 1");
    assert_error(fill_normal(&x.t().unwrap(), 1.0, 0), "out must be contiguous");

    let table = Tensor::zeros(&device, DType::F32, &[4, 32]).unwrap();
    let rope =
        NormedRope { table: &table, positions: &indices, query_heads: 2, norms: None, norm_offset: 0.0, eps: 0.0 };
    let forward = |rope: NormedRope, shape| rope.forward(&zeros(shape), &zeros(shape));
    assert_error(forward(rope, &[2, 3, 16]), "the table turns 32 elements, but a head has 16");
    assert_error(forward(rope, &[2, 3, 40]), "must be multiples of 16");
    assert_error(forward(rope, &[2, 3, 528]), "the limit is 512");
    assert_error(forward(rope, &[2, 1, 32]), "query_heads is 2, but out has 1 heads");
    assert_error(forward(NormedRope { table: &table.narrow(0, 0, 0).unwrap(), ..rope }, &[2, 3, 32]), "table is empty");
    let (heads, sums) = (zeros(&[2, 3, 32]), (&zeros(&[32]), &zeros(&[32])));
    assert_error(rope.backward(&heads, &heads, Some(sums)), "there are norm_gradients, but no norms");
    assert_error(
        Rope::new(&table, &indices).backward(&zeros(&[2, 4, 32]), &heads),
        "out_gradient must have shape [2, 3, 32]",
    );
    assert_error(Rope::new(&table, &x).run(&heads, &heads), "positions must have shape [2]");
    assert_error(Rope::table(&device, 4, 32, 0.0), "theta must be finite and positive");
    assert_error(Rope::table(&device, 4, 33, 100.0), "come in pairs");
    assert_error(Rope::table_from_frequencies(&device, 4, &[f32::NAN; 8]), "the frequencies must be finite");
}
