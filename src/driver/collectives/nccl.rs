//! RCCL's collectives, or NCCL's, which has the same API. They run on a stream of their own, beside the kernels.

use std::ffi::{c_char, c_int};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{Collective, open_first};
use crate::driver::resources::{Event, Stream, WITHOUT_TIMING};
use crate::driver::{Driver, Handle, Status, Stopwatch, from_c_string, function_table, hip_loaded};
use crate::{DType, Error, Result};

const SUM: c_int = 0;
const U8: c_int = 1;
const F32: c_int = 7;
const BF16: c_int = 9;
const IN_PROGRESS: Status = 7;

/// What the ranks of a communicator find each other by.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

function_table!(Functions {
    unique_id: fn(*mut UniqueId) -> Status = ["ncclGetUniqueId"];
    init: fn(*mut Handle, c_int, UniqueId, c_int) -> Status = ["ncclCommInitRank"];
    destroy: fn(Handle) -> Status = ["ncclCommDestroy"];
    abort: fn(Handle) -> Status = ["ncclCommAbort"];
    last_error: fn(Handle) -> *const c_char = ["ncclGetLastError"];
    async_error: fn(Handle, *mut Status) -> Status = ["ncclCommGetAsyncError"];
    error_string: fn(Status) -> *const c_char = ["ncclGetErrorString"];
    group_start: fn() -> Status = ["ncclGroupStart"];
    group_end: fn() -> Status = ["ncclGroupEnd"];
    all_reduce: fn(Handle, Handle, usize, c_int, c_int, Handle, Handle) -> Status = ["ncclAllReduce"];
    reduce: fn(Handle, Handle, usize, c_int, c_int, c_int, Handle, Handle) -> Status = ["ncclReduce"];
    broadcast: fn(Handle, Handle, usize, c_int, c_int, Handle, Handle) -> Status = ["ncclBroadcast"];
});

/// The library, once it is loaded.
#[derive(Clone, Copy)]
pub struct NcclLibrary {
    pub name: &'static str,
    functions: Functions,
}

impl NcclLibrary {
    /// NCCL for an NVIDIA GPU. Otherwise the RCCL that lies beside the HIP runtime in use: another ROCm's would bring its
    /// own runtime, which knows nothing of our streams.
    pub fn open(is_nvidia: bool) -> Result<Self, String> {
        let (name, paths) = match is_nvidia {
            true => ("NCCL", vec![PathBuf::from("libnccl.so.2")]),
            false => ("RCCL", Vec::from_iter(hip_loaded::find().map(|hip| hip.with_file_name("librccl.so.1")))),
        };
        if cfg!(windows) {
            return Err(format!("{name} has no build for Windows"));
        }
        // SAFETY: a library of this name is RCCL or NCCL.
        let find = unsafe { open_first(paths) }.map_err(|reason| format!("{name} cannot be loaded ({reason})"))?;
        // SAFETY: so its functions have NCCL's signatures, and it is never unloaded.
        Ok(Self { name, functions: unsafe { Functions::load(&find, 0)? } })
    }

    /// With `NCCL_COMM_ID` set, every rank gets the same one. Otherwise one rank has to tell the others its own.
    pub fn unique_id(&self, driver: &Driver) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the pointer is to a local.
        self.call(driver, |functions| unsafe { (functions.unique_id)(&mut id) }).map(|()| id)
    }

    /// Calls the library with the driver's GPU current.
    fn call(&self, driver: &Driver, function: impl FnOnce(&Functions) -> Status) -> Result<()> {
        let mut status = 0;
        driver.call(self.name, |_| {
            status = function(&self.functions);
            0
        })?;
        self.check(status)
    }

    fn check(&self, code: Status) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: both return strings in static memory, and the second ignores its communicator.
        let (kind, cause) = unsafe {
            (from_c_string((self.functions.error_string)(code)), from_c_string((self.functions.last_error)(0)))
        };
        let description = if cause.trim().is_empty() { kind } else { format!("{kind}: {}", cause.trim()) };
        Err(Error::Driver { call: self.name.into(), code, description })
    }
}

/// A communicator, which a second thread may watch. After a failure it is left open, since closing it could hang.
pub struct Nccl {
    library: NcclLibrary,
    /// `None` once it is closed.
    handle: Mutex<Option<Handle>>,
}

impl Nccl {
    /// Reports a failure of the queued collectives, such as a connection that another rank has closed.
    pub fn check(&self) -> Result<()> {
        let (handle, mut status) = (self.handle.lock().unwrap(), 0);
        let Some(handle) = *handle else { return Ok(()) };
        // SAFETY: the lock keeps the communicator open, and the pointer is to a local.
        self.library.check(unsafe { (self.library.functions.async_error)(handle, &mut status) })?;
        self.library.check(if status == IN_PROGRESS { 0 } else { status })
    }
}

/// A communicator with its stream.
pub struct NcclStream {
    pub shared: Arc<Nccl>,
    handle: Handle,
    /// The device on the kernels' stream, and on this one.
    work: Arc<Driver>,
    own: Driver,
    /// The end of the kernels so far, and of the collectives so far.
    worked: Event,
    exchanged: Event,
    /// Time the collectives, and the kernels' waits for them.
    busy: Stopwatch,
    stalled: Stopwatch,
}

impl NcclStream {
    /// Waits for the other ranks.
    pub fn connect(library: NcclLibrary, work: &Arc<Driver>, id: UniqueId, rank: usize, size: usize) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the pointer is to a local.
        library.call(work, |functions| unsafe { (functions.init)(&mut handle, size as c_int, id, rank as c_int) })?;
        let (context, modules) = (work.context.clone(), work.modules.clone());
        let event = || Event::new(&work.context, WITHOUT_TIMING);
        Ok(Self {
            shared: Arc::new(Nccl { library, handle: Mutex::new(Some(handle)) }),
            handle,
            work: work.clone(),
            own: Driver {
                stream: Stream::new(&context)?,
                context,
                uploads: Mutex::default(),
                modules,
                is_guest: false,
            },
            worked: event()?,
            exchanged: event()?,
            busy: Stopwatch::default(),
            stalled: Stopwatch::default(),
        })
    }

    /// Queues collectives as one group, to follow the kernels that are queued so far. A sum needs f32 or bf16.
    ///
    /// # Safety
    ///
    /// Each range must be device memory, and stay allocated until the next [`precede_work`](Self::precede_work).
    pub unsafe fn start(&mut self, parts: &[(Collective, DType, Range<usize>)]) -> Result<()> {
        self.work.stream.record(&self.worked)?;
        self.own.stream.wait_for(&self.worked)?;
        let (library, handle, stream) = (self.shared.library, self.handle, self.own.stream.handle());
        let queue = |functions: &Functions, (collective, dtype, memory): &(Collective, DType, Range<usize>)| {
            let (at, count, kind) =
                (memory.start, memory.len() / dtype.size(), if *dtype == DType::BF16 { BF16 } else { F32 });
            assert!(matches!(dtype, DType::F32 | DType::BF16) || matches!(collective, Collective::Broadcast(_)));
            // SAFETY: the communicator and the stream are live, and the caller vouches for the memory.
            unsafe {
                match *collective {
                    Collective::AllReduce => (functions.all_reduce)(at, at, count, kind, SUM, handle, stream),
                    Collective::Reduce(root) => {
                        (functions.reduce)(at, at, count, kind, SUM, root as c_int, handle, stream)
                    }
                    Collective::Broadcast(root) => {
                        (functions.broadcast)(at, at, memory.len(), U8, root as c_int, handle, stream)
                    }
                }
            }
        };
        let group = |functions: &Functions| {
            // SAFETY: takes no argument.
            let started = unsafe { (functions.group_start)() };
            let failed = parts.iter().map(|part| queue(functions, part)).find(|&status| status != 0);
            // SAFETY: as above. A group has to be ended even after a failure.
            let ended = unsafe { (functions.group_end)() };
            failed.unwrap_or(if started == 0 { ended } else { started })
        };
        self.busy.lap(&self.own, || library.call(&self.own, group))
    }

    /// Makes the kernels that are queued from now on wait for the collectives that are queued so far.
    pub fn precede_work(&mut self) -> Result<()> {
        self.own.stream.record(&self.exchanged)?;
        self.stalled.lap(&self.work, || self.work.stream.wait_for(&self.exchanged))
    }

    /// Waits for both streams. Gives the time of the collectives since the last call, and of the kernels' waits for them.
    pub fn take_times(&mut self) -> Result<(Duration, Duration)> {
        Ok((self.busy.take_laps(&self.own)?.iter().sum(), self.stalled.take_laps(&self.work)?.iter().sum()))
    }

    /// Closes the communicator, and ends the collectives that still wait for other ranks.
    pub fn abort(self) {
        self.shared.handle.lock().unwrap().take();
        // SAFETY: nothing can reach the communicator any more.
        if self.shared.library.call(&self.own, |functions| unsafe { (functions.abort)(self.handle) }).is_err() {
            // Dropping a stream waits for it, and this one may never end.
            std::mem::forget(self);
        }
    }

    /// Closes the communicator, once its collectives are done.
    pub fn finish(self) -> Result<()> {
        self.own.synchronize()?;
        self.shared.handle.lock().unwrap().take();
        // SAFETY: the communicator is idle, and nothing can reach it any more.
        self.shared.library.call(&self.own, |functions| unsafe { (functions.destroy)(self.handle) })
    }
}
