use lanefuse::internal::{Sampling, sample};
use lanefuse::{DType, Device, Tensor};

use crate::{assert_error, devices};

fn unfiltered() -> Sampling {
    Sampling { top_k: 0, top_p: 1.0, min_p: 0.0, temperature: 1.0, ..Sampling::default() }
}

fn greedy() -> Sampling {
    Sampling { temperature: 0.0, ..Sampling::default() }
}

/// The draws at `count` evenly spaced uniform numbers.
fn draws(device: &Device, logits: &[f32], settings: &Sampling, count: usize) -> Vec<u32> {
    let at = |row| Sampling { uniform: (row as f32 + 0.5) / count as f32, ..settings.clone() };
    let logits = Tensor::from_slice(device, &[count, logits.len()], &logits.repeat(count)).unwrap();
    let tokens = Tensor::empty(device, DType::U32, &[count]).unwrap();
    sample(&logits, &(0..count).map(at).collect::<Vec<_>>(), &tokens).unwrap();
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
        assert_eq!(counts(unfiltered(), 10), [1, 4, 2, 3], "{device}");
        assert_eq!(counts(Sampling { temperature: 0.5, ..unfiltered() }, 30), [1, 16, 4, 9], "{device}");
        assert_eq!(counts(Sampling { top_p: 0.75, ..unfiltered() }, 9), [0, 4, 2, 3], "{device}");
        // Top-p sees what top-k left, but neither min-p nor the temperature.
        assert_eq!(counts(Sampling { top_k: 3, top_p: 0.75, ..unfiltered() }, 7), [0, 4, 0, 3], "{device}");
        assert_eq!(counts(Sampling { top_p: 0.5, min_p: 0.6, ..unfiltered() }, 7), [0, 4, 0, 3], "{device}");
        let cold = Sampling { top_p: 0.5, min_p: 0.6, temperature: 0.5, ..unfiltered() };
        assert_eq!(counts(cold, 25), [0, 16, 0, 9], "{device}");
        assert_eq!(counts(Sampling { min_p: 2.0, ..unfiltered() }, 3), [0, 3, 0, 0], "{device}");
    }
}

#[test]
fn penalties_follow_the_sign_and_the_count() {
    for device in devices() {
        let choice = |logits: [f32; 2], settings: Sampling| {
            draws(&device, &logits, &Sampling { recent: vec![0, u32::MAX, 0], ..settings }, 1)[0]
        };
        let repeat = || Sampling { repeat_penalty: 2.0, ..greedy() };
        assert_eq!([1.9, 2.1].map(|other| choice([4.0, other], repeat())), [0, 1], "{device}");
        assert_eq!([-2.1, -1.9].map(|other| choice([-1.0, other], repeat())), [0, 1], "{device}");
        let both = || Sampling { frequency_penalty: 1.0, presence_penalty: 0.5, ..greedy() };
        assert_eq!([1.4, 1.6].map(|other| choice([4.0, other], both())), [0, 1], "{device}");
    }
}

#[test]
fn lower_ids_come_first_among_equals() {
    let mut logits = vec![0.0; 300_000];
    for device in devices() {
        logits[0] = -0.0;
        assert_eq!(draws(&device, &logits, &greedy(), 1), [0], "{device}");
        assert_eq!(draws(&device, &logits, &Sampling { top_k: 1000, ..unfiltered() }, 2), [250, 750], "{device}");
        assert_eq!(draws(&device, &logits, &Sampling { top_p: 0.5, ..unfiltered() }, 1), [75_000], "{device}");
    }
}

/// The best tokens all fall to a few threads, whose maxima then say little about the top k.
#[test]
fn top_k_does_not_depend_on_where_the_best_tokens_lie() {
    let logits: Vec<_> = (0..20_000).map(|token| f32::from(token % 256 < 8)).collect();
    for device in devices() {
        let tokens = draws(&device, &logits, &Sampling { top_k: 10, ..unfiltered() }, 10);
        assert_eq!(tokens, [0, 1, 2, 3, 4, 5, 6, 7, 256, 257], "{device}");
    }
}

#[test]
fn logits_that_are_not_finite_give_a_real_token() {
    let tiny = Sampling { temperature: 1e-44, ..unfiltered() };
    for device in devices() {
        for settings in [greedy(), unfiltered(), Sampling::default(), tiny.clone()] {
            for value in [f32::NAN, -f32::NAN, f32::NEG_INFINITY, f32::INFINITY] {
                assert!(draws(&device, &[value; 300], &settings, 2).iter().all(|&token| token < 300), "{device}");
            }
            assert_eq!(draws(&device, &[f32::NAN, f32::NEG_INFINITY, -1e30], &settings, 2), [2, 2], "{device}");
            assert_eq!(draws(&device, &[f32::NAN, f32::INFINITY, 5.0], &settings, 2), [1, 1], "{device}");
        }
        assert_eq!(draws(&device, &[1.0], &greedy(), 0), [0u32; 0]);
    }
}

#[test]
fn wrong_arguments_are_named() {
    let device = Device::cpu();
    let logits = Tensor::zeros(&device, DType::F32, &[1, 5]).unwrap();
    let tokens = Tensor::zeros(&device, DType::U32, &[1]).unwrap();
    let with = |settings| sample(&logits, &[settings], &tokens);
    assert_error(sample(&logits, &[], &tokens), "1 rows of logits need as many settings, but there are 0");
    assert_error(sample(&logits.narrow(1, 0, 0).unwrap(), &[greedy()], &tokens), "the vocabulary is empty");
    assert_error(sample(&logits.to_dtype(DType::F16).unwrap(), &[greedy()], &tokens), "logits must be f32");
    assert_error(with(Sampling { uniform: 1.0, ..greedy() }), "uniform must lie in [0, 1), but is 1");
    assert_error(with(Sampling { top_p: f32::NAN, ..greedy() }), "top_p must be finite");
    assert_error(with(Sampling { repeat_penalty: 0.0, ..greedy() }), "repeat_penalty must be positive");
}
