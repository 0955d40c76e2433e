//! Every op's cases, on the CPU and on each simulated family.
//!
//! `LANEFUSE_CASES=matmul` keeps the cases whose names contain that text, and `LANEFUSE_SEEDS=50` tries more seeds.

use lanefuse::Device;
use lanefuse::internal::{Case, Suite, unlaunched_kernels};

fn cases(suites: impl IntoIterator<Item = Suite>) -> Vec<Case> {
    let wanted = std::env::var("LANEFUSE_CASES").unwrap_or_default();
    let all = suites.into_iter().flat_map(Suite::cases);
    let cases = Vec::from_iter(all.filter(|case| case.name.contains(&wanted)));
    assert!(
        !cases.is_empty(),
        "this test has no case with `{wanted}` in its name; see LANEFUSE_CASES and LANEFUSE_SEEDS"
    );
    cases
}

fn failures(device: &Device, cases: &[Case]) -> Vec<String> {
    let of_case =
        |case: &Case| case.run(device).failures.into_iter().map(|why| format!("{}: {why}", case.name)).collect();
    cases.iter().flat_map(|case| -> Vec<_> { of_case(case) }).collect()
}

macro_rules! on_each_device {
    ($($module:ident: $name:literal),*) => {$(
        mod $module {
            use super::*;

            #[test]
            fn every_kernel_matches_its_reference() {
                let device = Device::open($name).unwrap();
                let failures = failures(&device, &cases([Suite::Small]));
                assert!(failures.is_empty(), "{failures:#?}");
                if std::env::var_os("LANEFUSE_CASES").is_none() {
                    assert_eq!(unlaunched_kernels(&device), [""; 0], "no small case runs these");
                }
            }

            #[test]
            fn random_problems_match_their_references() {
                let device = Device::open($name).unwrap();
                let seeds = std::env::var("LANEFUSE_SEEDS").map_or(3, |count| count.parse().unwrap());
                // Each device gets seeds of its own.
                let first = $name.bytes().map(u64::from).sum::<u64>() << 16;
                let cases = cases((first..first + seeds).map(Suite::Random));
                let failures = failures(&device, &cases);
                assert!(failures.is_empty(), "{failures:#?}");
            }

            /// The simulator orders blocks, waves and lanes differently in each launch.
            #[test]
            fn two_runs_give_the_same_bits() {
                let device = Device::open($name).unwrap();
                for case in cases([Suite::Random(0)]) {
                    assert_eq!(case.run(&device).digest, case.run(&device).digest, "{}", case.name);
                }
            }
        }
    )*};
}

on_each_device!(cpu: "cpu", gfx1031: "sim:gfx1031", gfx1151: "sim:gfx1151", gfx1201: "sim:gfx1201", gfx942: "sim:gfx942");
