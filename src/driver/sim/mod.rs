//! A HIP runtime whose devices are simulated, one for each family. The HIP driver calls it as it would the real one.

mod launch;
mod memory;
mod streams;

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::LazyLock;

use super::hip::{PROPERTY_OFFSETS, devices_of};
use super::{Found, Handle, OUT_OF_MEMORY, Status};
use crate::catalog::{Build, Kernel};
use crate::targets::{Family, ONE_OF_EACH_FAMILY, family_of};

const MEMORY: usize = 16 << 30;
/// Few, so that small tests fill the device, yet enough for thin shapes to be split.
const COMPUTE_UNITS: u32 = 4;

const INVALID_VALUE: Status = 1;
const INVALID_DEVICE: Status = 101;
const NO_CODE_FOR_GPU: Status = 209;
const INVALID_HANDLE: Status = 400;
const NOT_FOUND: Status = 500;
const LAUNCH_FAILED: Status = 719;

/// HIP's variable for waiting after each launch, with which `selftest` finds the kernel that faults.
static SERIALISES: LazyLock<bool> =
    LazyLock::new(|| std::env::var("AMD_SERIALIZE_KERNEL").is_ok_and(|value| value == "2" || value == "3"));

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
    static FAULT: Cell<&'static CStr> = const { Cell::new(c"") };
}

/// The device, or the cause and the remedy.
pub fn device(gfx: &str) -> Result<Found, String> {
    if !(is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")) {
        return Err("the simulator needs a processor with AVX2".into());
    }
    // SAFETY: each function that `symbol` gives has the signature of its namesake in HIP.
    let devices = unsafe { devices_of(&symbol)? };
    let unknown = || format!("the simulated targets are {}", ONE_OF_EACH_FAMILY.join(", "));
    devices.into_iter().find(|found| found.properties.target == gfx).ok_or_else(unknown)
}

/// The simulator's version of a function of HIP's.
pub fn symbol(name: &str) -> Option<*const c_void> {
    Some(match name {
        "hipInit" => init as _,
        "hipGetDeviceCount" => device_count as _,
        "hipGetDevice" => get_device as _,
        "hipSetDevice" => set_device as _,
        "hipGetDevicePropertiesR0600" => properties as _,
        "hipGetErrorString" => error_string as _,
        "hipMalloc" => allocate as _,
        "hipFree" => free as _,
        "hipHostMalloc" => allocate_pinned as _,
        "hipHostFree" => free as _,
        "hipMemGetInfo" => memory_info as _,
        "hipMemcpyHtoDAsync" => upload as _,
        "hipMemcpyDtoHAsync" => download as _,
        "hipMemsetD8Async" => fill as _,
        "hipModuleLoadData" => load_module as _,
        "hipModuleGetFunction" => function as _,
        "hipModuleLaunchKernel" => launch_kernel as _,
        "hipModuleUnload" => unload_module as _,
        "hipStreamCreateWithFlags" => streams::create_stream as _,
        "hipStreamDestroy" => streams::destroy_stream as _,
        "hipStreamSynchronize" => streams::synchronize as _,
        "hipEventCreateWithFlags" => streams::create_event as _,
        "hipStreamWaitEvent" => streams::wait_for_event as _,
        "hipEventRecord" => streams::record_event as _,
        "hipEventSynchronize" => streams::synchronize_event as _,
        "hipEventDestroy" => streams::destroy_event as _,
        // No time is modelled.
        "hipEventElapsedTime" => elapsed as _,
        _ => return None,
    })
}

extern "C" fn init(_flags: c_uint) -> Status {
    0
}

extern "C" fn device_count(count: &mut c_int) -> Status {
    *count = ONE_OF_EACH_FAMILY.len() as c_int;
    0
}

fn current_target() -> &'static str {
    ONE_OF_EACH_FAMILY[CURRENT.get()]
}

extern "C" fn get_device(ordinal: &mut c_int) -> Status {
    *ordinal = CURRENT.get() as c_int;
    0
}

extern "C" fn set_device(ordinal: c_int) -> Status {
    if ordinal as usize >= ONE_OF_EACH_FAMILY.len() {
        return INVALID_DEVICE;
    }
    CURRENT.set(ordinal as usize);
    0
}

extern "C" fn properties(out: &mut [u8; 1472], ordinal: c_int) -> Status {
    let [memory, compute_units, _, gfx] = PROPERTY_OFFSETS[0];
    let mut put = |at: usize, bytes: &[u8]| out[at..at + bytes.len()].copy_from_slice(bytes);
    put(0, b"simulated on the CPU\0");
    put(memory, &MEMORY.to_le_bytes());
    put(compute_units, &COMPUTE_UNITS.to_le_bytes());
    put(gfx, format!("{}:xnack-\0", ONE_OF_EACH_FAMILY[ordinal as usize]).as_bytes());
    0
}

extern "C" fn error_string(status: Status) -> *const c_char {
    match status {
        INVALID_VALUE => c"invalid argument",
        INVALID_DEVICE => c"invalid device ordinal",
        INVALID_HANDLE => c"invalid resource handle",
        NO_CODE_FOR_GPU => c"no kernel image is available",
        NOT_FOUND => c"named symbol not found",
        _ => FAULT.get(),
    }
    .as_ptr()
}

extern "C" fn allocate(address: &mut Handle, bytes: usize) -> Status {
    (bytes <= MEMORY).then(|| memory::allocate(bytes)).flatten().map_or(OUT_OF_MEMORY, |found| {
        *address = found;
        0
    })
}

extern "C" fn allocate_pinned(address: &mut Handle, bytes: usize, _flags: c_uint) -> Status {
    allocate(address, bytes)
}

extern "C" fn free(address: Handle) -> Status {
    if memory::free(address) { 0 } else { INVALID_VALUE }
}

extern "C" fn memory_info(free: &mut usize, total: &mut usize) -> Status {
    (*free, *total) = (MEMORY, MEMORY);
    0
}

/// Queues a copy between two ranges of the simulator's own memory, on the device or pinned.
fn queue_copy(to: usize, from: usize, bytes: usize, stream: Handle) -> Status {
    streams::queue(stream, move || {
        if !(memory::holds(to, bytes) && memory::holds(from, bytes)) {
            return Err(c"memory was freed before a copy of it had run");
        }
        // SAFETY: both ranges lie within allocations. As in HIP, the caller orders their other uses with this one.
        unsafe { with_exposed_provenance_mut::<u8>(to).copy_from(with_exposed_provenance(from), bytes) };
        Ok(())
    })
}

/// Queues a write to a range of the device's memory.
fn queue_write(to: usize, bytes: usize, stream: Handle, write: impl FnOnce(&mut [u8]) + Send + 'static) -> Status {
    if !memory::holds(to, bytes) {
        return INVALID_VALUE;
    }
    streams::queue(stream, move || {
        if !memory::holds(to, bytes) {
            return Err(c"memory was freed before a write to it had run");
        }
        // SAFETY: the range lies within an allocation. As in HIP, the caller orders its other uses with this one.
        write(unsafe { std::slice::from_raw_parts_mut(with_exposed_provenance_mut(to), bytes) });
        Ok(())
    })
}

/// As in HIP, pinned memory is read when the copy runs, and other memory before this returns.
unsafe extern "C" fn upload(to: Handle, from: *const u8, bytes: usize, stream: Handle) -> Status {
    if memory::holds(from.addr(), bytes) && memory::holds(to, bytes) {
        return queue_copy(to, from.expose_provenance(), bytes, stream);
    }
    // SAFETY: as in HIP, the host's side is the caller's to get right.
    let staged = unsafe { std::slice::from_raw_parts(from, bytes) }.to_vec();
    queue_write(to, bytes, stream, move |to| to.copy_from_slice(&staged))
}

/// As in HIP, pinned memory is written when the copy runs, and other memory before this returns.
unsafe extern "C" fn download(to: *mut u8, from: Handle, bytes: usize, stream: Handle) -> Status {
    if !memory::holds(from, bytes) {
        return INVALID_VALUE;
    }
    if memory::holds(to.addr(), bytes) {
        return queue_copy(to.expose_provenance(), from, bytes, stream);
    }
    let status = streams::synchronize(stream);
    // SAFETY: the device's side is checked, and the host's is the caller's to get right.
    unsafe { to.copy_from(with_exposed_provenance(from), bytes) };
    status
}

extern "C" fn fill(to: Handle, value: u8, bytes: usize, stream: Handle) -> Status {
    queue_write(to, bytes, stream, move |to| to.fill(value))
}

/// A simulated build's image is its target's name.
unsafe extern "C" fn load_module(module: &mut Option<&'static Build>, image: *const c_char) -> Status {
    // SAFETY: the build script ends the name with a zero byte.
    let target = unsafe { CStr::from_ptr(image) }.to_string_lossy();
    *module = Build::find(&target, true).filter(|build| build.target == current_target());
    if module.is_some() { 0 } else { NO_CODE_FOR_GPU }
}

unsafe extern "C" fn function(function: &mut Option<&'static Kernel>, module: &Build, name: *const c_char) -> Status {
    // SAFETY: HIP takes a C string here.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    *function = module.kernels().map(|(_, kernel)| kernel).find(|kernel| kernel.name == name);
    if function.is_some() { 0 } else { NOT_FOUND }
}

unsafe extern "C" fn launch_kernel(
    kernel: &'static Kernel,
    x: c_uint,
    y: c_uint,
    z: c_uint,
    threads: c_uint,
    _threads_y: c_uint,
    _threads_z: c_uint,
    dynamic_lds: c_uint,
    stream: Handle,
    arguments: &*const c_void,
    _extra: *mut c_void,
) -> Status {
    let fits = x.checked_mul(threads).is_some() && y.max(z) <= 65_535 && x.min(y).min(z) > 0;
    if !fits || threads as usize != kernel.threads || dynamic_lds != 0 {
        return INVALID_VALUE;
    }
    let wave_size = if family_of(current_target()) == Some(Family::Cdna) { 64 } else { 32 };
    let mut params = vec![MaybeUninit::<u128>::uninit(); kernel.params_bytes.div_ceil(16)];
    // SAFETY: the argument has that many bytes, and the copy has room for them.
    unsafe { params.as_mut_ptr().cast::<u8>().copy_from(arguments.cast(), kernel.params_bytes) };
    // SAFETY: as in HIP, the caller vouches for what the kernel does with its argument.
    let run = move || unsafe { launch::run(kernel, [x, y, z], wave_size, params.as_ptr().cast()) };
    match streams::queue(stream, run) {
        0 if *SERIALISES => streams::synchronize(stream),
        status => status,
    }
}

extern "C" fn unload_module(_module: Handle) -> Status {
    0
}

extern "C" fn elapsed(milliseconds: &mut f32, _start: Handle, _end: Handle) -> Status {
    *milliseconds = 0.0;
    0
}
