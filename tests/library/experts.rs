//! What the router and the experts promise beyond their references.

use lanefuse::internal::{ExpertInput, MappedExperts, Random, Router, Routing, UploadRing, dry_twin, pin_variant};
use lanefuse::{DType, Device, Matmul, QuantMatrix, QuantType, Tensor};

use crate::{assert_error, devices, filled, floats, tensor};

const TWO_OF_FOUR: Router = Router { experts: 4, chosen: 2, normalise: true, shared: false };

fn route(device: &Device, router: Router, logits: &[f32]) -> Routing {
    router.route(&tensor(device, DType::F32, &[logits.len() / router.logits(), router.logits()], logits)).unwrap()
}

/// Each token's weight for each of up to eight experts, by way of dense experts that answer with their own column.
fn weights(device: &Device, router: Router, logits: &[f32]) -> Vec<Vec<f32>> {
    let (routing, tokens) = (route(device, router, logits), logits.len() / router.logits());
    let answers: Vec<_> = (0..router.experts * 8).map(|at| f32::from(at / 8 == at % 8)).collect();
    let experts = tensor(device, DType::F32, &[router.experts, 1, 8], &answers);
    let [ones, rows] = [1, 8].map(|width| filled(device, DType::F32, &[tokens * router.chosen, width], 1.0));
    routing.assignment().grouped(Matmul::new(&ones, &experts)).run(&rows).unwrap();
    let out = filled(device, DType::F32, &[tokens, 8], f32::NAN);
    routing.combine(&rows, None, None, &out).unwrap();
    floats(&out).chunks(8).map(|row| row[..router.experts].into()).collect()
}

#[test]
fn ties_go_to_the_lower_expert_and_odd_logits_still_choose_two() {
    let (nan, infinity) = (f32::NAN, f32::INFINITY);
    let tokens = [
        ([1.0, 3.0, 3.0, 3.0], [0.0, 0.5, 0.5, 0.0]),
        ([-0.0, -0.0, 0.0, 0.0], [0.5, 0.5, 0.0, 0.0]),
        ([nan, -9.0, nan, -9.0], [0.0, 0.5, 0.0, 0.5]),
        ([nan, -infinity, nan, nan], [0.5, 0.5, 0.0, 0.0]),
        ([0.0, 1e30, infinity, -infinity], [0.0, 0.0, 1.0, 0.0]),
    ];
    for device in devices() {
        let found = weights(&device, TWO_OF_FOUR, tokens.map(|(logits, _)| logits).as_flattened());
        assert_eq!(found, tokens.map(|(_, weights)| weights), "{device}");
    }
}

#[test]
fn a_dense_expert_that_every_token_chooses_gets_all_its_rows() {
    // More rows than one band of the matmul's tiles, and fewer than all.
    for device in devices().take(2) {
        let router = Router { chosen: 3, normalise: false, ..TWO_OF_FOUR };
        assert_eq!(weights(&device, router, &[0.0; 4 * 1030]), [[0.25, 0.25, 0.25, 0.0]; 1030], "{device}");
    }
}

/// Every 16-bit piece is a small f16, wherever the type keeps its scales.
fn blocks(quant: QuantType, weights: usize, random: &mut Random) -> Vec<u8> {
    let byte = |at: usize| if at.is_multiple_of(2) { random.bits() as u8 } else { random.bits() as u8 & 0x87 | 0x08 };
    (0..weights / quant.block_elements() * quant.block_bytes()).map(byte).collect()
}

#[test]
fn one_variant_gives_a_token_the_same_bits_alone_in_a_prompt_and_streamed() {
    let mut random = Random::new(3);
    let [logits, inputs] = [4, 512].map(|width| Vec::from_iter((0..12 * width).map(|_| random.normal() as f32)));
    for (device, quant) in
        devices().skip(1).zip([QuantType::IQ4_NL, QuantType::Q4_K, QuantType::Q5_K, QuantType::IQ3_S])
    {
        let blocks = blocks(quant, 4 * 8 * 512, &mut random);
        let resident = QuantMatrix::new(&device, quant, 4 * 8, 512, &blocks).unwrap();
        let ring = UploadRing::for_experts(&device, 1, 8 * 512).unwrap();
        let mapped = MappedExperts::new(&ring, quant, [4, 8, 512], Some(Box::new(blocks))).unwrap();
        let first_token = |tokens: usize, streamed: bool| {
            let routing = route(&device, TWO_OF_FOUR, &logits[..4 * tokens]);
            let input = tensor(&device, DType::F32, &[tokens, 512], &inputs[..512 * tokens]);
            let [rows, out] = [2 * tokens, tokens].map(|rows| filled(&device, DType::F32, &[rows, 8], f32::NAN));
            match streamed {
                true => mapped.apply(routing.assignment(), ExpertInput::Tokens(&input), &rows).unwrap(),
                false => resident.apply_experts(routing.assignment(), ExpertInput::Tokens(&input), &rows).unwrap(),
            }
            routing.combine(&rows, None, None, &out).unwrap();
            floats(&out)[..8].to_vec()
        };
        // The tables would choose by the number of tokens.
        for variant in ["vector", "tile_16"] {
            pin_variant(&device, Some(variant));
            assert_eq!(first_token(1, false), first_token(12, false), "{quant} on {device} with {variant}");
            assert_eq!(first_token(1, false), first_token(12, true), "{quant} on {device} with {variant}");
        }
    }
}

#[test]
fn a_real_layer_streams_through_a_bounded_buffer_that_a_dry_twin_counts() {
    let twin = dry_twin(&Device::open("sim:gfx1031").unwrap());
    let router = Router { experts: 256, chosen: 8, ..TWO_OF_FOUR };
    let empty = |shape: [usize; 2]| Tensor::empty(&twin, DType::F32, &shape).unwrap();
    let (routing, input, out) = (router.route(&empty([1024, 256])).unwrap(), empty([1024, 2048]), empty([8192, 512]));
    let before = twin.memory_use().peak;
    let ring = UploadRing::for_experts(&twin, 256, 512 * 2048).unwrap();
    let mapped = MappedExperts::new(&ring, QuantType::IQ4_NL, [256, 512, 2048], None).unwrap();
    mapped.apply(routing.assignment(), ExpertInput::Tokens(&input), &out).unwrap();
    let mebibytes = (twin.memory_use().peak - before) >> 20;
    assert!((192..=216).contains(&mebibytes), "{mebibytes} MiB");
}

#[test]
fn no_tokens_are_no_work() {
    for device in devices() {
        let (routing, empty) =
            (route(&device, TWO_OF_FOUR, &[]), |width| filled(&device, DType::F32, &[0, width], 0.0));
        let matrix = QuantMatrix::empty(&device, QuantType::Q8_0, 4 * 8, 32).unwrap();
        matrix.apply_experts(routing.assignment(), ExpertInput::Tokens(&empty(32)), &empty(8)).unwrap();
        matrix.apply_experts_transposed(routing.assignment(), &empty(8), None, &empty(32)).unwrap();
        routing.combine(&empty(8), None, None, &empty(8)).unwrap();
        routing.combine_backward(&empty(8), &empty(8), None, &empty(4)).unwrap();
        assert_eq!(routing.assignment().rows(), 0);
    }
}

#[test]
fn wrong_arguments_are_named() {
    let device = Device::cpu();
    let zeros = |shape: [usize; 2]| filled(&device, DType::F32, &shape, 0.0);
    let with = |chosen, experts| Router { chosen, experts, ..TWO_OF_FOUR }.route(&zeros([3, experts]));
    assert_error(with(5, 4), "a token cannot choose 5 of 4 experts");
    assert_error(with(33, 40), "chooses is 33, and the limit is 32");
    assert_error(TWO_OF_FOUR.route(&zeros([3, 5])), "logits must have shape [3, 4]");

    let routing = with(2, 4).unwrap();
    assert_error(routing.combine(&zeros([5, 8]), None, None, &zeros([3, 8])), "rows must have shape [6, 8]");
    assert_error(routing.combine(&zeros([6, 8]), Some(&zeros([3, 8])), None, &zeros([3, 8])), "lacks a shared expert");

    let (assignment, input, out) = (routing.assignment(), zeros([3, 32]), zeros([6, 2]));
    let matrix = |rows| QuantMatrix::empty(&device, QuantType::Q8_0, rows, 32).unwrap();
    assert_error(matrix(9).apply_experts(assignment, ExpertInput::Tokens(&input), &out), "shared among 4 experts");
    assert_error(matrix(8).apply_experts(assignment, ExpertInput::Rows(&input), &out), "input must have shape [6, 32]");

    let ring = UploadRing::for_experts(&device, 4, 2 * 32).unwrap();
    let mapped = |shape, bytes| MappedExperts::new(&ring, QuantType::Q8_0, shape, Some(Box::new(vec![0; bytes])));
    assert_error(mapped([4, 2, 32], 271), "take 272 bytes, not 271");
    assert_error(mapped([1, 9, 32], 306), "an expert's size in bytes is 306, and the limit is 272");
    let three = mapped([3, 2, 32], 204).unwrap();
    assert_error(three.apply(assignment, ExpertInput::Tokens(&input), &out), "is to 4 experts, but there are 3");
}
