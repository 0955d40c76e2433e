//! `--device hip` with no runtime, and with a stand-in for one.

use std::fs;
use std::path::Path;
use std::process::Command;

use lanefuse::internal::BUILDS;
use serde_json::Value;
use tempfile::TempDir;

use crate::{lanefuse, refused};

fn compile(source: &str, definitions: &str, library: &Path) {
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC"]).arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli").join(source));
    compiler.args(definitions.split(' ').flat_map(|definition| ["-D", definition]));
    assert!(compiler.arg("-o").arg(library).status().unwrap().success());
}

/// Gives the command a made-up `/sys` with these files, for as long as the result lives.
fn with_sysfs(command: &mut Command, files: &[(&str, String)]) -> TempDir {
    let sysfs = TempDir::new().unwrap();
    for (path, text) in files {
        fs::create_dir_all(sysfs.path().join(path).parent().unwrap()).unwrap();
        fs::write(sysfs.path().join(path), text).unwrap();
    }
    compile("sysfs.c", &format!("SYSFS={:?}", sysfs.path()), &sysfs.path().join("preload.so"));
    command.env("LD_PRELOAD", sysfs.path().join("preload.so"));
    sysfs
}

/// A folder that holds only `libamdhip64.so.7`, and serves for the user's tables too.
struct StandIn(TempDir);

impl StandIn {
    fn new(definitions: &str) -> Self {
        let folder = TempDir::new().unwrap();
        compile("hip.c", definitions, &folder.path().join("libamdhip64.so.7"));
        Self(folder)
    }

    /// With a GPU that this build has kernels for.
    fn with_gpu() -> (Self, &'static str) {
        let build = BUILDS.iter().find(|build| !build.simulated && build.target.starts_with("gfx"));
        let target = build.expect("this test needs a build with AMD kernels; see LANEFUSE_GFX").target;
        (Self::new(&format!("GFX={target:?}")), target)
    }

    fn command(&self, arguments: &str) -> Command {
        self.with_any_device(&format!("{arguments} --device hip"))
    }

    fn with_any_device(&self, arguments: &str) -> Command {
        let mut command = lanefuse(arguments);
        command.env("LD_LIBRARY_PATH", self.0.path()).env("LANEFUSE_DISPATCH", self.0.path());
        command
    }

    /// The report of a machine that has no files, and the first finding in it of this problem.
    fn doctor(&self, flags: &str, problem: &str) -> (Value, String) {
        let root = TempDir::new().unwrap();
        let mut command = self.command(&format!("doctor --json {flags}"));
        let output = command.arg("--root").arg(root.path()).current_dir(root.path()).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert_eq!(root.path().read_dir().unwrap().count(), 0);
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let finding = report["findings"].as_array().unwrap().iter().find(|finding| finding["problem"] == problem);
        let finding = finding.unwrap_or_else(|| panic!("{report} lacks {problem}")).to_string();
        (report, finding)
    }
}

#[test]
fn a_card_is_picked_before_an_integrated_gpu_that_the_runtime_does_not_mark() {
    let hip = StandIn::new(r#"FIRST_GFX="gfx1151" GFX="gfx1201""#);
    // A build without kernels for the card names it too.
    let log = String::from_utf8(hip.command("kernels").output().unwrap().stderr).unwrap();
    assert!(
        log.contains("device: hip:1 (stand-in, gfx1201")
            || log.contains("LANEFUSE_GFX=gfx1201")
            || log.contains("but not gfx1201"),
        "{log}"
    );
    let mut command = hip.with_any_device("kernels --device hip:2");
    refused(command.env("CUDA_VISIBLE_DEVICES", "3,4"), &["HIP sees 2 devices with CUDA_VISIBLE_DEVICES=3,4"]);
}

#[test]
fn doctor_survives_a_runtime_that_crashes_or_hangs() {
    let (_, crash) = StandIn::new(r#"INIT_STATUS=(fputs("\33[31mouch:/home/ada/x\n",stderr),abort(),0)"#)
        .doctor("", "broken_runtime");
    assert!(crash.contains("SIGABRT") && crash.contains("the runtime said: ouch:~/x"), "{crash}");
    let (_, hang) = StandIn::new("INIT_STATUS=({for(;;);0;})").doctor("--timeout 2", "broken_runtime");
    assert!(hang.contains("no progress for 2s"), "{hang}");
}

#[test]
fn doctor_survives_a_launch_that_faults() {
    let (hip, _) = StandIn::with_gpu();
    let (_, fault) = hip.doctor("", "launch_failed");
    assert!(fault.contains("SIGABRT") && fault.contains("aborting in"), "{fault}");
}

#[test]
fn a_gpu_of_an_unknown_gfx_is_told_how_to_be_built() {
    refused(&mut StandIn::new(r#"GFX="gfx803:xnack-""#).command("selftest"), &["gfx803 is not", "LANEFUSE_GFX=gfx803"]);
}

#[test]
fn selftest_survives_each_fault_and_names_its_kernel() {
    let (hip, _) = StandIn::with_gpu();
    let output = hip.command("selftest --filter column_sum --json").output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{log}");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["passed"] == false && report["abandoned"].is_null(), "{report}");

    let aborted = Vec::from_iter(log.lines().filter_map(|line| line.strip_prefix("aborting in ")));
    let faults = Vec::from_iter(report["cases"].as_array().unwrap().iter().filter(|case| case["faulted"] == true));
    assert!(aborted.len() > 1, "{log}");
    assert_eq!(Vec::from_iter(faults.iter().map(|case| case["kernel"].as_str().unwrap())), aborted);
    assert!(faults.iter().all(|case| case["failures"][0].as_str().unwrap().contains("SIGABRT")), "{report}");
}

#[test]
fn the_users_table_decides_and_a_damaged_one_is_named_and_kept() {
    let (hip, gfx) = StandIn::with_gpu();
    let path = hip.0.path().join(format!("{gfx}-20cu.toml"));
    let table = "version = 1\n[[row]]\nop = \"attention\"\nvariant = \"tile\"\nsource = \"estimated\"\n";
    fs::write(&path, table).unwrap();
    let listing = String::from_utf8(hip.command("kernels").output().unwrap().stdout).unwrap();
    assert!(listing.contains(&format!("row 1 of table {}", path.display())), "{listing}");

    let (misspelt, later) = (table.replace("variant", "varient"), table.replace("= 1", "= 2"));
    for (text, cause) in [(&table[..30], "line 3"), (&misspelt, "`varient`"), (&later, "format version 2")] {
        fs::write(&path, text).unwrap();
        for command in ["kernels", "autotune"] {
            refused(&mut hip.command(command), &[path.to_str().unwrap(), cause, "Mend the file or delete it"]);
        }
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
}

#[test]
fn the_runtime_after_one_that_is_too_old_is_tried() {
    let (recent, gfx) = StandIn::with_gpu();
    let (old, rocm) = (StandIn::new(&format!("GFX={gfx:?} VERSION=50221153")), TempDir::new().unwrap());
    std::os::unix::fs::symlink(recent.0.path(), rocm.path().join("lib")).unwrap();
    let output = old.command("kernels").env("ROCM_PATH", rocm.path()).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && log.contains("device: hip:0"), "{log}");
}

/// PyTorch's wheels bring a runtime under a name of their own. A second one would know nothing of its memory.
#[test]
fn the_runtime_that_the_process_has_loaded_is_the_only_one_tried() {
    let (installed, gfx) = StandIn::with_gpu();
    let with_loaded = |definitions: &str| {
        let loaded = installed.0.path().join("libamdhip64-0a1b2c3d.so");
        compile("hip.c", definitions, &loaded);
        let mut command = installed.command("kernels");
        command.env("LD_PRELOAD", loaded);
        command
    };
    refused(&mut with_loaded(r#"GFX="gfx803""#), &["gfx803 is not"]);
    refused(&mut with_loaded(&format!("GFX={gfx:?} VERSION=50221153")), &["5.2", "had already loaded that runtime"]);
}

/// Started, the old one would keep its HSA library in the process. It aborts instead, and its file's name tells enough.
#[test]
fn a_runtime_too_old_for_a_card_that_only_the_kernel_lists_is_never_started() {
    let (recent, _) = StandIn::with_gpu();
    let (old, rocm) = (StandIn::new("INIT_STATUS=(abort(),0)"), TempDir::new().unwrap());
    fs::rename(old.0.path().join("libamdhip64.so.7"), old.0.path().join("libamdhip64.so.6.1.60100")).unwrap();
    std::os::unix::fs::symlink("libamdhip64.so.6.1.60100", old.0.path().join("libamdhip64.so.6")).unwrap();
    std::os::unix::fs::symlink(recent.0.path(), rocm.path().join("lib")).unwrap();
    let mut command = old.command("kernels");
    let card = ("class/kfd/kfd/topology/nodes/1/properties", "gfx_target_version 120001\n".into());
    let _sysfs = with_sysfs(&mut command, &[card]);
    let output = command.env("ROCM_PATH", rocm.path()).output().unwrap();
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_plan_leaves_alone_what_the_desktop_holds() {
    const MIB: u64 = 1 << 20;
    let (hip, _) = StandIn::with_gpu();
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/shapes/gemma-4-12b");
    for desktop in [0, 1536 * MIB] {
        let mut command = hip.command("fit --json");
        let files = [
            ("bus/pci/devices/0000:0c:00.0/mem_info_vram_total", format!("{}\n", 8192 * MIB)),
            ("bus/pci/devices/0000:0c:00.0/mem_info_vram_used", format!("{desktop}\n")),
        ];
        let _sysfs = with_sysfs(command.args(["--model", model]), &files);
        let output = command.output().unwrap();
        let plan: Value = serde_json::from_slice(&output.stdout).expect("a plan");
        assert_eq!(plan["available_bytes"], 8192 * MIB - desktop - 128 * MIB);
    }
}

/// After a stand-in that does not serve, the search goes on to a real runtime, and then to an NVIDIA GPU.
mod bare_machine {
    use super::*;

    #[test]
    #[ignore = "needs a machine without HIP or a GPU, where ci/test runs it"]
    fn without_a_runtime_every_place_and_the_remedy_are_named() {
        let root = TempDir::new().unwrap();
        let mut command = lanefuse("kernels --device hip");
        command.env("ROCM_PATH", root.path()).env_remove("LD_LIBRARY_PATH");
        let message = refused(&mut command, &["no HIP runtime was found", "Install it", "ROCM_PATH"]);
        for folder in [Path::new(""), &root.path().join("lib"), Path::new("/opt/rocm/lib")] {
            for version in [".7", ".6", ".5", ""] {
                let line = format!("\n  {}: ", folder.join(format!("libamdhip64.so{version}")).display());
                assert!(message.contains(&line), "{message} lacks {line}");
            }
        }
    }

    #[test]
    #[ignore = "needs a machine without HIP or a GPU, where ci/test runs it"]
    fn a_runtime_without_a_gpu_gives_the_cause_and_the_remedy() {
        let parts = ["libamdhip64.so.7 was loaded, but it finds no AMD GPU", "amdgpu driver", "/dev/kfd", "render"];
        for status in [100, 101] {
            refused(&mut StandIn::new(&format!("INIT_STATUS={status}")).command("kernels"), &parts);
        }
    }

    #[test]
    #[ignore = "needs a machine without HIP or a GPU, where ci/test runs it"]
    fn auto_says_why_it_ends_on_the_cpu() {
        let causes = [
            ("INIT_STATUS=100", "it finds no AMD GPU with HIP_VISIBLE_DEVICES=7"),
            (r#"GFX="gfx803""#, "because gfx803 is not a supported target"),
        ];
        for (definition, cause) in causes {
            let hip = StandIn::new(definition);
            let mut command = hip.with_any_device("bench matmul --m 8 --n 8 --k 8 --iterations 1");
            let output = command.env("HIP_VISIBLE_DEVICES", "7").output().unwrap();
            let log = String::from_utf8(output.stderr).unwrap();
            assert!(
                output.status.success()
                    && ["using the CPU", cause, "lanefuse doctor"].iter().all(|part| log.contains(part)),
                "{log}"
            );
        }
    }

    #[test]
    #[ignore = "needs a machine without HIP or a GPU, where ci/test runs it"]
    fn doctor_tells_of_a_runtime_without_a_gpu() {
        let (report, _) = StandIn::new("INIT_STATUS=100").doctor("", "no_card");
        let runtime = report["layers"][3]["notes"][0].as_str().unwrap();
        assert!(runtime.starts_with("HIP 7.1 (") && runtime.ends_with("loads, but it finds no AMD GPU"), "{runtime}");
        assert_eq!(report["faults"], 1, "{report}");
    }

    #[test]
    #[ignore = "needs a machine without HIP or a GPU, where ci/test runs it"]
    fn a_runtime_that_is_too_old_is_refused_by_its_version() {
        let old = StandIn::new(r#"GFX="gfx1031" VERSION=50221153"#);
        let parts = ["the kernels need HIP 5.7 or later, not 5.2", "Install a later HIP runtime", "ROCM_PATH"];
        refused(&mut old.command("kernels"), &parts);
        let (report, _) = old.doctor("", "no_card");
        assert!(report.to_string().contains(parts[0]), "{report}");
        let old_for_the_card = StandIn::new(r#"GFX="gfx1152" VERSION=60342134"#);
        refused(&mut old_for_the_card.command("kernels"), &["gfx1152 needs HIP 6.4 or later, not 6.3"]);
    }
}
