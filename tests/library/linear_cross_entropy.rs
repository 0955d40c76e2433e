use lanefuse::{DType, Device, LinearCrossEntropy, QuantMatrix, QuantType, Tensor};

use crate::{assert_error, assert_near, devices, filled, floats, ids, tensor, wavy};

const TARGETS: [u32; 5] = [2, LinearCrossEntropy::IGNORE, 0, -100i32 as u32, 6];

/// The losses, and the gradients of the hidden states and of the weight, for a vocabulary of 7.
fn by_definition(hidden: &[f32], weight: &[f32], scales: &[f32]) -> [Vec<f32>; 3] {
    let width = weight.len() / 7;
    let [mut losses, mut of_hidden, mut of_weight] = [5, hidden.len(), weight.len()].map(|len| vec![0.0; len]);
    for (row, input) in hidden.chunks(width).enumerate().filter(|(row, _)| TARGETS[*row] < 7) {
        let logit = |weights: &[f32]| weights.iter().zip(input).map(|(a, b)| a * b).sum::<f32>();
        let terms = Vec::from_iter(weight.chunks(width).map(|weights| logit(weights).exp()));
        let (total, target) = (terms.iter().sum::<f32>(), TARGETS[row] as usize);
        losses[row] = (total / terms[target]).ln();
        for at in 0..weight.len() {
            let of_logit = (terms[at / width] / total - f32::from(at / width == target)) * scales[row];
            of_hidden[row * width + at % width] += of_logit * weight[at];
            of_weight[at] += of_logit * input[at % width];
        }
    }
    [losses, of_hidden, of_weight]
}

#[test]
fn the_passes_apart_and_together_follow_the_definition_in_any_chunks() {
    let (inputs, weights, scales) = (wavy(5 * 3, 1), wavy(7 * 3, 2), [0.5, 9.0, -1.0, f32::NAN, 2.0]);
    let [expected, of_hidden, of_weight] = by_definition(&inputs, &weights, &scales);
    for device in devices() {
        let new = |shape: &[usize], values: &[f32]| tensor(&device, DType::F32, shape, values);
        let (weight, targets) = (new(&[7, 3], &weights), ids(&device, &TARGETS));
        let strided_scales = new(&[5, 2], scales.map(|scale| [scale, 7.0]).as_flattened()).select(1, 0).unwrap();
        for chunk in [1, 2, usize::MAX] {
            let hidden = new(&[5, 3], &inputs);
            let head = LinearCrossEntropy::new(&hidden, &weight, &targets).chunk_rows(chunk);
            let (losses, hidden_gradient) = (new(&[5], &[7.0; 5]), new(&[5, 3], &[7.0; 15]));
            let weight_gradient = new(&[7, 3], &[0.0; 21]);
            head.run(&losses).unwrap();
            head.backward(&strided_scales, &hidden_gradient, Some(&weight_gradient)).unwrap();
            assert_near(&floats(&losses), &expected);
            assert_near(&floats(&hidden_gradient), &of_hidden);
            assert_near(&floats(&weight_gradient), &of_weight);

            let again = new(&[5], &[7.0; 5]);
            head.forward_and_backward(&again, &strided_scales, &hidden, Some(&weight_gradient)).unwrap();
            assert_eq!([floats(&again), floats(&hidden)], [floats(&losses), floats(&hidden_gradient)], "{device}");
            assert_near(&floats(&weight_gradient), &Vec::from_iter(of_weight.iter().map(|once| 2.0 * once)));
        }
    }
}

#[test]
fn a_quantised_head_follows_the_definition() {
    // Each row of both is a whole number of 128ths with a largest of 127, which 8 bits hold exactly.
    let codes = |rows: usize, seed| {
        let code = |(at, value): (usize, f32)| if at % 32 == 0 { 127 } else { (value * 60.0) as i8 };
        Vec::from_iter(wavy(rows * 32, seed).into_iter().enumerate().map(code))
    };
    let values = |codes: &[i8]| Vec::from_iter(codes.iter().map(|&code| f32::from(code) / 128.0));
    let (inputs, weights) = (values(&codes(5, 1)), codes(7, 2));
    let block = |codes: &[i8]| [vec![0x00, 0x20], codes.iter().map(|code| code.cast_unsigned()).collect()].concat();
    let blocks = Vec::from_iter(weights.chunks(32).flat_map(block));
    let [expected, of_hidden, _] = by_definition(&inputs, &values(&weights), &[1.0; 5]);
    for device in devices() {
        let weight = QuantMatrix::new(&device, QuantType::Q8_0, 7, 32, &blocks).unwrap();
        let (hidden, targets) = (tensor(&device, DType::F32, &[5, 32], &inputs), ids(&device, &TARGETS));
        let [losses, ones] = [(); 2].map(|()| filled(&device, DType::F32, &[5], 1.0));
        let head = LinearCrossEntropy::quantised(&hidden, &weight, &targets).chunk_rows(3);
        head.forward_and_backward(&losses, &ones, &hidden, None).unwrap();
        assert_near(&floats(&losses), &expected);
        assert_near(&floats(&hidden), &of_hidden);
    }
}

#[test]
fn only_a_chunk_of_logits_exists() {
    let device = Device::cpu();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&device, dtype, shape).unwrap();
    let (hidden, weight) = (zeros(DType::F32, &[1024, 8]), zeros(DType::F32, &[32_768, 8]));
    let (targets, scales) = (zeros(DType::U32, &[1024]), zeros(DType::F32, &[1024]));
    LinearCrossEntropy::new(&hidden, &weight, &targets).chunk_rows(64).backward(&scales, &hidden, None).unwrap();
    // A chunk is several of the allocator's segments, and a sixteenth of all logits.
    let (peak, chunk) = (device.memory_use().peak, 64 * 32_768 * 4);
    assert!((chunk..2 * chunk).contains(&peak), "{peak}");
}

#[test]
fn any_axis_may_be_empty() {
    for device in devices() {
        for ([rows, width, vocabulary], loss) in [([0, 8, 4], 0.0), ([2, 8, 0], 0.0), ([2, 0, 4], 4f32.ln())] {
            let ones = |shape: &[usize]| filled(&device, DType::F32, shape, 1.0);
            let (hidden, losses, targets) = (ones(&[rows, width]), ones(&[rows]), ids(&device, &vec![0; rows]));
            let [weight, of_weight] = [(); 2].map(|()| ones(&[vocabulary, width]));
            let head = LinearCrossEntropy::new(&hidden, &weight, &targets);
            head.forward_and_backward(&losses, &ones(&[rows]), &hidden, Some(&of_weight)).unwrap();
            assert_near(&floats(&losses), &vec![loss; rows]);
            assert_eq!([floats(&hidden), floats(&of_weight)], [vec![0.0; rows * width], floats(&weight)], "{device}");
        }
    }
}

#[test]
fn wrong_arguments_are_named_and_change_nothing() {
    let device = Device::cpu();
    let ones = |shape: &[usize]| filled(&device, DType::F32, shape, 1.0);
    let (hidden, weight, targets, losses) = (ones(&[2, 8]), ones(&[4, 8]), ids(&device, &[0, 1]), ones(&[2]));
    let run = |weight: &Tensor, targets: &Tensor| LinearCrossEntropy::new(&hidden, weight, targets).run(&losses);
    assert_error(run(&ones(&[8, 4]), &targets), "the rows of hidden are 8 wide, but those of weight are 4");
    assert_error(run(&ones(&[8]), &targets), "weight must have 2 axes");
    assert_error(run(&weight.to_dtype(DType::F16).unwrap(), &targets), "weight must be f32, but is f16");
    assert_error(run(&weight, &ones(&[2])), "linear_cross_entropy: targets must be u32");
    assert_error(run(&weight, &ids(&Device::cpu(), &[0, 1])), "targets is on cpu");
    let head = LinearCrossEntropy::new(&hidden, &weight, &targets);
    assert_error(head.run(&ones(&[3])), "losses must have shape [2]");
    assert_error(head.chunk_rows(0).run(&losses), "chunk_rows must be at least 1");
    assert_error(head.soft_cap(-1.0).run(&losses), "soft_cap must be finite and positive");
    let both = |scales: &Tensor, of_hidden: &Tensor, of_weight| {
        head.forward_and_backward(&losses, scales, of_hidden, of_weight)
    };
    assert_error(both(&ones(&[]), &hidden, None), "loss_gradients must have shape [2]");
    assert_error(both(&losses, &hidden, None), "losses is written, but overlaps loss_gradients");
    assert_error(both(&ones(&[2]), &ones(&[8, 2]).t().unwrap(), None), "hidden_gradient must have stride 1");
    assert_error(both(&ones(&[2]), &hidden, Some(&weight)), "weight_gradient is written, but overlaps weight");
    assert_error(both(&ones(&[2]), &hidden, Some(&ones(&[5, 8]))), "weight_gradient must have shape [4, 8]");
    assert_eq!([floats(&losses), floats(&hidden)].concat(), [1.0; 18]);
}
