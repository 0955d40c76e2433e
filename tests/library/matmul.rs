use lanefuse::{DType, Device, Error, KernelPath, Matmul, Tensor};
use rayon::prelude::*;

use crate::{assert_error, devices, devices_on_each_path, filled, floats, tensor};

/// Inputs of all ones would pass with the lanes in any order.
#[test]
fn the_identity_returns_every_element_in_its_place() {
    let identity: Vec<_> = (0..256).map(|at| f32::from(at / 16 == at % 16)).collect();
    let numbered: Vec<_> = (0..256).map(|at| at as f32).collect();
    for device in devices_on_each_path() {
        for dtype in [DType::BF16, DType::F16] {
            let (a, b) = (tensor(&device, dtype, &[16, 16], &identity), tensor(&device, dtype, &[16, 16], &numbered));
            let b_by_columns = b.t().unwrap().to_dtype(dtype).unwrap().t().unwrap();
            for (a, b) in [(&a, &b), (&a, &b_by_columns), (&a.t().unwrap(), &b), (&b, &a)] {
                let out = Tensor::empty(&device, dtype, &[16, 16]).unwrap();
                Matmul::new(a, b).run(&out).unwrap();
                assert_eq!(floats(&out), numbered, "{device}");
            }
        }
    }
}

#[test]
fn an_empty_sum_leaves_the_bias() {
    for device in devices() {
        let empty = |shape: &[usize]| Tensor::empty(&device, DType::BF16, shape).unwrap();
        let (out, bias) = (empty(&[40, 3]), filled(&device, DType::BF16, &[3], 2.0));
        Matmul::new(&empty(&[40, 0]), &empty(&[0, 3])).bias(&bias).run(&out).unwrap();
        assert_eq!(floats(&out), [2.0; 120], "{device}");
        Matmul::new(&empty(&[0, 5]), &empty(&[5, 3])).run(&empty(&[0, 3])).unwrap();
    }
}

#[test]
fn wrong_arguments_are_named() {
    let device = Device::cpu();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&device, dtype, shape).unwrap();
    let [a, b, out] = [[2, 3], [3, 4], [2, 4]].map(|shape| zeros(DType::F16, &shape));
    assert_error(Matmul::new(&a, &a).run(&out), "a is [2, 3], b is [2, 3] and out is [2, 4]");
    assert_error(Matmul::new(&a, &zeros(DType::BF16, &[3, 4])).run(&out), "b must be f16, but is bf16");
    assert_error(Matmul::new(&a, &b).bias(&zeros(DType::F16, &[3])).run(&out), "bias must have shape [4]");
    assert_error(Matmul::new(&zeros(DType::F16, &[5, 2, 3]), &b).run(&out), "batches differ");
    assert_error(Matmul::new(&out.narrow(1, 0, 3).unwrap(), &b).run(&out), "out is written, but overlaps a");
    let elsewhere = Tensor::zeros(&Device::cpu(), DType::F16, &[3, 4]).unwrap();
    assert_error(
        Matmul::new(&a, &elsewhere).run(&out),
        "b is on cpu, but the op runs on cpu, which was opened separately",
    );
    let long = zeros(DType::F16, &[1, 1 << 23]);
    assert_error(Matmul::new(&long, &long.t().unwrap()).run(&zeros(DType::F16, &[1, 1])), "the limit is 4194304");
}

#[test]
fn forcing_the_mma_path_without_a_matrix_unit_is_an_error() {
    let device = Device::open("sim:gfx1031").unwrap();
    device.set_path(KernelPath::Mma);
    let [a, out] = [1.0, 7.0].map(|value| filled(&device, DType::F16, &[64, 64], value));
    let error = Matmul::new(&a, &a).run(&out).unwrap_err();
    assert!(matches!(error, Error::IllegalOverride { .. }));
    assert_error::<()>(Err(error), "the MMA path cannot run matmul f16 nn 64 x 64 x 64 on gfx1031");
    assert_eq!(floats(&out), [7.0; 4096]);
}

#[test]
fn rayon_tasks_can_share_the_cpu() {
    let device = Device::cpu();
    let ones = filled(&device, DType::BF16, &[256, 256], 1.0);
    let product = |_| {
        let out = Tensor::empty(&device, DType::BF16, &[256, 256]).unwrap();
        Matmul::new(&ones, &ones).run(&out).unwrap();
        floats(&out)[0]
    };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(8).build().unwrap();
    assert_eq!(pool.install(|| (0..200).into_par_iter().map(product).collect::<Vec<_>>()), [256.0; 200]);
}
