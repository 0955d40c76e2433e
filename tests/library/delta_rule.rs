//! The convolution and the delta rule: conventions, extremes and wrong arguments.

use approx::abs_diff_eq;
use lanefuse::internal::ops::{Convolution, DeltaGradients, DeltaHeads, DeltaRule};
use lanefuse::internal::{Random, Span, Spans};
use lanefuse::{DType, Device, Result, Tensor};

use crate::{assert_error, devices, filled, floats, tensor};

const HEADS: DeltaHeads = DeltaHeads { key_heads: 2, value_heads: 4, key_dim: 16, value_dim: 16 };

/// `qkv`, `gates`, `a_log` and `dt_bias`.
type Inputs = [Vec<f32>; 4];

fn zeros(tokens: usize) -> Inputs {
    [tokens * HEADS.channels(), tokens * 8, 4, 4].map(|count| vec![0.0; count])
}

fn upload(device: &Device, inputs: &Inputs) -> [Tensor; 4] {
    let tokens = inputs[1].len() / 8;
    let shapes: [&[usize]; 4] = [&[tokens, HEADS.channels()], &[tokens, 8], &[4], &[4]];
    [0, 1, 2, 3].map(|index| tensor(device, DType::F32, shapes[index], &inputs[index]))
}

fn rule<'a>([qkv, gates, a_log, dt_bias]: &'a [Tensor; 4], spans: &'a Spans) -> DeltaRule<'a> {
    DeltaRule { heads: HEADS, qkv, gates, a_log, dt_bias, spans }
}

fn forward(device: &Device, inputs: &Inputs, span: Span, memory: Option<&Tensor>) -> Result<Vec<f32>> {
    let out = filled(device, DType::F32, &[inputs[1].len() / 8, 64], f32::NAN);
    rule(&upload(device, inputs), &Spans::new(device, &[span])?).forward(memory, &out)?;
    Ok(floats(&out))
}

fn resuming(tokens: usize) -> Span {
    Span { tokens, state: Some(0), resumes: true, kept: tokens }
}

#[test]
fn zero_input_decays_the_state_by_the_rate_times_ln_2() {
    for (device, tokens) in devices().flat_map(|device| [(device.clone(), 1), (device, 40)]) {
        let (mut inputs, memory) = (zeros(tokens), filled(&device, DType::F32, &[1, 4, 256], 1.0));
        // GGUF's `ssm_a` is -0.04.
        inputs[2].fill(0.04f32.ln());
        assert_eq!(forward(&device, &inputs, resuming(tokens), Some(&memory)).unwrap(), vec![0.0; tokens * 64]);
        for left in floats(&memory) {
            assert!(abs_diff_eq!(left.powf(1.0 / tokens as f32), 0.9727, epsilon = 5e-5), "{left} on {device}");
        }
    }
}

#[test]
fn neighbouring_value_heads_share_a_key_head() {
    for device in devices() {
        // The first key head's query is its key, and the second one's the opposite. Half of each value is written.
        let mut inputs = zeros(1);
        inputs[0].fill(8.0);
        inputs[0][16..32].fill(-8.0);
        let memory = filled(&device, DType::F32, &[1, 4, 256], 0.0);
        for (span, memory) in [(Span::whole(1), None), (resuming(1), Some(&memory))] {
            let out = forward(&device, &inputs, span, memory).unwrap();
            let heads: Vec<_> = out.iter().step_by(16).map(|out| (out * 1e4).round() / 1e4).collect();
            assert_eq!(heads, [1.0, 1.0, -1.0, -1.0], "on {}", device.name());
        }
    }
}

fn drawn(tokens: usize, random: &mut Random) -> Inputs {
    zeros(tokens).map(|values| values.iter().map(|_| random.normal() as f32).collect())
}

fn backward(device: &Device, inputs: &Inputs, of_out: &[f32]) -> Inputs {
    let tokens = of_out.len() / 64;
    let (gradients, spans) = (upload(device, &zeros(tokens)), Spans::new(device, &[Span::whole(tokens)]).unwrap());
    let [qkv, gates, a_log, dt_bias] = &gradients;
    let of_out = tensor(device, DType::F32, &[tokens, 64], of_out);
    let places = DeltaGradients { qkv, gates, weights: Some((a_log, dt_bias)) };
    rule(&upload(device, inputs), &spans).backward(&of_out, places).unwrap();
    gradients.each_ref().map(floats)
}

/// The references are derived like the kernels, so this is what shows that they are derivatives at all.
#[test]
fn gradients_are_the_slopes_of_the_forward_pass() {
    let (device, mut random, tokens, step) = (Device::cpu(), Random::new(1), 40, 0.01);
    let (inputs, directions) = (drawn(tokens, &mut random), drawn(tokens, &mut random));
    let of_out: Vec<_> = (0..tokens * 64).map(|_| random.normal() as f32).collect();
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>();
    for (which, gradient) in backward(&device, &inputs, &of_out).iter().enumerate() {
        let loss = |step: f32| {
            let mut moved = inputs.clone();
            moved[which].iter_mut().zip(&directions[which]).for_each(|(value, direction)| *value += step * direction);
            dot(&forward(&device, &moved, Span::whole(tokens), None).unwrap(), &of_out)
        };
        let (slope, found) = ((loss(step) - loss(-step)) / f64::from(2.0 * step), dot(gradient, &directions[which]));
        assert!(abs_diff_eq!(found / slope, 1.0, epsilon = 0.005), "input {which}: {found}, but the slope is {slope}");
    }
}

#[test]
fn saturated_gates_and_keys_of_zero_stay_finite() {
    let mut inputs = drawn(40, &mut Random::new(2));
    inputs[1].iter_mut().for_each(|gate| *gate *= 1e4);
    inputs[0][5 * HEADS.channels()..][..64].fill(0.0);
    for device in devices() {
        let out = forward(&device, &inputs, Span::whole(40), None).unwrap();
        let gradients = backward(&device, &inputs, &out);
        assert!(gradients.iter().flatten().chain(&out).all(|value| value.is_finite()), "on {}", device.name());
    }
}

#[test]
fn wrong_spans_are_refused() {
    let device = Device::cpu();
    let spans = |spans: &[Span]| Spans::new(&device, spans);
    assert_error(spans(&[resuming(1), resuming(2)]), "two spans have state 0");
    assert_error(spans(&[Span { kept: 3, ..resuming(2) }]), "span 0 keeps 3 tokens, but has 2");
    assert_error(spans(&[Span { kept: 0, ..resuming(257) }]), "not kept is 257, and the limit is 256");
    assert_error(spans(&[Span { state: None, ..resuming(2) }]), "span 0 resumes, but has no state");
    assert_error(spans(&[Span::whole(1), Span::whole(usize::MAX)]), "the number of tokens");

    let memory = filled(&device, DType::F32, &[1, 4, 256], 0.0);
    let run = |span, memory| forward(&device, &zeros(2), span, memory);
    assert_error(run(resuming(2), None), "a span has a state, but there is no memory");
    assert_error(run(Span { state: Some(1), ..resuming(2) }, Some(&memory)), "has state 1, but memory has 1 rows");
    assert_error(run(Span::whole(3), None), "qkv has 2 tokens, but the spans have 3");
}

#[test]
fn wrong_shapes_are_refused() {
    assert_error(DeltaHeads { key_heads: 3, ..HEADS }.check(), "4 value heads cannot share 3 key heads");
    assert_error(DeltaHeads { key_heads: 0, ..HEADS }.check(), "cannot share 0 key heads");
    assert_error(DeltaHeads { key_dim: 24, ..HEADS }.check(), "a key's size must be a positive multiple of 16");
    assert_error(DeltaHeads { value_dim: 256, ..HEADS }.check(), "a value's size is 256, and the limit is 128");

    let device = Device::cpu();
    let [x, out, weight, wide] = [[2, 8], [2, 8], [8, 4], [8, 5]].map(|shape| filled(&device, DType::F32, &shape, 1.0));
    let convolution = Convolution { x: &x, weight: &weight, spans: &Spans::new(&device, &[resuming(2)]).unwrap() };
    assert_error(Convolution { weight: &wide, ..convolution }.forward(None, &out), "width is 5, and the limit is 4");
    let history = filled(&device, DType::F32, &[1, 2, 8], 0.0);
    assert_error(convolution.forward(Some(&history), &out), "history must have shape [1, 3, 8]");
    assert_error(convolution.forward(None, &x), "out is written, but overlaps x");
    assert_error(convolution.backward(&x, &out, None), "only whole sequences have a backward pass");
}

#[test]
fn no_tokens_are_no_work() {
    for device in devices() {
        assert!(forward(&device, &zeros(0), Span::whole(0), None).unwrap().is_empty());
        assert_eq!(backward(&device, &zeros(0), &[]), zeros(0));
    }
}
