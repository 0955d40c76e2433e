//! Small inputs that are known to break attention kernels.

use lanefuse::{Attention, DType, Device, Sequences, Tensor};

use crate::{assert_error, devices_on_each_path, filled, floats, tensor};

fn attend(attention: Attention, like: &Tensor) -> Vec<f32> {
    let out = filled(like.device(), like.dtype(), like.shape(), f32::NAN);
    attention.run(&out).unwrap();
    floats(&out)
}

/// The output, and the gradients of queries, keys and values when the output's is all ones.
fn with_gradients(attention: Attention, inputs: [&Tensor; 3]) -> [Vec<f32>; 4] {
    let like = |tensor: &Tensor, value| filled(tensor.device(), tensor.dtype(), tensor.shape(), value);
    let (out, gradients) = (like(inputs[0], f32::NAN), inputs.map(|input| like(input, f32::NAN)));
    let log_sums = Tensor::empty(out.device(), DType::F32, &[out.shape()[1], out.shape()[0]]).unwrap();
    attention.forward(&out, &log_sums).unwrap();
    attention.backward(&out, &log_sums, &like(&out, 1.0), gradients.each_ref()).unwrap();
    [&out, &gradients[0], &gradients[1], &gradients[2]].map(floats)
}

/// Each token's one head holds one value throughout.
fn rows(device: &Device, dtype: DType, size: usize, values: &[f32]) -> Tensor {
    tensor(
        device,
        dtype,
        &[values.len(), 1, size],
        &values.iter().flat_map(|&value| vec![value; size]).collect::<Vec<_>>(),
    )
}

#[test]
fn a_head_of_512_runs_on_rdna2() {
    let device = Device::open("sim:gfx1031").unwrap();
    let queries = filled(&device, DType::F16, &[3, 16, 512], 0.5);
    let values = rows(&device, DType::F16, 512, &(0..70u8).map(f32::from).collect::<Vec<_>>());
    let keys = filled(&device, DType::F16, &[70, 1, 512], 0.25);
    let means: Vec<_> = [33.5, 34.0, 34.5].into_iter().flat_map(|mean| [mean; 16 * 512]).collect();
    assert_eq!(attend(Attention::new(&queries, &keys, &values).causal(true), &queries), means);
}

#[test]
fn scores_past_the_range_of_f16_are_fine() {
    for device in devices_on_each_path() {
        let [queries, keys, values] =
            [&[32.0][..], &[32.0, 32.0], &[1.0, 3.0]].map(|of| rows(&device, DType::F16, 128, of));
        assert_eq!(attend(Attention::new(&queries, &keys, &values), &queries), [2.0; 128], "{device}");
    }
}

#[test]
fn a_sum_of_values_past_the_range_of_f16_is_fine() {
    for device in devices_on_each_path() {
        let [queries, keys, values] =
            [&[1.0][..], &[1.0; 4096], &[100.0; 4096]].map(|of| rows(&device, DType::F16, 64, of));
        assert_eq!(attend(Attention::new(&queries, &keys, &values), &queries), [100.0; 64], "{device}");
    }
}

#[test]
fn one_key_at_a_huge_score_gives_its_value() {
    for device in devices_on_each_path() {
        for key in [47_000.0, -31_000.0] {
            let [queries, keys, values] = [53_000.0, key, 7.0].map(|of| rows(&device, DType::BF16, 128, &[of]));
            let results = with_gradients(Attention::new(&queries, &keys, &values), [&queries, &keys, &values]);
            assert_eq!(results, [7.0, 0.0, 0.0, 1.0].map(|value| vec![value; 128]), "{device}");
        }
    }
}

/// The second key's score is far above the first 70, so everything summed until then has to be scaled away.
#[test]
fn a_late_maximum_takes_over() {
    for device in devices_on_each_path() {
        let [queries, keys, values] =
            [vec![1.0], [vec![-9.0; 70], vec![9.0]].concat(), [vec![5.0; 70], vec![-2.0]].concat()]
                .map(|of| rows(&device, DType::F16, 64, &of));
        assert_eq!(attend(Attention::new(&queries, &keys, &values), &queries), [-2.0; 64], "{device}");
    }
}

#[test]
fn a_query_that_sees_nothing_gives_zeros() {
    for device in devices_on_each_path() {
        let (queries, keys) = (rows(&device, DType::BF16, 32, &[1.0; 3]), rows(&device, DType::BF16, 32, &[2.0]));
        let [out, of_queries, _, of_values] =
            with_gradients(Attention::new(&queries, &keys, &keys).causal(true), [&queries, &keys, &keys]);
        assert_eq!(out, [[0.0; 32], [0.0; 32], [2.0; 32]].concat(), "{device}");
        assert_eq!((of_queries, of_values), (vec![0.0; 96], vec![1.0; 32]), "{device}");
    }
}

#[test]
fn nans_in_a_neighbouring_sequence_do_not_leak() {
    for device in devices_on_each_path() {
        let tokens = rows(&device, DType::BF16, 64, &[[f32::NAN; 5], [1.0; 5], [f32::NAN; 5]].concat());
        let sequences = Sequences::new(&device, &[5, 5, 5]).unwrap();
        let results = with_gradients(Attention::new(&tokens, &tokens, &tokens).sequences(&sequences), [&tokens; 3]);
        assert_eq!(results[0][320..640], [1.0; 320], "{device}");
        assert!(results.iter().all(|result| result[320..640].iter().all(|value| value.is_finite())), "{device}");
        assert!(results[0][0].is_nan(), "{device} hides a NaN");
    }
}

/// With one key, the log sum is the capped score itself.
#[test]
fn the_soft_cap_does_not_overflow() {
    for device in devices_on_each_path() {
        let (queries, key) =
            (rows(&device, DType::F16, 8, &[-1125.0, 0.0, 1125.0]), rows(&device, DType::F16, 8, &[1.0]));
        let (out, log_sums) = (filled(&device, DType::F16, &[3, 1, 8], 0.0), filled(&device, DType::F32, &[1, 3], 1.0));
        Attention::new(&queries, &key, &key).scale(1.0).soft_cap(30.0).forward(&out, &log_sums).unwrap();
        assert_eq!(floats(&log_sums), [-30.0, 0.0, 30.0].map(|score| score * std::f32::consts::LOG2_E), "{device}");
    }
}

#[test]
fn wrong_arguments_are_named() {
    let device = Device::cpu();
    let zeros = |shape: &[usize]| Tensor::zeros(&device, DType::F16, shape).unwrap();
    let (queries, keys, out) = (zeros(&[4, 6, 64]), zeros(&[4, 2, 64]), zeros(&[4, 6, 64]));
    let attention = Attention::new(&queries, &keys, &keys);
    assert_error(Attention::new(&queries, &keys, &queries).run(&out), "values must have shape [4, 2, 64]");
    assert_error(Attention::new(&queries, &zeros(&[4, 4, 64]), &zeros(&[4, 4, 64])).run(&out), "among 4 key heads");
    assert_error(attention.window(0).run(&out), "at least one key");
    assert_error(attention.soft_cap(-1.0).run(&out), "finite and positive");
    assert_error(attention.run(&queries), "out is written, but overlaps queries");
    assert_error(
        attention.sequences(&Sequences::new(&device, &[2, 3]).unwrap()).run(&out),
        "hold [5, 5] queries and keys",
    );
    assert_error(attention.sinks(&zeros(&[6])).run(&out), "sinks must be f32");
    assert_error(attention.sinks(&filled(&device, DType::F32, &[2], 0.0)).run(&out), "sinks must have shape [6]");
    let (log_sums, of_sinks) = (filled(&device, DType::F32, &[6, 4], 0.0), filled(&device, DType::F32, &[6], 0.0));
    let gradients = [&zeros(&[4, 6, 64]), &zeros(&[4, 2, 64]), &zeros(&[4, 2, 64]), &of_sinks];
    assert_error(attention.backward_with_sinks(&out, &log_sums, &out, gradients), "there are no sinks");
    let offsets = |count| Tensor::zeros(&device, DType::U32, &[count]).unwrap();
    assert_error(Sequences::from_offsets(&offsets(3), &offsets(2), 4, 4), "the keys' offsets must have shape [3]");
    assert_error(Sequences::from_offsets(&offsets(0), &offsets(0), 4, 4), "but are empty");
    let wide = zeros(&[1, 1, 520]);
    assert_error(Attention::new(&wide, &wide, &wide).run(&zeros(&[1, 1, 520])), "a multiple of 8 up to 512");
}

fn from_offsets(device: &Device, offsets: &[u32], longest: usize) -> Sequences {
    let offsets = Tensor::from_slice(device, &[offsets.len()], offsets).unwrap();
    Sequences::from_offsets(&offsets, &offsets, longest, longest).unwrap()
}

#[test]
fn tokens_outside_the_offsets_are_padding() {
    for device in devices_on_each_path() {
        let zeros = filled(&device, DType::F16, &[5, 1, 8], 0.0);
        let values = rows(&device, DType::F16, 8, &[f32::NAN, 1., 3., 8., f32::NAN]);
        for (offsets, out, of_values) in
            [(&[1, 3, 3, 4][..], [0., 2., 2., 8., 0.], [0., 1., 1., 1., 0.]), (&[77], [0.; 5], [0.; 5])]
        {
            let sequences = from_offsets(&device, offsets, usize::MAX);
            let found = with_gradients(Attention::new(&zeros, &zeros, &values).sequences(&sequences), [&zeros; 3]);
            let expected = [out, [0.; 5], [0.; 5], of_values].map(|tokens| tokens.map(|value| [value; 8]).concat());
            assert_eq!(found, expected, "{offsets:?} on {device}");
        }
    }
}

#[test]
fn wrong_offsets_give_an_error_on_the_cpu_and_nans_on_a_gpu() {
    for device in devices_on_each_path() {
        let ones = filled(&device, DType::F16, &[4, 1, 8], 1.0);
        for (offsets, longest, wanted) in [
            ([0, 3, 2], 4, "sequence 1 has the queries from 3 to 2, but offsets must not fall"),
            ([0, 2, 5], 4, "but there are only 4"),
            ([0, 2, u32::MAX], usize::MAX, "but there are only 4"),
            ([0, 1, 4], 2, "the given maximum is 2"),
        ] {
            let sequences = from_offsets(&device, &offsets, longest);
            let attention = Attention::new(&ones, &ones, &ones).sequences(&sequences);
            if device.target().is_none() {
                assert_error(attention.run(&filled(&device, DType::F16, &[4, 1, 8], 0.0)), wanted);
                continue;
            }
            let [out, of_queries, of_keys, of_values] = [(); 4].map(|()| filled(&device, DType::F16, &[4, 1, 8], 0.0));
            let log_sums = filled(&device, DType::F32, &[1, 4], 0.0);
            attention.forward(&out, &log_sums).unwrap();
            attention.backward(&out, &log_sums, &ones, [&of_queries, &of_keys, &of_values]).unwrap();
            for result in [&out, &log_sums, &of_queries, &of_keys, &of_values] {
                assert!(floats(result).iter().all(|value| value.is_nan()), "{offsets:?} on {device}");
            }
        }
    }
}

#[test]
fn a_sink_of_any_size_is_fine() {
    for device in devices_on_each_path() {
        let ones = filled(&device, DType::F16, &[1, 1, 8], 1.0);
        for (sink, expected) in [(f32::NEG_INFINITY, 1.0), (-1e30, 1.0), (1e30, 0.0)] {
            let sinks = filled(&device, DType::F32, &[1], sink);
            let out = attend(Attention::new(&ones, &ones, &ones).sinks(&sinks), &ones);
            assert_eq!(out, [expected; 8], "{sink} on {device}");
        }
    }
}
