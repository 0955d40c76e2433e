//! Opens NVIDIA's driver, which compiles the embedded PTX itself.

use std::ffi::{c_char, c_int, c_uint};
use std::path::Path;

use super::{Api, Found, Handle, Properties, Runtime, Status, from_c_string, function_table, open_library};
use crate::catalog::Kernel;
use crate::targets::NVIDIA;

function_table!(Functions {
    init: fn(c_uint) -> Status = ["cuInit"];
    device_count: fn(*mut c_int) -> Status = ["cuDeviceGetCount"];
    device: fn(*mut c_int, c_int) -> Status = ["cuDeviceGet"];
    name: fn(*mut c_char, c_int, c_int) -> Status = ["cuDeviceGetName"];
    memory: fn(*mut usize, c_int) -> Status = ["cuDeviceTotalMem_v2"];
    attribute: fn(*mut c_int, c_int, c_int) -> Status = ["cuDeviceGetAttribute"];
    retain_context: fn(*mut Handle, c_int) -> Status = ["cuDevicePrimaryCtxRetain"];
    get_context: fn(*mut Handle) -> Status = ["cuCtxGetCurrent"];
    set_context: fn(Handle) -> Status = ["cuCtxSetCurrent"];
    set_function_attribute: fn(Handle, c_int, c_int) -> Status = ["cuFuncSetAttribute"];
    error_string: fn(Status, *mut *const c_char) -> Status = ["cuGetErrorString"];
});

const MULTIPROCESSOR_COUNT: c_int = 16;
const INTEGRATED: c_int = 18;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const MAX_DYNAMIC_SHARED_BYTES: c_int = 8;

struct Cuda {
    functions: Functions,
    /// The primary context, which other libraries in the process share. It is kept until the process ends.
    context: Handle,
}

impl Runtime for Cuda {
    fn own_device(&self) -> Handle {
        self.context
    }

    fn current_device(&self, context: &mut Handle) -> Status {
        // SAFETY: the pointer is from a reference.
        unsafe { (self.functions.get_context)(context) }
    }

    fn set_current_device(&self, context: Handle) -> Status {
        // SAFETY: it is our context, which is never released, or what the thread had a moment ago.
        unsafe { (self.functions.set_context)(context) }
    }

    fn describe(&self, status: Status) -> String {
        let mut text = std::ptr::null();
        // SAFETY: sets the local to a static string, or to null.
        unsafe {
            (self.functions.error_string)(status, &mut text);
            from_c_string(text)
        }
    }

    fn prepare(&self, function: Handle, kernel: &Kernel) -> Result<c_uint, Status> {
        let bytes = kernel.shared_bytes as c_int;
        // SAFETY: the driver has just looked the function up.
        match unsafe { (self.functions.set_function_attribute)(function, MAX_DYNAMIC_SHARED_BYTES, bytes) } {
            0 => Ok(bytes as c_uint),
            failed => Err(failed),
        }
    }
}

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

pub fn is_installed() -> bool {
    // SAFETY: a library of this name is NVIDIA's driver.
    unsafe { open_library(Path::new(LIBRARY)) }.is_ok()
}

/// The device, or the cause and the remedy.
pub fn device(ordinal: usize) -> Result<Found, String> {
    let library = Path::new(LIBRARY);
    // SAFETY: a library of this name is NVIDIA's driver.
    let find = unsafe { open_library(library) }.map_err(|reason| format!("{reason}. Install NVIDIA's driver."))?;
    // SAFETY: so its functions have CUDA's signatures.
    let (api, functions) = unsafe { (Api::load(&find, 1)?, Functions::load(&find, 0)?) };
    let check = |status| match status {
        0 => Ok(()),
        _ => Err(format!("CUDA fails with error {status}: {}", Cuda { functions, context: 0 }.describe(status))),
    };
    let (mut count, mut device, mut memory, mut context, mut name) = (0, 0, 0, 0, [0; 256]);
    let [mut compute_units, mut integrated, mut major] = [0; 3];
    // SAFETY: every pointer is to a local of the size that the function writes, and `name` keeps its last zero.
    let name = unsafe {
        check((functions.init)(0))?;
        check((functions.device_count)(&mut count))?;
        if ordinal >= count as usize {
            return Err(format!("CUDA sees {count} devices, which are numbered from 0"));
        }
        check((functions.device)(&mut device, ordinal as c_int))?;
        check((functions.name)(name.as_mut_ptr(), 255, device))?;
        check((functions.memory)(&mut memory, device))?;
        check((functions.attribute)(&mut compute_units, MULTIPROCESSOR_COUNT, device))?;
        check((functions.attribute)(&mut integrated, INTEGRATED, device))?;
        check((functions.attribute)(&mut major, COMPUTE_CAPABILITY_MAJOR, device))?;
        from_c_string(name.as_ptr())
    };
    if major < 8 {
        return Err(format!("{name} is older than sm_80, which the kernels need"));
    }
    // SAFETY: the pointer is to a local.
    check(unsafe { (functions.retain_context)(&mut context, device) })?;
    // Every report names the device, so no figure from a stand-in build passes for NVIDIA's own.
    let name =
        option_env!("LANEFUSE_STANDS_IN_FOR").map_or(name.clone(), |rdna| format!("{name} on {rdna}'s pipeline"));
    let (compute_units, integrated) = (compute_units as usize, integrated != 0);
    let properties = Properties { ordinal, name, target: NVIDIA.into(), memory, compute_units, integrated };
    Ok(Found { api, runtime: Box::new(Cuda { functions, context }), properties })
}
