use lanefuse::{DType, Device, Draw, Sample, Sampling, Tensor};

use crate::{assert_error, devices};

/// The draws at `count` evenly spaced uniform numbers.
fn draws(device: &Device, logits: &[f32], settings: &Sampling, count: usize) -> Vec<u32> {
    let at = |row| Draw::new(*settings, (row as f32 + 0.5) / count as f32);
    run(device, logits, &Vec::from_iter((0..count).map(at)))
}

fn run(device: &Device, logits: &[f32], draws: &[Draw]) -> Vec<u32> {
    let logits = Tensor::from_slice(device, &[draws.len(), logits.len()], &logits.repeat(draws.len())).unwrap();
    let tokens = Tensor::empty(device, DType::U32, &[draws.len()]).unwrap();
    Sample::new(&logits, draws).run(&tokens).unwrap();
    tokens.to_vec().unwrap()
}

#[test]
fn the_filters_apply_in_llama_cpps_order() {
    let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
    for device in devices() {
        let counts = |settings: Sampling, count| {
            let tokens = draws(&device, &logits, &settings, count);
            [0, 1, 2, 3].map(|token| tokens.iter().filter(|&&drawn| drawn == token).count())
        };
        assert_eq!(counts(Sampling::unfiltered(), 10), [1, 4, 2, 3], "{device}");
        assert_eq!(counts(Sampling::unfiltered().temperature(0.5), 30), [1, 16, 4, 9], "{device}");
        assert_eq!(counts(Sampling::unfiltered().top_p(0.75), 9), [0, 4, 2, 3], "{device}");
        // Top-p sees what top-k left, but neither min-p nor the temperature.
        assert_eq!(counts(Sampling::unfiltered().top_k(3).top_p(0.75), 7), [0, 4, 0, 3], "{device}");
        assert_eq!(counts(Sampling::unfiltered().top_p(0.5).min_p(0.6), 7), [0, 4, 0, 3], "{device}");
        let cold = Sampling::unfiltered().top_p(0.5).min_p(0.6).temperature(0.5);
        assert_eq!(counts(cold, 25), [0, 16, 0, 9], "{device}");
        assert_eq!(counts(Sampling::unfiltered().min_p(2.0), 3), [0, 3, 0, 0], "{device}");
        assert_eq!(draws(&device, &[f32::INFINITY; 4], &Sampling::unfiltered().min_p(2.0), 3), [0; 3], "{device}");
    }
}

#[test]
fn penalties_follow_the_sign_and_the_count() {
    for device in devices() {
        let choice = |logits: [f32; 2], settings: Sampling| {
            run(&device, &logits, &[Draw::new(settings, 0.5).recent([0, u32::MAX, 0])])[0]
        };
        let repeat = || Sampling::greedy().repeat_penalty(2.0);
        assert_eq!([1.9, 2.1].map(|other| choice([4.0, other], repeat())), [0, 1], "{device}");
        assert_eq!([-2.1, -1.9].map(|other| choice([-1.0, other], repeat())), [0, 1], "{device}");
        let both = || Sampling::greedy().frequency_penalty(1.0).presence_penalty(0.5);
        assert_eq!([1.4, 1.6].map(|other| choice([4.0, other], both())), [0, 1], "{device}");
    }
}

#[test]
fn lower_ids_come_first_among_equals() {
    let mut logits = vec![0.0; 300_000];
    for device in devices() {
        logits[0] = -0.0;
        assert_eq!(draws(&device, &logits, &Sampling::greedy(), 1), [0], "{device}");
        assert_eq!(draws(&device, &logits, &Sampling::unfiltered().top_k(1000), 2), [250, 750], "{device}");
        assert_eq!(draws(&device, &logits, &Sampling::unfiltered().top_p(0.5), 1), [75_000], "{device}");
    }
}

/// The best tokens all fall to a few threads, whose maxima then say little about the top k.
#[test]
fn top_k_does_not_depend_on_where_the_best_tokens_lie() {
    let logits: Vec<_> = (0..20_000).map(|token| f32::from(token % 256 < 8)).collect();
    for device in devices() {
        let tokens = draws(&device, &logits, &Sampling::unfiltered().top_k(10), 10);
        assert_eq!(tokens, [0, 1, 2, 3, 4, 5, 6, 7, 256, 257], "{device}");
    }
}

#[test]
fn logits_that_are_not_finite_give_a_real_token() {
    let tiny = Sampling::unfiltered().temperature(1e-44);
    for device in devices() {
        for settings in [Sampling::greedy(), Sampling::unfiltered(), Sampling::default(), tiny] {
            for value in [f32::NAN, -f32::NAN, f32::NEG_INFINITY, f32::INFINITY] {
                assert!(draws(&device, &[value; 300], &settings, 2).iter().all(|&token| token < 300), "{device}");
            }
            assert_eq!(draws(&device, &[f32::NAN, f32::NEG_INFINITY, -1e30], &settings, 2), [2, 2], "{device}");
            assert_eq!(draws(&device, &[f32::NAN, f32::INFINITY, 5.0], &settings, 2), [1, 1], "{device}");
        }
        assert_eq!(draws(&device, &[1.0], &Sampling::greedy(), 0), [0u32; 0]);
    }
}

#[test]
fn wrong_arguments_are_named() {
    let device = Device::cpu();
    let logits = Tensor::zeros(&device, DType::F32, &[1, 5]).unwrap();
    let tokens = Tensor::zeros(&device, DType::U32, &[1]).unwrap();
    let sample = |logits: &Tensor, draws: &[Draw]| Sample::new(logits, draws).run(&tokens);
    let with = |settings| sample(&logits, &[Draw::new(settings, 0.5)]);
    let one = [Draw::new(Sampling::greedy(), 0.5)];
    assert_error(sample(&logits, &[]), "1 rows of logits need as many draws, but there are 0");
    assert_error(sample(&logits.narrow(1, 0, 0).unwrap(), &one), "the vocabulary is empty");
    assert_error(sample(&logits.to_dtype(DType::F16).unwrap(), &one), "logits must be f32");
    assert_error(sample(&logits, &[Draw::new(Sampling::greedy(), 1.0)]), "uniform must lie in [0, 1), but is 1");
    assert_error(with(Sampling::greedy().top_p(f32::NAN)), "top_p must be finite");
    assert_error(with(Sampling::greedy().repeat_penalty(0.0)), "repeat_penalty must be positive");
}
