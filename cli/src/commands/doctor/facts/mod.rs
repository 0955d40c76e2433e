//! Gathers what a machine's files and environment tell. Nothing here judges, and nothing loads a runtime.

mod cards;
mod collectives;
mod system;
pub mod windows;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{env, fs};

use lanefuse::internal::BUILDS;
use lanefuse::internal::hip::visibility_variables;

pub use self::cards::{Card, Lanes};
pub use self::collectives::Collectives;
pub use self::system::System;
use self::system::field;
pub use self::windows::{WATCHDOG_KEY, Windows};
use super::gpus::Version;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Platform {
    Linux,
    Wsl,
    Windows,
}

/// A family of distributions. Where the name of its HIP runtime's package holds the version, with that version.
#[derive(Clone, Copy)]
pub enum Distribution {
    Debian(Option<Version>),
    Ubuntu(Option<Version>),
    Fedora,
    Arch,
    Suse,
    Other,
}

/// What a remedy depends on.
#[derive(Clone)]
pub struct Setting {
    pub platform: Platform,
    pub distribution: Distribution,
    pub in_container: bool,
    /// The system's name and its kernel's version.
    pub description: String,
}

pub struct Facts {
    pub setting: Setting,
    pub cards: Vec<Card>,
    pub driver: KernelDriver,
    /// Those of /dev/kfd, /dev/dri/renderD* and /dev/dxg that exist.
    pub device_files: BTreeMap<PathBuf, DeviceFile>,
    /// Every HIP and HSA library, once however many links it has.
    pub libraries: BTreeSet<PathBuf>,
    pub collectives: Collectives,
    /// Each as `NAME=value`.
    pub visibility: Vec<String>,
    pub gfx_override: Option<String>,
    /// The targets that this program has kernels for.
    pub built: Vec<&'static str>,
    /// Total and available, in bytes.
    pub ram: Option<(u64, u64)>,
    pub kernel_log: Option<String>,
    pub windows: Option<Windows>,
}

pub struct KernelDriver {
    pub loaded: bool,
    pub hides_a_node: bool,
    /// The settings that keep it from loading, each with its place.
    pub blockers: Vec<String>,
    /// The module that is installed in place of the kernel's own.
    pub out_of_tree: Option<PathBuf>,
    /// Why the kernel loads signed modules only.
    pub signatures_needed: Option<String>,
}

pub struct DeviceFile {
    pub may_open: bool,
    pub mode: u32,
    pub gid: u32,
    pub group: Option<String>,
    /// Whether /etc/group lists the user in that group.
    pub user_is_listed: bool,
    pub process_is_member: bool,
}

impl Facts {
    pub fn gather(system: &System) -> Self {
        let setting = Setting::gather(system);

        let nodes = ["/dev/kfd".into(), "/dev/dxg".into()].into_iter().chain(system.list("/dev/dri", "renderD"));
        Self {
            cards: system.windows.as_ref().map_or_else(|| cards::of_linux(system), cards::of_windows),
            driver: KernelDriver::gather(system),
            device_files: nodes
                .filter_map(|path: PathBuf| DeviceFile::gather(system, &path).map(|file| (path, file)))
                .collect(),
            libraries: if setting.platform == Platform::Windows { dlls(system) } else { shared_objects(system) },
            collectives: Collectives::gather(system),
            visibility: visibility_variables(|name| system.variable(name).map(String::from)),
            gfx_override: system.variable("HSA_OVERRIDE_GFX_VERSION").filter(|text| !text.is_empty()).map(String::from),
            built: BUILDS.iter().filter(|build| !build.simulated).map(|build| build.target).collect(),
            ram: system.ram(),
            kernel_log: system.kernel_log(),
            windows: system.windows.clone(),
            setting,
        }
    }
}

impl Setting {
    pub fn gather(system: &System) -> Self {
        if system.windows.is_some() {
            return Self::windows();
        }
        let (os, kernel) = (system.text("/etc/os-release").unwrap_or_default(), kernel_release(system));
        let packaged = match field(&os, "UBUNTU_CODENAME=").or(field(&os, "VERSION_CODENAME=")) {
            Some("bookworm") => Some((5, 2)),
            Some("trixie" | "noble" | "oracular" | "plucky" | "questing") => Some((5, 7)),
            Some("resolute") => Some((7, 1)),
            _ => None,
        };
        let mut family =
            ["ID=", "ID_LIKE="].into_iter().filter_map(|key| field(&os, key)).flat_map(str::split_whitespace);
        let distribution = family.find_map(|name| match name {
            "ubuntu" => Some(Distribution::Ubuntu(packaged)),
            "debian" => Some(Distribution::Debian(packaged)),
            "fedora" => Some(Distribution::Fedora),
            "arch" => Some(Distribution::Arch),
            "suse" | "opensuse" => Some(Distribution::Suse),
            _ => None,
        });
        let in_container = ["/.dockerenv", "/run/.containerenv"].iter().any(|mark| system.has(mark))
            || ["container", "KUBERNETES_SERVICE_HOST"].iter().any(|name| system.variable(name).is_some());
        let (name, place) =
            (field(&os, "PRETTY_NAME=").unwrap_or("Linux"), if in_container { ", in a container" } else { "" });
        Self {
            platform: if kernel.to_lowercase().contains("microsoft") { Platform::Wsl } else { Platform::Linux },
            distribution: distribution.unwrap_or(Distribution::Other),
            in_container,
            description: format!("{name}, kernel {kernel}{place}"),
        }
    }

    pub fn windows() -> Self {
        let description = "Windows".into();
        Self { platform: Platform::Windows, distribution: Distribution::Other, in_container: false, description }
    }
}

fn kernel_release(system: &System) -> String {
    system.text("/proc/sys/kernel/osrelease").unwrap_or_else(|| "unknown".into())
}

impl KernelDriver {
    fn gather(system: &System) -> Self {
        let command_line = system.text("/proc/cmdline").unwrap_or_default();
        let blocks = |word: &&str| {
            matches!(*word, "nomodeset" | "amdgpu.modeset=0")
                || word.split_once("blacklist=").is_some_and(|(_, names)| names.split(',').any(|name| name == "amdgpu"))
        };
        let words = command_line.split_whitespace().filter(blocks);
        let mut blockers = Vec::from_iter(words.map(|word| format!("the kernel's command line has {word}")));
        for path in system.list("/etc/modprobe.d", "").iter().filter(|path| path.extension() == Some("conf".as_ref())) {
            let text = system.text(path).unwrap_or_default();
            if text.lines().any(|line| line.split_whitespace().take(2).eq(["blacklist", "amdgpu"])) {
                blockers.push(format!("{} has `blacklist amdgpu`", path.display()));
            }
        }

        let modules = Path::new("/lib/modules").join(kernel_release(system));
        let mut out_of_tree = ["updates/dkms", "updates", "extra"]
            .iter()
            .flat_map(|folder| system.list(modules.join(folder), "amdgpu.ko"));

        // An EFI variable's value follows four bytes of attributes.
        let is_on = |path: &PathBuf| fs::read(system.locate(path)).is_ok_and(|bytes| bytes.get(4) == Some(&1));
        let secure_boot = system.list("/sys/firmware/efi/efivars", "SecureBoot-").iter().any(is_on);
        let signatures_needed = match system.text("/sys/kernel/security/lockdown") {
            Some(modes) if modes.contains("[none]") => None,
            _ if secure_boot => Some("Secure Boot is on".into()),
            modes => modes.map(|modes| format!("the kernel is locked down: {modes}")),
        };
        Self {
            loaded: system.has("/sys/module/amdgpu"),
            hides_a_node: cards::some_node_is_hidden(system),
            blockers,
            out_of_tree: out_of_tree.next(),
            signatures_needed,
        }
    }
}

impl DeviceFile {
    fn gather(system: &System, path: &Path) -> Option<Self> {
        let (mode, gid) = mode_and_gid(&system.locate(path).metadata().ok()?);
        let (groups, status) =
            (system.text("/etc/group").unwrap_or_default(), system.text("/proc/self/status").unwrap_or_default());
        let number = gid.to_string();
        // Each line is `name:password:gid:members`.
        let mut entries = groups.lines().map(|line| Vec::from_iter(line.split(':')));
        let entry = entries.find(|entry| entry.len() == 4 && entry[2] == number);
        let is_user = |name| Some(name) == system.variable("USER");
        let mut own_groups =
            ["Gid:", "Groups:"].into_iter().filter_map(|key| field(&status, key)).flat_map(str::split_whitespace);
        Some(Self {
            may_open: (system.may_open)(&system.locate(path)),
            mode,
            gid,
            group: entry.as_ref().map(|entry| entry[0].into()),
            user_is_listed: entry.is_some_and(|entry| entry[3].split(',').any(is_user)),
            process_is_member: own_groups.any(|own| own == number),
        })
    }
}

#[cfg(unix)]
fn mode_and_gid(metadata: &fs::Metadata) -> (u32, u32) {
    use std::os::unix::fs::MetadataExt;
    (metadata.mode() & 0o777, metadata.gid())
}

#[cfg(not(unix))]
fn mode_and_gid(_: &fs::Metadata) -> (u32, u32) {
    (0o666, 0)
}

/// The loader's folders, and those of each install of ROCm.
fn library_folders(system: &System) -> Vec<PathBuf> {
    let standard = ["/usr/lib", "/usr/lib64", "/usr/lib/x86_64-linux-gnu", "/usr/local/lib"];
    let mut folders = Vec::from(standard.map(PathBuf::from));
    folders.extend(system.variable("LD_LIBRARY_PATH").into_iter().flat_map(env::split_paths));
    for text in system.list("/etc/ld.so.conf.d", "").iter().filter_map(|path| system.text(path)) {
        folders.extend(text.lines().filter(|line| line.starts_with('/')).map(PathBuf::from));
    }
    let installs = [system.list("/opt", "rocm"), system.list("/opt/rocm", "core-")].into_iter().flatten();
    folders.extend(installs.chain(system.variable("ROCM_PATH").map(PathBuf::from)).map(|install| install.join("lib")));
    folders
}

fn shared_objects(system: &System) -> BTreeSet<PathBuf> {
    let folders = library_folders(system);
    let files = folders.iter().flat_map(|folder| [HIP, HSA].map(|name| system.list(folder, name))).flatten();
    files.filter_map(|path| system.resolve(path)).collect()
}

/// How the names of the two libraries of a Linux runtime start.
pub const HIP: &str = "libamdhip64.so";
pub const HSA: &str = "libhsa-runtime64.so";

/// The display driver's, and the SDK's.
fn dlls(system: &System) -> BTreeSet<PathBuf> {
    let places = [("SYSTEMROOT", "System32"), ("HIP_PATH", "bin")];
    let folders = places.into_iter().filter_map(|(name, below)| Some(Path::new(system.variable(name)?).join(below)));
    folders.flat_map(|folder| system.list(folder, "amdhip64")).collect()
}
