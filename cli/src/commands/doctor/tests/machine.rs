//! A made-up machine, which is healthy until a test breaks it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use lanefuse::internal::hip::{Properties, is_integrated};
use tempfile::TempDir;

use crate::commands::doctor::facts::windows::{Adapter, Windows};
use crate::commands::doctor::facts::{Facts, System};
use crate::commands::doctor::finding::{Problem, Severity};
use crate::commands::doctor::gpus::Version;
use crate::commands::doctor::probe::{Opened, Probe, Runtime};
use crate::commands::doctor::redact::Redactor;
use crate::commands::doctor::report::Report;
use crate::commands::doctor::rules::diagnose;

/// The processor's port, the card's outer port, and its GPU.
pub const SLOT: &str = "/sys/devices/pci0000:00/0000:00:01.1";
pub const EDGE: &str = "/sys/devices/pci0000:00/0000:00:01.1/0000:01:00.0";
pub const CARD: &str = "/sys/devices/pci0000:00/0000:00:01.1/0000:01:00.0/0000:02:00.0/0000:03:00.0";
pub const INTEGRATED: &str = "/sys/devices/pci0000:00/0000:00:08.1/0000:c5:00.0";
pub const NODES: &str = "/sys/class/kfd/kfd/topology/nodes";
pub const ROCM: &str = "/opt/rocm-7.1.0/lib";

pub struct Machine {
    _folder: TempDir,
    pub system: System,
    pub probe: Probe,
    pub built: Vec<&'static str>,
}

impl Machine {
    /// Ubuntu, with neither a GPU nor a runtime.
    pub fn bare() -> Self {
        let folder = TempDir::new().unwrap();
        // Tests may run as root, so the mode's bits for others stand for this process's rights.
        let may_open = |path: &Path| path.metadata().is_ok_and(|file| file.mode() & 0o006 == 0o006);
        let variables = [("USER".into(), "ada".into()), ("HOME".into(), "/home/ada".into())].into();
        let system = System { root: folder.path().into(), variables, may_open, windows: None };
        let unloadable = vec![("libamdhip64.so.7".into(), "cannot open shared object file".into())];
        let probe = Probe { unloadable, ..Probe::default() };
        let mut machine =
            Self { _folder: folder, system, probe, built: vec!["gfx1036", "gfx1100", "gfx1151", "gfx1201"] };
        machine
            .write(
                "/etc/os-release",
                "PRETTY_NAME=\"Ubuntu 24.04\"\nID=ubuntu\nID_LIKE=debian\nUBUNTU_CODENAME=noble\n",
            )
            .write("/proc/sys/kernel/osrelease", "6.18.4\n")
            .write("/proc/meminfo", "MemTotal: 65000000 kB\nMemFree: 300000 kB\nMemAvailable: 50000000 kB\n")
            .write("/proc/self/status", "Gid:\t70001\t70001\t70001\t70001\nGroups:\t70001\n")
            .opens(None);
        machine
    }

    /// An RX 9070 XT at idle, in a PCIe 4 slot.
    pub fn radeon() -> Self {
        let mut machine = Self::bare();
        machine.add_card().add_rocm().sees((7, 1), &["gfx1201"]);
        machine
    }

    pub fn strix_halo() -> Self {
        let mut machine = Self::bare();
        machine.add_integrated(0x1586, 110501).add_rocm().sees((7, 1), &["gfx1151"]);
        machine
    }

    pub fn radeon_and_integrated() -> Self {
        let mut machine = Self::radeon();
        machine.add_integrated(0x164e, 100306).sees((7, 1), &["gfx1036", "gfx1201"]);
        machine
    }

    pub fn wsl() -> Self {
        let mut machine = Self::bare();
        machine
            .write("/proc/sys/kernel/osrelease", "6.6.87.2-microsoft-standard-WSL2\n")
            .device_file("/dev/dxg", 0o666);
        machine.add_rocm().sees((7, 1), &["gfx1100"]);
        machine
    }

    pub fn windows() -> Self {
        let mut machine = Self::bare();
        let adapters =
            [r"PCI\VEN_1002&DEV_7550&SUBSYS_06131043&REV_C0\6&1", r"PCI\VEN_8086&DEV_A780\3&1", r"ROOT\DISPLAY\0000"];
        let adapters = adapters.map(|id| Adapter { id: id.into(), driver_version: Some("32.0.21025.10016".into()) });
        machine.system.windows = Some(Windows { adapters: adapters.into(), watchdog_seconds: None });
        machine.set("SYSTEMROOT", "/Windows").write("/Windows/System32/amdhip64.dll", "");
        machine.write("/Windows/System32/amdhip64_6.dll", "").sees((6, 4), &["gfx1201"]);
        machine
    }

    pub fn write(&mut self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> &mut Self {
        fs::write(self.make_room(path), contents).unwrap();
        self
    }

    pub fn link(&mut self, path: impl AsRef<Path>, target: impl AsRef<Path>) -> &mut Self {
        symlink(self.system.locate(target), self.make_room(path)).unwrap();
        self
    }

    fn make_room(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = self.system.locate(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path);
        path
    }

    pub fn remove(&mut self, path: impl AsRef<Path>) -> &mut Self {
        let path = self.system.locate(path);
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
        self
    }

    pub fn set(&mut self, name: &str, value: &str) -> &mut Self {
        self.system.variables.insert(name.into(), value.into());
        self
    }

    /// Writes each `name=value` of `files` into `folder`.
    pub fn fill(&mut self, folder: &str, files: &str) -> &mut Self {
        let files = files.split(';').map(|file| file.trim().split_once('=').unwrap());
        files.fold(self, |machine, (name, value)| machine.write(format!("{folder}/{name}"), format!("{value}\n")))
    }

    pub fn device_file(&mut self, path: &str, mode: u32) -> &mut Self {
        self.write(path, "");
        fs::set_permissions(self.system.locate(path), Permissions::from_mode(mode)).unwrap();
        self
    }

    /// Names the group that the device files happen to have, and returns its number.
    pub fn render_group(&mut self, members: &str) -> u32 {
        let gid = self.system.locate("/dev/kfd").metadata().unwrap().gid();
        self.write("/etc/group", format!("users:x:70001:\nrender:x:{gid}:{members}\n"));
        gid
    }

    fn add_pci(&mut self, path: &str, files: &str) -> &mut Self {
        self.fill(path, files).link(Path::new("/sys/bus/pci/devices").join(Path::new(path).file_name().unwrap()), path)
    }

    fn add_gpu(&mut self, path: &str, id: u32, node: u32, location: u32, target: u32) -> &mut Self {
        let minor = 127 + node;
        let properties = format!(
            "simd_count 128\ngfx_target_version {target}\nlocation_id {location}\ndomain 0\ndrm_render_minor {minor}\ncwsr_size 9\n"
        );
        self.add_pci(path, &format!("vendor=0x1002; class=0x030000; device={id:#x}; gpu_busy_percent=0"))
            .link(format!("{path}/driver"), "/sys/bus/pci/drivers/amdgpu")
            .write("/sys/module/amdgpu/initstate", "live\n")
            .write(
                format!("{NODES}/0/properties"),
                "cpu_cores_count 16\nsimd_count 0\nlocation_id 0\ndrm_render_minor 0\n",
            )
            .write(format!("{NODES}/{node}/properties"), properties)
            .device_file("/dev/kfd", 0o666)
            .device_file(&format!("/dev/dri/renderD{minor}"), 0o666)
    }

    fn add_card(&mut self) -> &mut Self {
        let link = |most, now| {
            format!(
                "max_link_width=16; current_link_width=16; max_link_speed={most} GT/s PCIe; current_link_speed={now} GT/s PCIe"
            )
        };
        let inner = Path::new(CARD).parent().unwrap().to_str().unwrap();
        self.add_pci(SLOT, &format!("vendor=0x1022; class=0x060400; {}", link("16.0", "2.5")))
            .add_pci(EDGE, &format!("vendor=0x1002; class=0x060400; {}", link("32.0", "2.5")))
            .add_pci(inner, &format!("vendor=0x1002; class=0x060400; {}", link("32.0", "32.0")))
            .add_pci(&format!("{inner}/0000:03:00.1"), "vendor=0x1002; class=0x040300")
            .add_gpu(CARD, 0x7550, 1, 0x0300, 120001)
            .fill(CARD, &link("32.0", "32.0"))
            .fill(
                CARD,
                "mem_info_vram_total=17095983104; mem_info_vis_vram_total=17095983104; mem_info_vram_used=900000000",
            )
            .fill(CARD, "fw_version/mes_fw_version=0x00000083")
    }

    fn add_integrated(&mut self, id: u32, target: u32) -> &mut Self {
        self.add_gpu(INTEGRATED, id, 2, 0xc500, target)
            .fill(
                INTEGRATED,
                "mem_info_vram_total=536870912; mem_info_vis_vram_total=67108864; mem_info_vram_used=530000000",
            )
            .fill(INTEGRATED, "mem_info_gtt_total=33285996544; fw_version/mes_fw_version=0x00000086")
    }

    fn add_rocm(&mut self) -> &mut Self {
        let hip = format!("{ROCM}/libamdhip64.so.7.1.70100");
        self.write(&hip, "").link(format!("{ROCM}/libamdhip64.so.7"), &hip).link("/usr/lib/libamdhip64.so.7", &hip);
        self.write(format!("{ROCM}/libhsa-runtime64.so.1"), "").link("/opt/rocm", "/opt/rocm-7.1.0")
    }

    /// The runtime sees these GPUs, and the launch passes on the last.
    pub fn sees(&mut self, version: Version, targets: &[&str]) -> &mut Self {
        let device = |(ordinal, &gfx): (usize, &&str)| Properties {
            ordinal,
            name: "AMD Radeon".into(),
            target: gfx.into(),
            memory: 16 << 30,
            compute_units: 32,
            integrated: is_integrated(gfx),
        };
        let devices =
            Some(Vec::from_iter(targets.iter().enumerate().map(device))).filter(|devices| !devices.is_empty());
        let mapped = match self.system.windows {
            None => ["libamdhip64.so.7.1.70100", "libhsa-runtime64.so.1"].map(|name| Path::new(ROCM).join(name)).into(),
            Some(_) => [].into(),
        };
        let devices = devices.ok_or("it finds no AMD GPU".into());
        self.probe.runtimes =
            vec![Runtime { path: "libamdhip64.so.7".into(), version: Some(version), devices, mapped }];
        self.opens(targets.last().copied())
    }

    pub fn sees_nothing(&mut self) -> &mut Self {
        self.sees((7, 1), &[])
    }

    /// `None` is the CPU.
    pub fn opens(&mut self, target: Option<&str>) -> &mut Self {
        let name = String::from(target.map_or("cpu", |target| if target == "nvidia" { "cuda:0" } else { "hip:0" }));
        self.probe.opened = Some(Ok(Opened { description: name.clone(), name, target: target.map(String::from) }));
        self.probe.launch = target.map(|_| Ok("matmul".into()));
        self
    }

    /// The findings must be exactly these, and the report must say each of `parts`.
    #[track_caller]
    pub fn gives(&self, expected: &[(Problem, Severity)], parts: &[&str]) -> String {
        let facts = Facts { built: self.built.clone(), ..Facts::gather(&self.system) };
        let diagnosis = diagnose(&facts, &self.probe);
        let found = Vec::from_iter(diagnosis.findings.iter().map(|finding| (finding.problem, finding.severity)));
        let report = Report::of_machine(diagnosis, &facts.setting, &Redactor::new(&self.system, "")).to_string();
        println!("{report}");
        assert_eq!(found, expected);
        assert_eq!(parts.iter().find(|part| !report.contains(**part)), None);
        report
    }

    #[track_caller]
    pub fn fails(&self, problem: Problem, parts: &[&str]) -> String {
        self.gives(&[(problem, Severity::Fault)], parts)
    }

    #[track_caller]
    pub fn warns(&self, problem: Problem, parts: &[&str]) {
        self.gives(&[(problem, Severity::Warning)], parts);
    }

    #[track_caller]
    pub fn is_healthy(&self) {
        self.gives(&[], &["No problem was found", "launch       ok"]);
    }
}
