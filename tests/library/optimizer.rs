use approx::{abs_diff_eq, assert_abs_diff_eq};
use lanefuse::DType::{BF16, F16, F32};
use lanefuse::internal::{Random, dry_twin};
use lanefuse::{Adafactor, AdamW, Algorithm, DType, Device, GradientNorm, Optimizer, Parameter, Tensor};

use crate::{assert_error, devices, filled, floats, tensor};

fn algorithms() -> [Algorithm; 3] {
    [AdamW::new().into(), AdamW::new().eight_bit(true).into(), Adafactor::new().into()]
}

fn normal(random: &mut Random, count: usize) -> Vec<f32> {
    (0..count).map(|_| random.normal() as f32).collect()
}

fn bytes(tensor: &Tensor) -> Vec<u8> {
    let mut bytes = vec![0; tensor.len() * tensor.dtype().size()];
    tensor.read_bytes(&mut bytes).unwrap();
    bytes
}

fn state_bytes(optimizer: &Optimizer) -> Vec<Vec<u8>> {
    optimizer.state().iter().map(|(_, tensor)| bytes(tensor)).collect()
}

/// The mean of 4,096 bf16 weights that start at 1, after 1,000 steps' worth of this rate. A simulator takes them in 100
/// steps, each still far below what rounding to the nearest would keep.
fn mean_after_small_steps(device: &Device, options: AdamW, gradient: f32, rate: f32, decay: f32) -> f32 {
    let [weight, gradient] = [1.0, gradient].map(|value| filled(device, BF16, &[4096], value));
    let mut optimizer = Optimizer::new(&[Parameter::new(&weight, &gradient).weight_decay(decay)], options).unwrap();
    let steps = if device.target().is_some() { 100 } else { 1000 };
    (0..steps).for_each(|_| optimizer.step(rate * 1000.0 / steps as f32, None).unwrap());
    floats(&weight).iter().sum::<f32>() / 4096.0
}

#[test]
fn updates_too_small_for_bf16_add_up() {
    for device in devices() {
        for options in [AdamW::new(), AdamW::new().eight_bit(true)] {
            let mean = mean_after_small_steps(&device, options, 1.0, 5e-5, 0.0);
            assert!(abs_diff_eq!(mean, 0.95, epsilon = 2e-3), "{mean} with {options:?} on {device}");
        }
    }
}

#[test]
fn decay_too_small_for_bf16_adds_up() {
    for device in devices() {
        let mean = mean_after_small_steps(&device, AdamW::new(), 0.0, 1e-3, 0.1);
        assert!(abs_diff_eq!(mean, 0.9048, epsilon = 1e-3), "{mean} on {device}");
    }
}

#[test]
fn adafactor_factors_by_rows_and_columns() {
    for device in devices() {
        let (weight, gradient) = (filled(&device, F32, &[2, 2], 0.0), tensor(&device, F32, &[2, 2], &[1., 2., 3., 4.]));
        Optimizer::new(&[Parameter::new(&weight, &gradient)], Adafactor::new()).unwrap().step(0.5, None).unwrap();
        for (found, expected) in floats(&weight).into_iter().zip([0.774597, 1.095445, 1.03923, 0.979796]) {
            assert!(abs_diff_eq!(found, -0.5 * expected, epsilon = 1e-6), "{found} on {device}");
        }
    }
}

/// LoRA's first step has a matrix of zero gradients, and an embedding has rows of them.
#[test]
fn a_zero_gradient_moves_nothing() {
    for device in devices() {
        for (algorithm, other) in algorithms().into_iter().flat_map(|algorithm| [(algorithm, 0.0), (algorithm, 1e6)]) {
            let weight = filled(&device, BF16, &[2, 2], 1.0);
            let parameters = [Parameter::new(&weight, &tensor(&device, BF16, &[2, 2], &[0., 0., 0., other]))];
            Optimizer::new(&parameters, algorithm).unwrap().step(0.5, None).unwrap();
            let expected = [1., 1., 1., if other == 0.0 { 1.0 } else { 0.5 }];
            assert_eq!(floats(&weight), expected, "{algorithm:?} on {device}");
        }
    }
}

#[test]
fn a_norm_that_is_not_finite_changes_nothing() {
    for device in devices() {
        for (algorithm, max_norm) in algorithms().into_iter().zip([1.0, 0.0, f32::INFINITY]) {
            let [weight, gradient] = [1.0, 0.5].map(|value| filled(&device, BF16, &[4, 16], value));
            let parameters = [Parameter::new(&weight, &gradient).weight_decay(0.1)];
            let mut optimizer = Optimizer::new(&parameters, algorithm).unwrap();
            let norm = GradientNorm::new(&parameters, max_norm).unwrap();
            norm.update().unwrap();
            optimizer.step(0.1, Some(&norm)).unwrap();
            assert_abs_diff_eq!(norm.value().unwrap(), 4.0, epsilon = 1e-5);
            assert!(floats(&weight).iter().all(|weight| (weight - 0.89).abs() < 0.005));

            let before = (bytes(&weight), state_bytes(&optimizer));
            for bad in [f32::NAN, f32::INFINITY, 1e30] {
                gradient.select(0, 2).unwrap().copy_from(&filled(&device, F32, &[16], bad)).unwrap();
                norm.update().unwrap();
                optimizer.step(0.1, Some(&norm)).unwrap();
                assert!(!norm.value().unwrap().is_finite());
                assert_eq!((bytes(&weight), state_bytes(&optimizer)), before, "{bad} with {algorithm:?} on {device}");
            }
        }
    }
}

#[test]
fn without_a_norm_a_nan_reaches_the_weight() {
    for device in devices() {
        for algorithm in algorithms() {
            // Adding noise to this one would carry into the sign.
            let gradient = Tensor::from_slice(&device, &[8], &[lanefuse::bf16::from_bits(0x7fff); 8]).unwrap();
            let weight = filled(&device, BF16, &[8], 1.0);
            Optimizer::new(&[Parameter::new(&weight, &gradient)], algorithm).unwrap().step(0.1, None).unwrap();
            assert!(floats(&weight).iter().all(|weight| weight.is_nan()), "{algorithm:?} on {device}");
        }
    }
}

#[test]
fn a_resumed_run_gives_the_same_bits_and_another_seed_does_not() {
    let values = normal(&mut Random::new(1), 600);
    for device in devices() {
        for algorithm in algorithms() {
            let run = |seed, resumes: bool| {
                let [weight, gradient] =
                    [0, 300].map(|start| tensor(&device, BF16, &[20, 15], &values[start..][..300]));
                let new = || Optimizer::new(&[Parameter::new(&weight, &gradient)], algorithm).unwrap().seed(seed);
                let mut optimizer = new();
                (0..2).for_each(|_| optimizer.step(1e-3, None).unwrap());
                if resumes {
                    let (saved, steps) = (state_bytes(&optimizer), optimizer.steps());
                    optimizer = new();
                    optimizer.set_steps(steps);
                    optimizer.state().iter().zip(saved).for_each(|((_, to), bytes)| to.write_bytes(&bytes).unwrap());
                }
                optimizer.step(1e-3, None).unwrap();
                (bytes(&weight), state_bytes(&optimizer))
            };
            let straight = run(1, false);
            assert_eq!(straight, run(1, true), "{algorithm:?} on {device}");
            assert_ne!(straight.0, run(2, false).0);
        }
    }
}

#[test]
fn an_outlier_leaves_its_neighbours_a_second_moment() {
    let gradients: Vec<_> = (0..64).map(|at| 1e6 * 0.5f32.powi(at)).collect();
    for device in devices() {
        let parameter = Parameter::new(&filled(&device, F32, &[64], 0.0), &tensor(&device, F32, &[64], &gradients));
        let mut optimizer = Optimizer::new(&[parameter], AdamW::new().eight_bit(true)).unwrap();
        optimizer.step(1e-3, None).unwrap();
        let (_, codes) = optimizer.state().into_iter().find(|(name, _)| name == "second_moment.codes").unwrap();
        assert!(bytes(&codes).iter().all(|&code| code > 0), "{device}");
    }
}

/// The loss after each of 200 steps of least squares. The features' scales span a factor of 100, and both they and the
/// labels' noise have Student's tails, so a block of state holds gradients of very different sizes.
fn regression_losses(options: AdamW) -> Vec<f32> {
    const FEATURES: usize = 256;
    const BATCH: usize = 32;
    let (device, mut random) = (Device::cpu(), Random::new(5));
    let scales: Vec<_> = (0..FEATURES).map(|_| 100f32.powf(-random.uniform() as f32)).collect();
    let truth = normal(&mut random, FEATURES);
    let mut heavy = || (random.normal() / ((0..3).map(|_| random.normal().powi(2)).sum::<f64>() / 3.0).sqrt()) as f32;
    let [weight, gradient] = [0.0; 2].map(|value| filled(&device, F32, &[FEATURES], value));
    let mut optimizer = Optimizer::new(&[Parameter::new(&weight, &gradient)], options).unwrap();
    let errors = || -> Vec<f32> { floats(&weight).iter().zip(&truth).map(|(found, truth)| found - truth).collect() };
    let step = |_| {
        let (mut sums, before) = (vec![0.0; FEATURES], errors());
        for _ in 0..BATCH {
            let sample: Vec<_> = scales.iter().map(|scale| scale * heavy()).collect();
            let residual = sample.iter().zip(&before).map(|(x, error)| x * error).sum::<f32>() + heavy();
            sums.iter_mut().zip(sample).for_each(|(sum, x)| *sum += residual * x / BATCH as f32);
        }
        gradient.copy_from(&tensor(&device, F32, &[FEATURES], &sums)).unwrap();
        optimizer.step(0.02, None).unwrap();
        // The expected squared residual, in units of the noise's variance.
        1.0 + errors().iter().zip(&scales).map(|(error, scale)| (error * scale).powi(2)).sum::<f32>()
    };
    (0..200).map(step).collect()
}

#[test]
fn eight_bits_keep_the_loss_within_two_percent() {
    let [full, eight] = [false, true].map(|eight_bit| regression_losses(AdamW::new().eight_bit(eight_bit)));
    assert!(full[199] < full[0] / 10.0, "the loss only went from {} to {}", full[0], full[199]);
    let worst = full.iter().zip(&eight).map(|(full, eight)| (eight / full - 1.0).abs()).fold(0.0, f32::max);
    assert!(worst < 0.02, "the losses differ by {worst}");
}

#[test]
fn a_dry_device_counts_state_and_little_else() {
    let device = dry_twin(&Device::open("sim:gfx1151").unwrap());
    let [weights, gradients] = [0; 2].map(|_| Tensor::empty(&device, BF16, &[1000, 2048, 2560]).unwrap());
    let parameter = |index| Parameter::new(&weights.select(0, index).unwrap(), &gradients.select(0, index).unwrap());
    let parameters: Vec<_> = (0..1000).map(parameter).collect();
    let before = device.memory_use().in_use;
    // The peak only rises, so the smallest state goes first.
    for (algorithm, per_weight) in algorithms().into_iter().zip([4.0, 2.03125, 0.0035]).rev() {
        let mut optimizer = Optimizer::new(&parameters, algorithm).unwrap();
        let norm = GradientNorm::new(&parameters, 1.0).unwrap();
        norm.update().unwrap();
        optimizer.step(1e-3, Some(&norm)).unwrap();
        let found = (device.memory_use().peak - before) as f64 / weights.len() as f64;
        assert!((per_weight..per_weight + 0.002).contains(&found), "{algorithm:?} takes {found} bytes a weight");
    }
}

#[test]
fn empty_parameters_are_left_out() {
    for device in devices() {
        let empty = Tensor::empty(&device, F32, &[3, 0]).unwrap();
        let parameters = [Parameter::new(&empty, &empty)];
        let norm = GradientNorm::new(&parameters, 1.0).unwrap();
        norm.update().unwrap();
        assert_eq!(norm.value().unwrap(), 0.0);
        for algorithm in algorithms() {
            let mut optimizer = Optimizer::new(&parameters, algorithm).unwrap();
            optimizer.step(1.0, Some(&norm)).unwrap();
            assert!(optimizer.state().is_empty());
        }
    }
}

#[test]
fn overlapping_weights_are_refused() {
    let buffer = Tensor::zeros(&Device::cpu(), F32, &[100]).unwrap();
    let new = |spans: &[(usize, usize, usize)]| {
        let view = |start, length| buffer.narrow(0, start, length).unwrap();
        let parameter =
            |&(weight, gradient, length): &_| Parameter::new(&view(weight, length), &view(gradient, length));
        Optimizer::new(&spans.iter().map(parameter).collect::<Vec<_>>(), AdamW::new())
    };
    new(&[(0, 50, 10), (10, 50, 10), (20, 30, 10)]).unwrap();
    assert_error(new(&[(0, 0, 10)]), "the gradient of parameter 0 overlaps the weight of parameter 0");
    assert_error(new(&[(0, 50, 10), (9, 60, 10)]), "the weight of parameter 1 overlaps the weight of parameter 0");
    let behind_a_shorter_gradient = [(0, 50, 30), (30, 52, 2), (79, 90, 2)];
    assert_error(new(&behind_a_shorter_gradient), "the weight of parameter 2 overlaps the gradient of parameter 0");
}

#[test]
fn wrong_arguments_are_named() {
    let device = Device::cpu();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&device, dtype, shape).unwrap();
    let pair = |dtype| Parameter::new(&zeros(dtype, &[2, 2]), &zeros(dtype, &[2, 2]));
    let second = |parameter| Optimizer::new(&[pair(BF16), parameter], AdamW::new());
    let weight = zeros(F32, &[2, 2]);
    let elsewhere = [0; 2].map(|_| Tensor::zeros(&Device::cpu(), F32, &[2, 2]).unwrap());

    assert_error(Optimizer::new(&[], AdamW::new()), "at least one parameter");
    assert_error(second(pair(F16)), "the weight of parameter 1 is f16, which has too little range");
    assert_error(second(pair(DType::U8)), "must be bf16 or f32, but is u8");
    assert_error(second(Parameter::new(&weight, &zeros(BF16, &[2, 2]))), "gradient of parameter 1 must be f32");
    assert_error(second(Parameter::new(&weight, &zeros(F32, &[4]))), "must have shape [2, 2], but has [4]");
    assert_error(second(Parameter::new(&weight, &zeros(F32, &[2, 2]).t().unwrap())), "must be contiguous");
    assert_error(second(Parameter::new(&weight, &elsewhere[0])), "which was opened separately");
    assert_error(second(pair(F32).weight_decay(f32::NAN)), "the weight decay of parameter 1 must be finite");
    assert_error(Optimizer::new(&[pair(F32)], AdamW::new().betas(0.9, 1.0)), "less than 1, but are [0.9, 1.0]");
    assert_error(Optimizer::new(&[pair(F32)], AdamW::new().epsilon(0.0)), "epsilon must be");
    assert_error(GradientNorm::new(&[pair(F32)], f32::NAN), "max_norm must be 0 or more");

    let mut optimizer = second(pair(F32)).unwrap();
    let norm = GradientNorm::new(&[Parameter::new(&elsewhere[1], &elsewhere[1])], 1.0).unwrap();
    assert_error(optimizer.step(-1.0, None), "the learning rate must be finite and not negative");
    assert_error(optimizer.step(1.0, Some(&norm)), "the gradient norm is on cpu, but the op runs on cpu");
    assert_eq!(optimizer.steps(), 0);
}

fn zero_state(device: &Device, algorithm: Algorithm, weight: &Tensor) -> Vec<Tensor> {
    let layout = algorithm.state_layout(weight.dtype(), weight.shape());
    layout.iter().map(|part| Tensor::zeros(device, part.dtype, &[part.len]).unwrap()).collect()
}

/// The middle parameter leaves its state to the optimiser in the second run too.
#[test]
fn state_in_the_callers_tensors_gives_the_same_bits() {
    for (device, algorithm) in devices().flat_map(|device| algorithms().map(|algorithm| (device.clone(), algorithm))) {
        let train = |callers: &[usize]| {
            let mut random = Random::new(3);
            let mut draw =
                |dtype, shape: &[usize]| tensor(&device, dtype, shape, &normal(&mut random, shape.iter().product()));
            let specs = [(BF16, &[5, 24][..]), (F32, &[3, 7]), (F32, &[70]), (F32, &[0, 4])];
            let pairs = specs.map(|(dtype, shape)| [draw(dtype, shape), draw(dtype, shape)]);
            let states = pairs.each_ref().map(|[weight, _]| zero_state(&device, algorithm, weight));
            let parameter = |index: usize| {
                let plain = Parameter::new(&pairs[index][0], &pairs[index][1]);
                if callers.contains(&index) { plain.state(&states[index]) } else { plain }
            };
            let mut optimizer = Optimizer::new(&[0, 1, 2, 3].map(parameter), algorithm).unwrap();
            (0..3).for_each(|_| optimizer.step(0.1, None).unwrap());
            let is_used = |index: &usize| bytes(&states[*index][1]).iter().any(|&byte| byte != 0);
            assert_eq!(Vec::from_iter((0..3).filter(is_used)), callers[..callers.len().min(2)]);
            pairs.map(|[weight, _]| bytes(&weight))
        };
        assert_eq!(train(&[]), train(&[0, 2, 3]), "{algorithm:?} on {device}");
    }
}

#[test]
fn wrong_state_and_options_are_named() {
    let (device, algorithm) = (Device::cpu(), Algorithm::from(AdamW::new()));
    let [weight, gradient] = [(); 2].map(|()| filled(&device, F32, &[64], 1.0));
    let with = |state: &[Tensor]| Optimizer::new(&[Parameter::new(&weight, &gradient).state(state)], algorithm);
    let good = filled(&device, F32, &[64], 0.0);
    for (second, wanted) in [
        (filled(&device, F32, &[63], 0.0), "second_moment.f32 of parameter 0 must have shape [64]"),
        (filled(&device, BF16, &[64], 0.0), "must be f32"),
        (filled(&Device::cpu(), F32, &[64], 0.0), "not on its weight's device"),
        (filled(&device, F32, &[65], 0.0).narrow(0, 1, 64).unwrap(), "multiple of 16 bytes"),
        (good.clone(), "the state of parameter 0 overlaps the state of parameter 0"),
        (gradient.clone(), "the state of parameter 0 overlaps the gradient"),
        (weight.clone(), "the state of parameter 0 overlaps the weight"),
    ] {
        assert_error(with(&[good.clone(), second]), wanted);
    }
    assert_error(with(&[good]), "must be 2 tensors, but is 1");
    for (options, wanted) in [
        (Adafactor::new().decay_rate(0.1), "decay rate"),
        (Adafactor::new().clip_threshold(f32::NAN), "clip threshold"),
        (Adafactor::new().relative_step(-1.0), "least_rms"),
    ] {
        assert_error(Optimizer::new(&[Parameter::new(&weight, &gradient)], options), wanted);
    }
}
