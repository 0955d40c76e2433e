//! The CPU's threads.

use lanefuse::internal::{Random, run_pass};
use lanefuse::{Attention, DType, Device, Matmul, QuantMatmul, QuantMatrix, QuantType, Tensor};
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use crate::{filled, floats, tensor};

/// Of ops that are large enough to be shared among threads.
fn results(device: &Device) -> Vec<f32> {
    let mut random = Random::new(0);
    let mut normal = |shape: &[usize]| {
        let values: Vec<_> = (0..shape.iter().product()).map(|_| random.normal() as f32).collect();
        tensor(device, DType::F32, shape, &values)
    };
    let (a, b, product) = (normal(&[70, 1056]), normal(&[300, 1056]), normal(&[70, 300]));
    Matmul::new(&a, &b.t().unwrap()).run(&product).unwrap();

    let blocks: Vec<_> = (0..300 * 33 * 18).map(|at| (at % 61) as u8).collect();
    let (matrix, matvec) =
        (QuantMatrix::new(device, QuantType::IQ4_NL, 300, 1056, &blocks).unwrap(), normal(&[1, 300]));
    QuantMatmul::new(&a.narrow(0, 0, 1).unwrap(), &matrix).run(&matvec).unwrap();

    let [queries, out, out_gradient, of_queries] = [(); 4].map(|()| normal(&[80, 6, 64]));
    let [keys, values, of_keys, of_values] = [(); 4].map(|()| normal(&[80, 1, 64]));
    let (attention, log_sums) = (Attention::new(&queries, &keys, &values).causal(true), normal(&[6, 80]));
    attention.forward(&out, &log_sums).unwrap();
    attention.backward(&out, &log_sums, &out_gradient, [&of_queries, &of_keys, &of_values]).unwrap();
    [product, matvec, out, of_queries, of_keys, of_values].iter().flat_map(floats).collect()
}

#[test]
fn their_number_changes_no_bit() {
    let device = Device::cpu();
    let expected = results(&device);
    for threads in [1, 5] {
        let pool = ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let (used, found) = pool.install(|| run_pass(&device, || (rayon::current_num_threads(), results(&device))));
        assert_eq!(used, threads);
        assert!(found == expected, "with {threads} threads");
    }
}

#[test]
fn passes_and_single_ops_can_share_the_cpu() {
    let device = Device::cpu();
    let ones = filled(&device, DType::BF16, &[256, 256], 1.0);
    let product = || {
        let out = Tensor::empty(&device, DType::BF16, &[256, 256]).unwrap();
        Matmul::new(&ones, &ones).run(&out).unwrap();
        floats(&out)[0]
    };
    let task = |index| if index % 2 == 0 { product() } else { run_pass(&device, product) };
    let pool = ThreadPoolBuilder::new().num_threads(4).build().unwrap();
    assert_eq!(pool.install(|| (0..40).into_par_iter().map(task).collect::<Vec<_>>()), [256.0; 40]);
}
