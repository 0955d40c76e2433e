//! Finds a HIP runtime, and the devices that it sees.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use super::hip_loaded::already_loaded;
pub use super::hip_version::{OLDEST_RUNTIME, Version, oldest_runtime_for};
use super::system::{self, Address};
use super::{
    Api, Find, Found, Handle, OpenError, Properties, Runtime, Status, from_c_string, function_table, hip_version,
    keep_open, open_for_now,
};

function_table!(Functions {
    init: fn(c_uint) -> Status = ["hipInit"];
    device_count: fn(*mut c_int) -> Status = ["hipGetDeviceCount"];
    get_device: fn(*mut c_int) -> Status = ["hipGetDevice"];
    set_device: fn(c_int) -> Status = ["hipSetDevice"];
    error_string: fn(Status) -> *const c_char = ["hipGetErrorString"];
});

// From HIP 6 on, the plain name keeps HIP 5's struct.
function_table!(GetProperties {
    get: fn(*mut u8, c_int) -> Status = ["hipGetDevicePropertiesR0600", "hipGetDeviceProperties"];
});

function_table!(GetVersion {
    get: fn(*mut c_int) -> Status = ["hipRuntimeGetVersion"];
});

function_table!(GetBusId {
    get: fn(*mut c_char, c_int, c_int) -> Status = ["hipDeviceGetPCIBusId"];
});

/// Where `hipGetDevicePropertiesR0600` puts Windows' id of the adapter.
const LUID_OFFSET: usize = 272;
/// The offsets in `hipDeviceProp_t` of the memory, the compute units, `integrated` and the gfx name, for each function.
pub const PROPERTY_OFFSETS: [[usize; 4]; 2] = [[288, 388, 396, 1160], [256, 336, 652, 396]];

const NO_DEVICE: Status = 100;
/// HIP 5 returns this instead of `NO_DEVICE`.
const INVALID_DEVICE: Status = 101;

/// Newest first. Distributions often ship no unversioned link, and Windows keeps several versions side by side.
pub(super) const LIBRARY_NAMES: &[&str] = if cfg!(windows) {
    &["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"]
} else {
    &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"]
};

const NO_RUNTIME_REMEDY: &str = if cfg!(windows) {
    "Install AMD's display driver, which includes it."
} else {
    "Install it (hip-runtime-amd from AMD or on Arch, rocm-hip on Fedora; `lanefuse doctor` says whether Debian's or \
     Ubuntu's own is recent enough), or set ROCM_PATH. No compiler or maths library is needed."
};

const OLD_RUNTIME_REMEDY: &str = if cfg!(windows) {
    "Install AMD's latest display driver, which includes HIP."
} else {
    "Install a later HIP runtime (hip-runtime-amd, from AMD's repository if the distribution's is too old), or set \
     ROCM_PATH to one. `lanefuse doctor` gives the commands."
};

const OLD_LOADED_RUNTIME_REMEDY: &str =
    "This process had already loaded that runtime, so update the program or the PyTorch that brought it.";

const NO_DEVICE_REMEDY: &str = if cfg!(windows) {
    "Check that the display driver is recent enough for the card, and that HIP_VISIBLE_DEVICES does not hide it."
} else {
    "Check that the amdgpu driver is loaded, that you may open /dev/kfd and /dev/dri/renderD* (join the groups render \
     and video), and that HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES do not hide the card."
};

struct Hip {
    functions: Functions,
    ordinal: c_int,
    address: Address,
}

impl Runtime for Hip {
    fn own_device(&self) -> Handle {
        self.ordinal as Handle
    }

    fn current_device(&self, device: &mut Handle) -> Status {
        let mut ordinal = 0;
        // SAFETY: the pointer is to a local.
        let status = unsafe { (self.functions.get_device)(&mut ordinal) };
        *device = ordinal as Handle;
        status
    }

    fn set_current_device(&self, device: Handle) -> Status {
        // SAFETY: takes no pointer.
        unsafe { (self.functions.set_device)(device as c_int) }
    }

    fn free_by_system(&self, total: usize) -> Option<usize> {
        system::free_memory(&self.address, total)
    }

    fn describe(&self, status: Status) -> String {
        // SAFETY: returns a static string for any code.
        let text = unsafe { from_c_string((self.functions.error_string)(status)) };
        // Old runtimes say 209 and new ones 200 for code that is not this GPU's.
        let remedy = if matches!(status, 200 | 209) { "; unset HSA_OVERRIDE_GFX_VERSION, or update HIP" } else { "" };
        text + remedy
    }
}

/// The devices of the first runtime that has any and is recent enough. The runtime itself applies the visibility variables.
pub fn devices() -> Result<Vec<Found>, OpenError> {
    let (mut missing, mut useless) = (String::new(), None);
    for library in libraries() {
        let path = library.path().display();
        match library.load() {
            Ok(Survey { devices: Ok(devices), .. }) => return Ok(devices),
            Ok(Survey { devices: Err(reason), is_too_old, .. }) => {
                let (variables, remedy) = match is_too_old {
                    true if already_loaded().is_some() => (String::new(), OLD_LOADED_RUNTIME_REMEDY),
                    true => (String::new(), OLD_RUNTIME_REMEDY),
                    false => (under_visibility_variables(), NO_DEVICE_REMEDY),
                };
                let cause = format!("{path} was loaded, but {reason}{variables}");
                useless.get_or_insert(OpenError { cause, remedy: remedy.into() });
            }
            Err(reason) => missing += &format!("\n  {path}: {reason}"),
        }
    }
    Err(useless.unwrap_or_else(|| OpenError {
        cause: "no HIP runtime was found".into(),
        remedy: format!("{NO_RUNTIME_REMEDY} Tried:{missing}"),
    }))
}

/// The variables that hide GPUs from HIP.
pub const VISIBILITY_VARIABLES: [&str; 4] =
    ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];

/// Those of them that `lookup` finds, each as `NAME=value`.
pub fn visibility_variables(lookup: impl Fn(&str) -> Option<String>) -> Vec<String> {
    VISIBILITY_VARIABLES.into_iter().filter_map(|name| Some(format!("{name}={}", lookup(name)?))).collect()
}

/// A phrase to end a message about the devices that HIP sees. It names the visibility variables that are set, if any.
pub fn under_visibility_variables() -> String {
    let set = visibility_variables(|name| env::var(name).ok());
    if set.is_empty() { String::new() } else { format!(" with {}", set.join(" and ")) }
}

/// Whether GPUs of this target are part of a processor. Not every runtime sets `integrated` for them.
pub fn is_integrated(gfx: &str) -> bool {
    let vega = ["gfx902", "gfx909", "gfx90c"];
    let rdna2 = ["gfx1033", "gfx1035", "gfx1036", "gfx1037"];
    let rdna3 = ["gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"];
    vega.contains(&gfx) || rdna2.contains(&gfx) || rdna3.contains(&gfx)
}

/// A place where the runtime may be.
pub struct Library(PathBuf);

/// What a runtime says once it is loaded.
pub struct Survey<Device = Properties> {
    /// `None` if it does not tell.
    pub version: Option<Version>,
    /// At least one, or why there is none that it can serve.
    pub devices: Result<Vec<Device>, String>,
    /// Whether that reason is its version.
    pub is_too_old: bool,
}

impl Library {
    /// A file, or a bare name for the loader to look up.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Loads and starts the runtime, for the rest of the process. An error is the loader's.
    pub fn survey(&self) -> Result<Survey, String> {
        let Survey { version, devices, is_too_old } = self.load()?;
        let devices = devices.map(|all| all.into_iter().map(|found| found.properties).collect());
        Ok(Survey { version, devices, is_too_old })
    }

    fn load(&self) -> Result<Survey<Found>, String> {
        // The loader's messages repeat the path.
        let shorten = |reason: String| reason.trim_start_matches(&format!("{}: ", self.0.display())).to_string();
        // SAFETY: a library of this name is the HIP runtime.
        let library = unsafe { open_for_now(&self.0) }.map_err(shorten)?;
        // A runtime does not list a GPU that it does not know. So the GPUs that Linux lists count too, unless the user
        // has hidden some.
        let mut targets = if under_visibility_variables().is_empty() { system::targets() } else { Vec::new() };
        // Asking a runtime for its version starts it, and then it cannot be unloaded. Its HSA library would stay in the
        // process, where the next runtime would find that instead of its own. So the version in the file's name is
        // checked first.
        if let Some(too_old) = Survey::too_old(hip_version::in_file_name(&library), &targets) {
            return Ok(too_old);
        }
        let find = keep_open(library);
        // SAFETY: so its functions have HIP's signatures, and it is never unloaded.
        let (mut devices, version) = unsafe { (devices_of(&find), GetVersion::load(&find, 0)) };
        for Found { properties, .. } in devices.iter_mut().flatten() {
            properties.integrated |= is_integrated(&properties.target);
        }
        let mut number = 0;
        // SAFETY: the pointer is to a local.
        let answered = version.is_ok_and(|version| unsafe { (version.get)(&mut number) } == 0);
        let version = (number as u32 / 10_000_000, number as u32 / 100_000 % 100);
        let version = (answered && version.0 > 0).then_some(version);
        // On Windows the runtime comes with the card's driver, and can support new cards under an old version number.
        if !cfg!(windows) {
            targets.extend(devices.iter().flatten().map(|found| found.properties.target.clone()));
        }
        Ok(Survey::too_old(version, &targets).unwrap_or(Survey { version, devices, is_too_old: false }))
    }
}

impl Survey<Found> {
    /// `None` unless the version is known to be too old for a machine with these GPUs.
    fn too_old(version: Option<Version>, targets: &[String]) -> Option<Self> {
        Some(Self { version, devices: Err(hip_version::why_too_old(version?, targets)?), is_too_old: true })
    }
}

/// The runtime that the process has already loaded, and then no other. Without one, every place where one may be.
pub fn libraries() -> impl Iterator<Item = Library> {
    already_loaded().map_or_else(installed, |path| vec![Library(path.clone())]).into_iter()
}

/// Every name on the loader's own path, and then in each folder where HIP is installed.
fn installed() -> Vec<Library> {
    // An empty variable must not come to mean the current folder.
    let from_variable = |name, below| Some(path::absolute(env::var_os(name)?).ok()?.join(below));
    let mut folders = vec![PathBuf::new()];
    if cfg!(windows) {
        folders.extend(from_variable("HIP_PATH", "bin"));
    } else {
        folders.extend(from_variable("ROCM_PATH", "lib"));
        folders.push("/opt/rocm/lib".into());
        folders.extend(newest_first(Path::new("/opt"), "rocm-"));
        folders.extend(newest_first(Path::new("/opt/rocm"), "core-"));
    }
    folders.into_iter().flat_map(|folder| LIBRARY_NAMES.iter().map(move |name| Library(folder.join(name)))).collect()
}

/// The `lib` of each folder in `parent` whose name is `prefix` and a version.
fn newest_first(parent: &Path, prefix: &str) -> Vec<PathBuf> {
    let versioned = fs::read_dir(parent).into_iter().flatten().flatten().filter_map(|entry| {
        let name = entry.file_name();
        let version = name.to_str()?.strip_prefix(prefix)?.split('.').map(|part| part.parse::<u32>().ok());
        Some((Vec::from_iter(version), entry.path().join("lib")))
    });
    let mut folders = Vec::from_iter(versioned);
    folders.sort();
    folders.into_iter().rev().map(|(_, folder)| folder).collect()
}

/// At least one device.
///
/// # Safety
///
/// `find` must give HIP's functions, which must stay loaded.
pub unsafe fn devices_of(find: Find) -> Result<Vec<Found>, String> {
    // SAFETY: passed on to the caller.
    let functions = unsafe { Functions::load(find, 0)? };
    let describe = |status| Hip { functions, ordinal: 0, address: Address::default() }.describe(status);
    let check = |status| match status {
        0 => Ok(()),
        NO_DEVICE | INVALID_DEVICE => Err("it finds no AMD GPU".to_string()),
        _ => Err(format!("it fails with error {status}: {}", describe(status))),
    };
    let mut count = 0;
    // SAFETY: the only pointer is to a local.
    unsafe { check((functions.init)(0)).and_then(|()| check((functions.device_count)(&mut count)))? };
    check(if count > 0 { 0 } else { NO_DEVICE })?;

    let version = usize::from(find("hipGetDevicePropertiesR0600").is_none());
    // SAFETY: passed on to the caller.
    let (api, properties) = unsafe { (Api::load(find, 0)?, GetProperties::load(find, version)?) };
    // SAFETY: passed on to the caller.
    let bus_id = unsafe { GetBusId::load(find, 0) }.ok();
    let device = |ordinal| {
        #[repr(align(8))]
        struct Buffer([u8; 4096]);
        let bytes = &mut Buffer([0; 4096]).0;
        // SAFETY: the buffer is larger than either struct.
        check(unsafe { (properties.get)(bytes.as_mut_ptr(), ordinal) })?;
        let properties = read_properties(bytes, PROPERTY_OFFSETS[version], ordinal as usize);
        let pci = bus_id.and_then(|bus_id| {
            let mut text = [0; 32];
            // SAFETY: it writes at most so many bytes, which leaves the last zero.
            unsafe { ((bus_id.get)(text.as_mut_ptr(), 31, ordinal) == 0).then(|| from_c_string(text.as_ptr())) }
        });
        let luid = bytes[LUID_OFFSET..].first_chunk().filter(|_| version == 0).map(|&luid| u64::from_le_bytes(luid));
        Ok(Found { api, runtime: Box::new(Hip { functions, ordinal, address: Address { pci, luid } }), properties })
    };
    (0..count).map(device).collect()
}

fn read_properties(bytes: &[u8], [memory, compute_units, integrated, gfx]: [usize; 4], ordinal: usize) -> Properties {
    let number =
        |at: usize, size: usize| bytes[at..at + size].iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
    let text = |at: usize| CStr::from_bytes_until_nul(&bytes[at..]).unwrap_or_default().to_string_lossy();
    Properties {
        ordinal,
        name: text(0).into(),
        // The name goes on with features, as in gfx942:sramecc+:xnack-.
        target: text(gfx).split(':').next().unwrap_or_default().into(),
        memory: number(memory, 8),
        compute_units: number(compute_units, 4).max(1),
        integrated: number(integrated, 4) != 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn installs_are_ordered_by_number() {
        let parent = tempfile::tempdir().unwrap();
        for name in ["rocm-7.2.1", "rocm-10.0", "rocm-7.14", "other"] {
            fs::create_dir(parent.path().join(name)).unwrap();
        }
        let expected = ["rocm-10.0", "rocm-7.14", "rocm-7.2.1"].map(|name| parent.path().join(name).join("lib"));
        assert_eq!(newest_first(parent.path(), "rocm-"), expected);
    }
}
