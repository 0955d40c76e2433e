//! Allocates, copies, loads and launches. HIP, CUDA's driver API and the simulator all fit one table of functions.

pub mod collectives;
mod copy_stream;
#[cfg(feature = "cuda")]
pub mod cuda;
mod download_stream;
pub mod hip;
mod hip_loaded;
mod hip_version;
mod modules;
mod resources;
#[cfg(simulator)]
pub mod sim;
mod staging_ring;
mod stopwatch;
mod system;

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use libloading::Library;

pub use self::copy_stream::CopyStream;
pub use self::download_stream::{DownloadStream, StagingBuffer};
use self::modules::Modules;
use self::resources::Stream;
use self::staging_ring::StagingRing;
pub use self::stopwatch::Stopwatch;
use crate::catalog::{Kernel, Module};
use crate::{Error, Result};

/// Zero, or an error. Runtimes add codes, so this is no enum.
pub type Status = c_int;
/// An opaque pointer of the runtime's, or a device address. Neither is ever read on the host.
pub type Handle = usize;

const OUT_OF_MEMORY: Status = 2;

/// Declares a struct of C functions, and a `load` that looks each up under the name given for the runtime.
macro_rules! function_table {
    ($name:ident { $($field:ident: fn($($argument:ty),*) $(-> $result:ty)? = $symbols:expr;)* }) => {
        #[derive(Clone, Copy)]
        pub struct $name {
            $(pub(in crate::driver) $field: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $name {
            /// # Safety
            ///
            /// What `find` returns must be the function of that name, and stay loaded.
            pub unsafe fn load(find: $crate::driver::Find, runtime: usize) -> Result<Self, String> {
                Ok(Self {$($field: {
                    let name = $symbols[runtime];
                    let address = find(name).ok_or_else(|| format!("it has no function {name}"))?;
                    type Function = unsafe extern "C" fn($($argument),*) $(-> $result)?;
                    // SAFETY: the caller vouches for the address, and the signature is the one in the runtime's header.
                    unsafe { std::mem::transmute::<*const std::ffi::c_void, Function>(address) }
                },)*})
            }
        }
    };
}
pub(crate) use function_table;

/// Looks up a symbol.
pub type Find<'a> = &'a dyn Fn(&str) -> Option<*const c_void>;

function_table!(Api {
    allocate: fn(*mut Handle, usize) -> Status = ["hipMalloc", "cuMemAlloc_v2"];
    free: fn(Handle) -> Status = ["hipFree", "cuMemFree_v2"];
    memory_info: fn(*mut usize, *mut usize) -> Status = ["hipMemGetInfo", "cuMemGetInfo_v2"];
    upload: fn(Handle, *const u8, usize, Handle) -> Status = ["hipMemcpyHtoDAsync", "cuMemcpyHtoDAsync_v2"];
    download: fn(*mut u8, Handle, usize, Handle) -> Status = ["hipMemcpyDtoHAsync", "cuMemcpyDtoHAsync_v2"];
    fill: fn(Handle, u8, usize, Handle) -> Status = ["hipMemsetD8Async", "cuMemsetD8Async"];
    load_module: fn(*mut Handle, *const u8) -> Status = ["hipModuleLoadData", "cuModuleLoadData"];
    unload_module: fn(Handle) -> Status = ["hipModuleUnload", "cuModuleUnload"];
    function: fn(*mut Handle, Handle, *const c_char) -> Status = ["hipModuleGetFunction", "cuModuleGetFunction"];
    launch: fn(Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *const c_void, *mut c_void)
        -> Status = ["hipModuleLaunchKernel", "cuLaunchKernel"];
    create_stream: fn(*mut Handle, c_uint) -> Status = ["hipStreamCreateWithFlags", "cuStreamCreate"];
    destroy_stream: fn(Handle) -> Status = ["hipStreamDestroy", "cuStreamDestroy_v2"];
    synchronize: fn(Handle) -> Status = ["hipStreamSynchronize", "cuStreamSynchronize"];
    create_event: fn(*mut Handle, c_uint) -> Status = ["hipEventCreateWithFlags", "cuEventCreate"];
    destroy_event: fn(Handle) -> Status = ["hipEventDestroy", "cuEventDestroy_v2"];
    record_event: fn(Handle, Handle) -> Status = ["hipEventRecord", "cuEventRecord"];
    elapsed: fn(*mut f32, Handle, Handle) -> Status = ["hipEventElapsedTime", "cuEventElapsedTime"];
    synchronize_event: fn(Handle) -> Status = ["hipEventSynchronize", "cuEventSynchronize"];
    wait_for_event: fn(Handle, Handle, c_uint) -> Status = ["hipStreamWaitEvent", "cuStreamWaitEvent"];
    allocate_pinned: fn(*mut *mut u8, usize, c_uint) -> Status = ["hipHostMalloc", "cuMemHostAlloc"];
    free_pinned: fn(*mut u8) -> Status = ["hipHostFree", "cuMemFreeHost"];
});

/// Opens a library for the rest of the process: GPU runtimes leave threads behind, and crash when unloaded.
///
/// # Safety
///
/// Loading runs the library's initialisers.
#[cfg(feature = "cuda")]
unsafe fn open_library(path: &Path) -> Result<impl Fn(&str) -> Option<*const c_void> + use<>, String> {
    // SAFETY: passed on to the caller.
    Ok(keep_open(unsafe { open_for_now(path)? }))
}

/// Opens a library, which may be closed again as long as none of its functions has been called.
///
/// # Safety
///
/// Loading runs the library's initialisers.
unsafe fn open_for_now(path: &Path) -> Result<Library, String> {
    // SAFETY: passed on to the caller.
    let library = unsafe { load(path) };
    // On Windows the error only names the call, and its source says what went wrong.
    library.map_err(|error| error.source().unwrap_or(&error).to_string())
}

fn keep_open(library: Library) -> impl Fn(&str) -> Option<*const c_void> {
    let library: &Library = Box::leak(Box::new(library));
    // SAFETY: only the symbol's address is read.
    |name: &str| unsafe { library.get::<*const c_void>(name.as_bytes()) }.ok().map(|symbol| *symbol)
}

#[cfg(not(windows))]
unsafe fn load(path: &Path) -> Result<Library, libloading::Error> {
    // SAFETY: as for `open_for_now`.
    unsafe { Library::new(path) }
}

/// Looks for a bare name, and for what a library imports, beside the program and in System32, where drivers put theirs.
/// The default search would go on to the current folder.
#[cfg(windows)]
unsafe fn load(path: &Path) -> Result<Library, libloading::Error> {
    use libloading::os::windows::{self, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR};

    let beside_itself = if path.is_absolute() { LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR } else { 0 };
    // SAFETY: as for `open_for_now`.
    unsafe { windows::Library::load_with_flags(path, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | beside_itself) }.map(Into::into)
}

/// What differs between the runtimes once a device is open.
pub trait Runtime: Send + Sync {
    /// What stands for this device in the next two functions: HIP's ordinal, or CUDA's context.
    fn own_device(&self) -> Handle;
    /// The current device is a property of the thread.
    fn current_device(&self, device: &mut Handle) -> Status;
    /// `device` must come from one of the two functions above.
    fn set_current_device(&self, device: Handle) -> Status;
    /// How much of the GPU's memory the operating system counts as free, if it tells. `total` is the runtime's figure.
    fn free_by_system(&self, _total: usize) -> Option<usize> {
        None
    }
    fn describe(&self, status: Status) -> String;
    /// Readies a function for launching, and returns the dynamic LDS to launch it with.
    fn prepare(&self, _function: Handle, _kernel: &Kernel) -> Result<c_uint, Status> {
        Ok(0)
    }
}

/// # Safety
///
/// `text` must be null or end in a zero byte.
unsafe fn from_c_string(text: *const c_char) -> String {
    // SAFETY: passed on to the caller.
    if text.is_null() { "unknown error".into() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into() }
}

/// What a runtime says of a GPU.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Properties {
    /// Its number among the visible devices.
    pub ordinal: usize,
    /// The name that it is sold under.
    pub name: String,
    /// A gfx name, or `nvidia`.
    pub target: String,
    /// In bytes.
    pub memory: usize,
    /// As the runtime counts them: on RDNA these are workgroup processors.
    pub compute_units: usize,
    /// Whether it is part of the processor.
    pub integrated: bool,
}

/// A device that was found and can be opened.
pub struct Found {
    pub api: Api,
    pub runtime: Box<dyn Runtime>,
    pub properties: Properties,
}

/// Why a device cannot be opened.
pub struct OpenError {
    pub cause: String,
    /// Whole sentences, or empty.
    pub remedy: String,
}

impl From<String> for OpenError {
    fn from(cause: String) -> Self {
        Self { cause, remedy: String::new() }
    }
}

impl std::fmt::Display for OpenError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{}{}{}", self.cause, if self.remedy.is_empty() { "" } else { ". " }, self.remedy)
    }
}

/// A runtime's functions, for one device.
struct Context {
    api: Api,
    runtime: Box<dyn Runtime>,
}

impl Context {
    fn call(&self, what: &str, function: impl FnOnce(&Api) -> Status) -> Result<()> {
        self.status(function).map_err(|status| self.error(what, status))
    }

    /// Calls the runtime with this device current, and then restores the thread's current device.
    fn status(&self, function: impl FnOnce(&Api) -> Status) -> Result<(), Status> {
        let check = |status| if status == 0 { Ok(()) } else { Err(status) };
        let (own, mut callers) = (self.runtime.own_device(), 0);
        check(self.runtime.current_device(&mut callers))?;
        if callers == own {
            return check(function(&self.api));
        }
        check(self.runtime.set_current_device(own))?;
        let result = check(function(&self.api));
        result.and(check(self.runtime.set_current_device(callers)))
    }

    fn error(&self, what: &str, code: Status) -> Error {
        Error::Driver { call: what.into(), code, description: self.runtime.describe(code) }
    }
}

/// One device and one stream on it.
pub struct Driver {
    context: Arc<Context>,
    stream: Stream,
    /// Made by the first upload.
    uploads: Mutex<Option<StagingRing>>,
    modules: Arc<Modules>,
    /// Whether it came from `on_stream`, and so may be dropped while its kernels are still queued.
    is_guest: bool,
}

impl Driver {
    /// # Safety
    ///
    /// `stream`, if given, must be a stream of this device that outlives the driver.
    pub unsafe fn new(api: Api, runtime: Box<dyn Runtime>, stream: Option<Handle>) -> Result<Self> {
        let context = Arc::new(Context { api, runtime });
        let stream = match stream {
            // SAFETY: passed on to the caller.
            Some(handle) => unsafe { Stream::borrowed(&context, handle) },
            None => Stream::new(&context)?,
        };
        let modules = Arc::new(Modules::new(&context));
        Ok(Self { context, stream, uploads: Mutex::default(), modules, is_guest: false })
    }

    /// The same device and kernels, on another stream.
    ///
    /// # Safety
    ///
    /// `stream` must be a stream of this device that outlives the result.
    pub unsafe fn on_stream(&self, stream: Handle) -> Self {
        self.modules.keep();
        // SAFETY: passed on to the caller.
        let stream = unsafe { Stream::borrowed(&self.context, stream) };
        let (context, modules) = (self.context.clone(), self.modules.clone());
        Self { context, stream, uploads: Mutex::default(), modules, is_guest: true }
    }

    fn call(&self, what: &str, function: impl FnOnce(&Api) -> Status) -> Result<()> {
        self.context.call(what, function)
    }

    /// `None` if the device has too little memory.
    pub fn allocate(&self, bytes: usize) -> Result<Option<Handle>> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        match self.call("allocating memory", |api| unsafe { (api.allocate)(&mut address, bytes) }) {
            Err(Error::Driver { code: OUT_OF_MEMORY, .. }) => Ok(None),
            result => result.map(|()| Some(address)),
        }
    }

    /// # Safety
    ///
    /// `address` must come from `allocate`, and no later work may use it.
    pub unsafe fn free(&self, address: Handle) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the earlier work has finished, and the caller vouches for the rest.
        self.call("freeing memory", |api| unsafe { (api.free)(address) })
    }

    /// What neither this process nor any other holds.
    pub fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        self.call("asking for the free memory", |api| unsafe { (api.memory_info)(&mut free, &mut total) })?;
        // HIP leaves out what the desktop and other programs hold.
        Ok(credible_free_memory(free, total).min(self.context.runtime.free_by_system(total).unwrap_or(usize::MAX)))
    }

    /// Queues an upload of `bytes`. They go through pinned memory of our own, into which `copy(to, from)` copies them.
    ///
    /// # Safety
    ///
    /// `bytes.len()` bytes from `address` must be device memory.
    pub unsafe fn upload(&self, address: Handle, bytes: &[u8], copy: fn(&mut [u8], &[u8])) -> Result<()> {
        let mut uploads = self.uploads.lock().unwrap_or_else(PoisonError::into_inner);
        let ring = match &mut *uploads {
            Some(ring) => ring,
            None => uploads.insert(StagingRing::new(&self.context)?),
        };
        // SAFETY: the caller vouches for the range. The ring serves this stream alone, and `drop` waits for the stream.
        unsafe { ring.upload(&self.stream, address, bytes, copy) }
    }

    /// # Safety
    ///
    /// As for `upload`.
    pub unsafe fn download(&self, address: Handle, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: `bytes` stays borrowed until the stream has been synchronised.
        self.call("copying from the device", |api| unsafe {
            (api.download)(bytes.as_mut_ptr(), address, bytes.len(), self.stream.handle())
        })?;
        self.synchronize()
    }

    /// # Safety
    ///
    /// `bytes` bytes from `address` must be device memory.
    pub unsafe fn clear(&self, address: Handle, bytes: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.call("clearing memory", |api| unsafe { (api.fill)(address, 0, bytes, self.stream.handle()) })
    }

    /// # Safety
    ///
    /// `params` must point to the kernel's argument struct, and with it and `grid` the kernel must stay within memory
    /// that is live until it has run.
    pub unsafe fn launch(&self, module: &Module, kernel: &Kernel, grid: [u32; 3], params: *const c_void) -> Result<()> {
        let (function, lds) = self.modules.function(module, kernel)?;
        let ([x, y, z], threads, mut arguments) = (grid, kernel.threads as c_uint, [params]);
        // SAFETY: the kernel has one argument, which the runtime copies before it returns.
        self.call(kernel.name, |api| unsafe {
            (api.launch)(
                function,
                x,
                y,
                z,
                threads,
                1,
                1,
                lds,
                self.stream.handle(),
                arguments.as_mut_ptr(),
                null_mut(),
            )
        })
    }

    /// The kernels that have been launched so far.
    pub fn launched(&self) -> Vec<&'static str> {
        self.modules.launched()
    }

    pub fn synchronize(&self) -> Result<()> {
        self.stream.synchronize()
    }

    /// The device's own time for the work that `queue` queues.
    pub fn time(&self, queue: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let mut stopwatch = Stopwatch::default();
        stopwatch.lap(self, queue)?;
        Ok(stopwatch.take_laps(self)?[0])
    }
}

impl Drop for Driver {
    /// Queued work may still read the staging ring and the modules. An error means that the device is lost, and that
    /// work with it.
    fn drop(&mut self) {
        if !self.is_guest || self.uploads.get_mut().unwrap_or_else(PoisonError::into_inner).is_some() {
            let _ = self.synchronize();
        }
    }
}

/// With unified memory, HIP has reported more free than there is.
fn credible_free_memory(free: usize, total: usize) -> usize {
    if free > total {
        tracing::warn!("the runtime reports {free} bytes free of {total}; counting on the total alone");
    }
    free.min(total)
}

#[cfg(test)]
mod tests {
    #[test]
    fn more_free_than_total_counts_as_the_total() {
        assert_eq!(super::credible_free_memory(110 << 30, 60 << 30), 60 << 30);
        assert_eq!(super::credible_free_memory(10 << 30, 60 << 30), 10 << 30);
    }
}
