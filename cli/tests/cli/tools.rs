//! `kernels`, `selftest`, `bench` and `autotune`, without a GPU.

use crate::{lanefuse, refused};

#[test]
fn an_unknown_gfx_is_told_how_to_be_built() {
    let parts = ["gfx803 is not a supported target", "src/targets.rs", "LANEFUSE_GFX=gfx803"];
    refused(&mut lanefuse("kernels --gfx gfx803"), &parts);
}

#[test]
fn the_cpu_has_nothing_to_tune_or_pin() {
    refused(&mut lanefuse("autotune --device cpu"), &["the CPU has no variants"]);
    refused(&mut lanefuse("bench matmul --device cpu --variant mma_large"), &["leave out --variant"]);
}

#[cfg(all(feature = "sim", target_os = "linux", target_arch = "x86_64"))]
mod simulated {
    use super::*;
    use crate::json;

    const BENCH: &str = "bench matmul --m 16 --n 32 --k 64";

    #[test]
    fn autotune_writes_no_table() {
        let folder = tempfile::tempdir().unwrap();
        refused(
            lanefuse("autotune --device sim:gfx1151").env("LANEFUSE_DISPATCH", folder.path()),
            &["not real hardware", "tune on a GPU"],
        );
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }

    #[test]
    fn bench_reports_no_speed() {
        let arguments = format!("{BENCH} --device sim:gfx1151 --ceiling");
        let report = json(&arguments);
        assert_eq!(report["flops"], 2.0 * 16.0 * 32.0 * 64.0);
        for speed in ["seconds", "flops_per_second", "bytes_per_second", "ceiling"] {
            assert!(report[speed].is_null(), "{report}");
        }
        let text = String::from_utf8(lanefuse(&arguments).output().unwrap().stdout).unwrap();
        assert!(text.ends_with(": ran, with no speed to report\n"), "{text}");
    }

    #[test]
    fn a_matvec_counts_its_weights_input_and_output() {
        let matvec = "bench matvec --device sim:gfx1031 --n 8 --k 64";
        assert_eq!(json(&format!("{matvec} --type q8_0"))["bytes"], f64::from(8 * 2 * 34 + 2 * 64 + 2 * 8));
        refused(&mut lanefuse(&format!("{matvec} --type q4_k")), &["blocks of 256 weights, not 64"]);
    }

    #[test]
    fn a_quantised_matmul_takes_the_least_tile_that_holds_its_rows() {
        let quantised = "bench matmul --type q4_0 --n 32 --k 64";
        for (flags, variant) in [
            ("--device sim:gfx1151 --m 8", "vector"),
            ("--device sim:gfx1151 --m 16", "mma_16"),
            ("--device sim:gfx1151 --m 17", "mma_32"),
            ("--device sim:gfx1151 --m 17 --path tile", "tile_32"),
            ("--device sim:gfx1201 --m 129", "mma_256"),
            ("--device sim:gfx1201 --m 129 --layout nn", "mma_128"),
            ("--device sim:gfx1031 --m 33", "tile_64"),
            ("--device sim:gfx1031 --m 1 --layout nn", "tile_32"),
        ] {
            assert_eq!(json(&format!("{quantised} {flags}"))["variant"], variant, "{flags}");
        }
        for (flags, reason) in [
            ("--layout tn", "quantised weights have no gradient"),
            ("--path mma --dtype f32", "the MMA path cannot run"),
            ("--batch 2", "has no batches"),
            ("--variant mma_large", "has no variant `mma_large`"),
        ] {
            refused(&mut lanefuse(&format!("{quantised} --m 17 --device sim:gfx1151 {flags}")), &[reason]);
        }
    }

    #[test]
    fn a_variant_runs_only_where_it_is_legal() {
        assert_eq!(json(&format!("{BENCH} --device sim:gfx1151 --variant mma_large"))["variant"], "mma_large");
        for (gfx, variant) in [("gfx1031", "mma_large"), ("gfx1151", "fastest")] {
            refused(
                &mut lanefuse(&format!("{BENCH} --device sim:{gfx} --variant {variant}")),
                &[&format!("the variant `{variant}` cannot run matmul"), gfx, "the variants that can are", "tile_"],
            );
        }
    }

    #[test]
    fn doctor_launches_a_kernel() {
        let folder = tempfile::tempdir().unwrap();
        let report = json(&format!("doctor --device sim:gfx1151 --root {}", folder.path().display()));
        assert!(report["layers"][5]["layer"] == "launch" && report["layers"][5]["status"] == "ok", "{report}");
    }

    #[test]
    fn selftest_passes() {
        let report = json("selftest --device sim:gfx1151 --filter column_sum");
        assert!(report["passed"] == true && !report["cases"].as_array().unwrap().is_empty(), "{report}");
    }

    #[test]
    fn selftest_takes_a_type_as_the_other_commands_spell_it() {
        let cases = |filter| json(&format!("selftest --device sim:gfx1151 --filter {filter}"))["cases"].take();
        let lower = cases("iq4_nl");
        assert!(lower.as_array().unwrap().iter().all(|case| case["name"].as_str().unwrap().contains("IQ4_NL")));
        assert_eq!(lower, cases("IQ4_NL"));
    }
}

#[test]
fn without_a_gpu_the_kernels_are_summed_up() {
    let output = lanefuse("kernels --device cpu").output().unwrap();
    let listing = String::from_utf8(output.stdout).unwrap();
    assert!(
        listing.lines().count() < 30 && listing.contains("0 with spills") && listing.contains("--gfx"),
        "{listing}"
    );
}
