//! Quantised matrices.

use lanefuse::internal::ops::RmsNormLayer;
use lanefuse::internal::{MAX_MATVEC_ROWS, NormedInput, Random, dry_twin, pin_variant};
use lanefuse::{DType, Device, Embedding, KernelPath, QuantMatmul, QuantMatrix, QuantType, Tensor, f16};

use crate::{assert_error, devices, devices_on_each_path, filled, floats, tensor};

/// From gguf-py 0.19: each type's name, number, and weights and bytes in a block, and then the `digest` of what
/// `gguf.quants.dequantize` makes of `random_blocks` for 64 x 512 weights.
const GGUF_PY: [(&str, u32, usize, usize, u64); 20] = [
    ("Q4_0", 2, 32, 18, 0xd4eb_70b3_cb50_c67a),
    ("Q4_1", 3, 32, 20, 0x7e8f_1580_3551_76e8),
    ("Q5_0", 6, 32, 22, 0x2fee_60a7_d2a1_c173),
    ("Q5_1", 7, 32, 24, 0xa5a0_a2ca_3f58_c83b),
    ("Q8_0", 8, 32, 34, 0x0e69_4c19_dc14_b4ba),
    ("Q2_K", 10, 256, 84, 0xfbf1_e8a2_6a2e_e6ab),
    ("Q3_K", 11, 256, 110, 0x846e_edd3_d80f_1b10),
    ("Q4_K", 12, 256, 144, 0x63ea_bdd5_5b96_38cd),
    ("Q5_K", 13, 256, 176, 0x032e_189b_d0d6_c5aa),
    ("Q6_K", 14, 256, 210, 0xfa04_4800_e3ab_ae94),
    ("IQ4_NL", 20, 32, 18, 0xc25a_8eac_78ef_80d5),
    ("IQ4_XS", 23, 256, 136, 0xf6c1_c4b7_f006_cbd5),
    ("IQ3_S", 21, 256, 110, 0x91fc_bac4_37d9_16a3),
    ("IQ3_XXS", 18, 256, 98, 0x8e22_a522_d538_a3cf),
    ("MXFP4", 39, 32, 17, 0x5983_9eae_dbc6_5585),
    ("IQ2_XXS", 16, 256, 66, 0xdc13_cdc7_de4b_4de7),
    ("IQ2_XS", 17, 256, 74, 0x72f1_7370_681e_9b67),
    ("IQ2_S", 22, 256, 82, 0x221b_0821_4080_e3f3),
    ("IQ1_S", 19, 256, 50, 0x4f04_c3ba_4011_d785),
    ("IQ1_M", 29, 256, 56, 0x7c06_f0c1_6740_d450),
];

/// Every bit is random, so there are subnormal, infinite and NaN scales, and every point of a grid.
fn random_blocks(quant: QuantType, weights: usize) -> Vec<u8> {
    let mut random = Random::new(quant.ggml_id().into());
    (0..weights / quant.block_elements() * quant.block_bytes()).map(|_| random.bits() as u8).collect()
}

/// Of the values' bits, with one zero and one NaN.
fn digest(values: &[f32]) -> u64 {
    let bits = values.iter().map(|value| if value.is_nan() { u32::MAX } else { (value + 0.0).to_bits() });
    bits.fold(0, |digest, bits| Random::new(digest ^ u64::from(bits)).bits())
}

fn dequantised(matrix: &QuantMatrix) -> Vec<f32> {
    let out = Tensor::empty(matrix.device(), DType::F32, &[matrix.rows(), matrix.columns()]).unwrap();
    matrix.dequantise(0, &out).unwrap();
    floats(&out)
}

/// Rows of 32 weights, each all of one value.
fn constant_rows(device: &Device, values: &[i8]) -> QuantMatrix {
    let block = |value: &i8| f16::ONE.to_le_bytes().into_iter().chain([value.cast_unsigned(); 32]);
    let bytes: Vec<_> = values.iter().flat_map(block).collect();
    QuantMatrix::new(device, QuantType::Q8_0, values.len(), 32, &bytes).unwrap()
}

#[test]
fn each_type_dequantises_as_gguf_py_does() {
    assert_eq!(Vec::from_iter(QuantType::all().map(|quant| quant.to_string())), GGUF_PY.map(|(name, ..)| name));
    for device in devices() {
        for (name, id, elements, bytes, expected) in GGUF_PY {
            let quant = QuantType::from_ggml_id(id).unwrap();
            assert_eq!((&*quant.to_string(), quant.block_elements(), quant.block_bytes()), (name, elements, bytes));
            let matrix = QuantMatrix::new(&device, quant, 64, 512, &random_blocks(quant, 64 * 512)).unwrap();
            assert_eq!(digest(&dequantised(&matrix)), expected, "{quant} on {device}");
        }
    }
}

#[test]
fn other_type_numbers_are_not_taken_for_ours() {
    // F32, F16, Q8_1, TQ1_0, BF16, and one that ggml does not have.
    assert_eq!([0, 1, 9, 34, 30, 99].map(QuantType::from_ggml_id), [None; 6]);
}

#[test]
fn rows_can_be_written_in_any_order() {
    for quant in QuantType::all() {
        let (device, columns) = (Device::cpu(), 3 * quant.block_elements());
        let blocks = random_blocks(quant, 5 * columns);
        let pieced = QuantMatrix::empty(&device, quant, 5, columns).unwrap();
        for (row, bytes) in blocks.chunks(3 * quant.block_bytes()).enumerate().rev() {
            pieced.write_rows(row, bytes).unwrap();
        }
        let whole = QuantMatrix::new(&device, quant, 5, columns, &blocks).unwrap();
        assert_eq!(digest(&dequantised(&pieced)), digest(&dequantised(&whole)), "{quant}");
    }
}

#[test]
fn an_upload_in_several_stages_puts_each_row_in_its_place() {
    let values: Vec<_> = (0..600_000).map(|row| (row % 251) as i8).collect();
    let (device, rows) = (Device::cpu(), [0u32, 4095, 4096, 493_447, 493_448, 599_999]);
    let out = Tensor::empty(&device, DType::F32, &[6, 32]).unwrap();
    Embedding::quantised(&constant_rows(&device, &values), &Tensor::from_slice(&device, &[6], &rows).unwrap())
        .run(&out)
        .unwrap();
    assert_eq!(floats(&out), rows.map(|row| [f32::from(values[row as usize]); 32]).as_flattened());
}

#[test]
fn an_output_head_stays_quantised_and_its_products_take_no_slab() {
    let (rows, columns) = (151_936, 4096);
    for quant in QuantType::all() {
        let device = dry_twin(&Device::open("sim:gfx1151").unwrap());
        let matrix = QuantMatrix::empty(&device, quant, rows, columns).unwrap();
        let in_file = rows * columns / quant.block_elements() * quant.block_bytes();
        assert!((in_file..in_file + in_file / 20).contains(&matrix.bytes()), "{quant}");

        let [hidden, logits] = [columns, rows].map(|width| Tensor::empty(&device, DType::BF16, &[512, width]).unwrap());
        let before = device.memory_use().in_use;
        QuantMatmul::new(&hidden, &matrix).run(&logits).unwrap();
        QuantMatmul::input_gradient(&logits, &matrix).run(&hidden).unwrap();
        assert_eq!(device.memory_use().in_use, before);
        // The tile path has the input in 8 bits besides.
        device.set_path(KernelPath::Tile);
        QuantMatmul::new(&hidden, &matrix).run(&logits).unwrap();
        assert!(device.memory_use().peak - before < 8 << 20, "{quant}: {:?}", device.memory_use());
    }
}

#[test]
fn a_matvec_gives_a_row_the_same_bits_in_any_company() {
    let (rows, columns, most) = (5, 2304, MAX_MATVEC_ROWS);
    let mut random = Random::new(0);
    let mut values: Vec<_> = (0..most * columns).map(|_| random.normal() as f32).collect();
    values[columns] = f32::NAN;
    for device in devices() {
        pin_variant(&device, Some("vector"));
        let input = tensor(&device, DType::F32, &[most, columns], &values);
        for quant in QuantType::all() {
            // Without this bit, no scale is above 2.
            let blocks: Vec<_> = random_blocks(quant, rows * columns).iter().map(|byte| byte & !0x40).collect();
            let matrix = QuantMatrix::new(&device, quant, rows, columns, &blocks).unwrap();
            let results = |first, count| {
                let out = Tensor::empty(&device, DType::F32, &[count, rows]).unwrap();
                QuantMatmul::new(&input.narrow(0, first, count).unwrap(), &matrix).run(&out).unwrap();
                floats(&out)
            };
            let together = results(0, most);
            assert!(together[rows..2 * rows].iter().all(|sum| sum.is_nan()), "{quant} on {device} hides a NaN");
            for (first, count) in [(0, 1), (6, 1), (7, 3)] {
                assert_eq!(results(first, count), together[first * rows..][..count * rows], "{quant} on {device}");
            }
        }
    }
}

#[test]
fn the_tiles_of_one_path_give_a_row_the_same_bits_unless_k_is_split() {
    let (rows, columns, mut random) = (5, 256, Random::new(1));
    let mut values: Vec<_> = (0..40 * columns).map(|_| random.normal() as f32).collect();
    values[columns] = f32::NAN;
    let blocks: Vec<_> = random_blocks(QuantType::Q4_K, rows * columns).iter().map(|byte| byte & !0x40).collect();
    for device in devices_on_each_path().skip(1) {
        let matrix = QuantMatrix::new(&device, QuantType::Q4_K, rows, columns, &blocks).unwrap();
        let results = |first, count| {
            let input = tensor(&device, DType::BF16, &[count, columns], &values[first * columns..][..count * columns]);
            let out = Tensor::empty(&device, DType::F32, &[count, rows]).unwrap();
            QuantMatmul::new(&input, &matrix).run(&out).unwrap();
            floats(&out)
        };
        let together = results(0, 40);
        assert!(together[rows..2 * rows].iter().all(|sum| sum.is_nan()), "{device} hides a NaN");
        for (first, count) in [(2, 9), (7, 20)] {
            assert_eq!(results(first, count), together[first * rows..][..count * rows], "{device}");
        }
    }
}

/// A program that forced a path, or pinned one of the float matmul's variants, could always decode.
#[test]
fn an_override_for_other_ops_leaves_one_row_to_the_matvec() {
    for device in devices().skip(1) {
        device.set_path(KernelPath::Mma);
        pin_variant(&device, Some("mma_large"));
        let (input, out) = (filled(&device, DType::F32, &[1, 32], 1.0), filled(&device, DType::F32, &[1, 2], 0.0));
        QuantMatmul::new(&input, &constant_rows(&device, &[1, 2])).run(&out).unwrap();
        assert_eq!(floats(&out), [32.0, 64.0], "{device}");
    }
}

#[test]
fn the_largest_codes_do_not_saturate_and_zeros_stay_zeros() {
    for device in devices() {
        let input = tensor(&device, DType::F32, &[3, 32], [[127.0; 32], [-127.0; 32], [0.0; 32]].as_flattened());
        let out = filled(&device, DType::F32, &[3, 2], f32::NAN);
        QuantMatmul::new(&input, &constant_rows(&device, &[-128, 127])).run(&out).unwrap();
        assert_eq!(floats(&out), [-520_192., 516_128., 520_192., -516_128., 0., 0.], "{device}");
    }
}

#[test]
fn empty_operands_work() {
    for device in devices() {
        let ones = |shape: &[usize]| filled(&device, DType::BF16, shape, 1.0);
        let (matrix, no_rows) = (constant_rows(&device, &[1, 2]), constant_rows(&device, &[]));
        QuantMatmul::new(&ones(&[0, 32]), &matrix).run(&ones(&[0, 2])).unwrap();
        QuantMatmul::input_gradient(&ones(&[0, 2]), &matrix).run(&ones(&[0, 32])).unwrap();
        matrix.dequantise(2, &ones(&[0, 32])).unwrap();
        for m in [1, 20] {
            QuantMatmul::new(&ones(&[m, 32]), &no_rows).run(&ones(&[m, 0])).unwrap();
        }
        let (summed, gathered) = (ones(&[1, 32]), ones(&[1, 32]));
        QuantMatmul::input_gradient(&ones(&[1, 0]), &no_rows).run(&summed).unwrap();
        Embedding::quantised(&no_rows, &Tensor::from_slice(&device, &[1], &[0u32]).unwrap()).run(&gathered).unwrap();
        assert_eq!([floats(&summed), floats(&gathered)], [[0.0; 32]; 2], "{device}");
    }
}

#[test]
fn wrong_arguments_are_named() {
    let (device, quant) = (Device::cpu(), QuantType::Q4_K);
    assert_error(QuantMatrix::empty(&device, quant, 1, 896), "blocks of 256 weights, not 896");
    assert_error(QuantMatrix::empty(&device, quant, 1, 0), "blocks of 256 weights, not 0");
    assert_error(QuantMatrix::new(&device, quant, usize::MAX, 256, &[]), "the limit is 4194304");
    assert_error(QuantMatrix::empty(&device, quant, 1 << 22, 1 << 22), "the number of weights");
    assert_error(QuantMatrix::new(&device, quant, 2, 256, &[0; 144]), "in Q4_K take 288 bytes, not 144");

    let (matrix, ones) = (constant_rows(&device, &[1, 2]), |shape: &[usize]| filled(&device, DType::F32, shape, 1.0));
    assert_error(matrix.write_rows(0, &[0; 35]), "35 bytes are not whole Q8_0 rows of 34 bytes");
    assert_error(matrix.write_rows(usize::MAX, &[0; 34]), "pass the matrix's 2");
    assert_error(matrix.dequantise(1, &ones(&[2, 32])), "2 rows from 1 pass the matrix's 2");
    assert_error(matrix.dequantise(0, &ones(&[2, 64])), "out must have shape [2, 32]");
    assert_error(Embedding::quantised(&matrix, &ones(&[2])).run(&ones(&[2, 32])), "ids must be u32");
    for m in [2, 20] {
        let (input, out) = (ones(&[m, 32]), ones(&[m, 2]));
        assert_error(QuantMatmul::new(&ones(&[m, 64]), &matrix).run(&out), "input must have shape");
        assert_error(QuantMatmul::new(&input, &matrix).bias(&ones(&[3])).run(&out), "bias must have shape [2]");
        assert_error(QuantMatmul::new(&input, &matrix).addend(&input).run(&out), "addend must have shape");
        assert_error(QuantMatmul::new(&input, &matrix).run(&out.to_dtype(DType::F16).unwrap()), "out must be f32");
        assert_error(QuantMatmul::new(&input, &matrix).run(&input.narrow(1, 0, 2).unwrap()), "overlaps input");
        assert_error(
            QuantMatmul::new(&input, &constant_rows(&Device::cpu(), &[1, 2])).run(&out),
            "the matrix is on cpu",
        );
        assert_error(QuantMatmul::input_gradient(&input, &matrix).run(&ones(&[m, 32])), "out_gradient must have shape");
        let with_bias = QuantMatmul::input_gradient(&out, &matrix).bias(&input).run(&input);
        assert_error(with_bias, "the input's gradient takes no bias");
    }
    for device in devices() {
        let ones = |shape: &[usize]| filled(&device, DType::F32, shape, 1.0);
        let norm = RmsNormLayer { weight: &ones(&[16]), offset: 0.0, eps: 0.0 };
        let result = constant_rows(&device, &[1, 2]).apply_normed(
            NormedInput { norm, input: &ones(&[1, 32]), post_norm: None },
            None,
            &ones(&[1, 2]),
        );
        assert_error(result, "weight must have shape [32]");
    }
}
