//! Long grids are launched in parts.

use lanefuse::Device;
use lanefuse::internal::{Suite, limit_launches, profile};

#[test]
fn the_parts_give_the_bits_of_one_launch() {
    let ops = ["attention", "matmul", "quant_matmul", "expert_matmul"];
    for name in ["sim:gfx1031", "sim:gfx1201"] {
        let [whole, in_parts] = [u64::MAX, 1].map(|flops| {
            let device = Device::open(name).unwrap();
            limit_launches(&device, flops);
            device
        });
        for op in ops {
            // A grid with no more blocks than the device has compute units stays whole, so cases are drawn until one is split.
            let is_split = (0..24).any(|seed| {
                let cases = Suite::Random(seed).cases().into_iter();
                let cases = Vec::from_iter(cases.filter(|case| case.name.split(' ').next() == Some(op)));
                let [(expected, few), (found, many)] = [&whole, &in_parts].map(|device| {
                    let (outcomes, kernels) =
                        profile(device, || Vec::from_iter(cases.iter().map(|case| case.run(device)))).unwrap();
                    assert!(outcomes.iter().all(|outcome| outcome.failures.is_empty()), "{outcomes:?}");
                    let digests = Vec::from_iter(outcomes.iter().map(|outcome| outcome.digest));
                    (digests, kernels.iter().map(|kernel| kernel.launches).sum::<usize>())
                });
                assert_eq!(found, expected, "{op} on {name}");
                many > few
            });
            assert!(is_split, "no case of {op} on {name} was split");
        }
    }
}
