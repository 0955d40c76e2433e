//! From a device's name to the device.

use std::ffi::c_void;

use super::{Device, Executor, Gpu, Pool};
use crate::catalog::{BUILDS, Build};
use crate::driver::{self, Driver, Found, Handle, OpenError, Properties};
use crate::targets::{NVIDIA, family_of};
use crate::{Error, Result};

impl Device {
    /// The processor. Each call makes a device of its own, whose tensors do not mix with another's.
    pub fn cpu() -> Self {
        Self::new("cpu".into(), None, Executor::Cpu, Pool::new(usize::MAX, true))
    }

    /// Opens a device by name.
    ///
    /// | Name | Device |
    /// |---|---|
    /// | `auto` | An AMD GPU, else an NVIDIA one, else the CPU, with a `tracing` warning that says why |
    /// | `hip`, `hip:N` | An AMD GPU: the best one (a discrete card before an integrated GPU), or number N |
    /// | `cuda`, `cuda:N` | An NVIDIA GPU, with the feature `cuda` |
    /// | `sim:gfx1151` | A simulated AMD GPU, with the feature `sim`; also gfx1031, gfx1201 and gfx942 |
    /// | `cpu` | The processor |
    ///
    /// If the process has loaded a HIP runtime before the first call, as PyTorch does, then that runtime is used, and no
    /// other.
    pub fn open(name: &str) -> Result<Self> {
        let found = match name {
            "cpu" => return Ok(Self::cpu()),
            "auto" => match find_any() {
                Ok(found) => found,
                Err(cause) => {
                    tracing::warn!("using the CPU, because {cause}; `lanefuse doctor` gives the remedy");
                    return Ok(Self::cpu());
                }
            },
            _ => find(name).map_err(|reason| unavailable(name, reason))?,
        };
        // SAFETY: no stream is given.
        unsafe { start(found, None) }
    }

    /// Opens a GPU as [`open`](Self::open) does, and queues all work on a stream that another library owns.
    ///
    /// # Safety
    ///
    /// `stream` must be a `hipStream_t` or `CUstream` of that GPU, or null for its default stream, from the runtime that
    /// this crate loads. It must outlive the device and all of its tensors.
    pub unsafe fn open_on_stream(name: &str, stream: *mut c_void) -> Result<Self> {
        let found = find(name).map_err(|reason| unavailable(name, reason))?;
        // SAFETY: passed on to the caller.
        unsafe { start(found, Some(stream.expose_provenance())) }
    }
}

fn unavailable(device: &str, error: OpenError) -> Error {
    Error::DeviceUnavailable { device: device.into(), reason: error.to_string() }
}

/// # Safety
///
/// As for `Driver::new`.
unsafe fn start((found, build): (Found, &'static Build), stream: Option<Handle>) -> Result<Device> {
    let Found { api, runtime, properties } = found;
    let name = match build {
        Build { simulated: true, target, .. } => format!("sim:{target}"),
        Build { target: NVIDIA, .. } => format!("cuda:{}", properties.ordinal),
        _ => format!("hip:{}", properties.ordinal),
    };
    // A cache would hide the simulator's guards and poison.
    let pool = Pool::new(usize::MAX, !build.simulated);
    let gpu = Gpu::new(build, properties)?;
    // SAFETY: passed on to the caller.
    let driver = unsafe { Driver::new(api, runtime, stream)? };
    Ok(Device::new(name, Some(gpu), Executor::Gpu(driver.into()), pool))
}

/// An AMD GPU, else an NVIDIA one, else why neither.
fn find_any() -> Result<(Found, &'static Build), String> {
    let found = find("hip").map_err(|amd| amd.cause);
    #[cfg(feature = "cuda")]
    if let Err(amd) = &found
        && driver::cuda::is_installed()
    {
        return find("cuda").map_err(|nvidia| format!("{amd}, and {}", nvidia.cause));
    }
    found
}

/// A GPU and its kernels.
fn find(name: &str) -> Result<(Found, &'static Build), OpenError> {
    let refuse = |cause: &str| Err(cause.to_string().into());
    let (kind, detail) = name.split_once(':').map_or((name, None), |(kind, detail)| (kind, Some(detail)));
    let found = match (kind, detail, detail.map(str::parse::<usize>).transpose()) {
        ("hip", _, Ok(ordinal)) => {
            let mut devices = driver::hip::devices()?;
            let properties: Vec<_> = devices.iter().map(|found| &found.properties).collect();
            let index = ordinal.unwrap_or_else(|| best(&properties, |gfx| Build::find(gfx, false).is_some()));
            if index >= devices.len() {
                let (count, variables) = (devices.len(), driver::hip::under_visibility_variables());
                return refuse(&format!("HIP sees {count} devices{variables}, which are numbered from 0"));
            }
            if ordinal.is_none()
                && properties[index].integrated
                && let Some(card) = properties.iter().find(|device| !device.integrated)
                && Build::find(&properties[index].target, false).is_some()
            {
                tracing::warn!("using the integrated GPU, because {}", no_kernels(&card.target).cause);
            }
            devices.swap_remove(index)
        }
        #[cfg(feature = "cuda")]
        ("cuda", _, Ok(ordinal)) => driver::cuda::device(ordinal.unwrap_or(0))?,
        #[cfg(not(feature = "cuda"))]
        ("cuda", ..) => return refuse("this build lacks the feature `cuda`"),
        #[cfg(simulator)]
        ("sim", Some(gfx), _) => driver::sim::device(gfx)?,
        #[cfg(not(simulator))]
        ("sim", ..) => {
            return refuse("this build has no simulator, which needs the feature `sim`, clang and x86-64 Linux");
        }
        _ => return refuse("a device is auto, cpu, hip, hip:N, cuda, cuda:N or sim:GFX, as in sim:gfx1151"),
    };
    let build =
        Build::find(&found.properties.target, kind == "sim").ok_or_else(|| no_kernels(&found.properties.target))?;
    Ok((found, build))
}

/// An integrated GPU can claim more memory than the card beside it, and is far slower.
fn best(devices: &[&Properties], has_kernels: impl Fn(&str) -> bool) -> usize {
    let merit = |device: &&&Properties| (has_kernels(&device.target), !device.integrated, device.memory);
    devices.iter().rev().max_by_key(merit).map_or(0, |device| device.ordinal)
}

/// Why there is no build for `gfx`, and how to get one.
pub fn no_kernels(gfx: &str) -> OpenError {
    let built: Vec<_> = BUILDS.iter().filter(|build| !build.simulated).map(|build| build.target).collect();
    let (cause, steps) = if family_of(gfx).is_none() && gfx != NVIDIA {
        let steps = "If it belongs to RDNA 2, 3 or 4 or to CDNA, add it to src/targets.rs (docs/kernels.md says how) and \
                     build";
        (format!("{gfx} is not a supported target"), steps)
    } else if built.is_empty() {
        ("this build has no GPU kernels".into(), "Install clang and lld, and build again")
    } else {
        (format!("this build has kernels for {}, but not {gfx}", built.join(", ")), "Build again")
    };
    OpenError { cause, remedy: format!("{steps} with LANEFUSE_GFX={gfx}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(ordinal: usize, gfx: &str, integrated: bool, gibibytes: usize) -> Properties {
        Properties {
            ordinal,
            name: "".into(),
            target: gfx.into(),
            memory: gibibytes << 30,
            compute_units: 8,
            integrated,
        }
    }

    #[test]
    fn a_card_comes_before_an_integrated_gpu_with_more_memory() {
        assert_eq!(best(&[&device(0, "gfx1036", true, 31), &device(1, "gfx1201", false, 16)], |_| true), 1);
        assert_eq!(best(&[&device(0, "gfx1151", true, 96)], |_| true), 0);
        assert_eq!(best(&[&device(0, "gfx1100", false, 24), &device(1, "gfx1100", false, 24)], |_| true), 0);
        assert_eq!(best(&[&device(0, "gfx803", false, 8), &device(1, "gfx1103", true, 4)], |gfx| gfx != "gfx803"), 1);
    }
}
