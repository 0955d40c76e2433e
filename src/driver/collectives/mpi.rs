//! MPI's collectives, on the host's memory.
//!
//! MPICH's handles are integers, and Open MPI's are the addresses of its symbols. Both are passed as a `Handle`: on the
//! 64-bit little-endian machines that this runs on, a function that takes an `int` reads the lower half.

use std::env;
use std::ffi::{c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::{null_mut, without_provenance};

use half::bf16;

use super::launch::{Launch, MpiAbi};
use super::{Collective, open_first};
use crate::driver::{Handle, Status, from_c_string, function_table};
use crate::dtype::as_bytes_mut;
use crate::{DType, Error, Result};

/// Any thread may call, one at a time.
const THREAD_SERIALIZED: c_int = 2;
/// More than any library's `MPI_MAX_ERROR_STRING`.
const ERROR_BYTES: usize = 2048;

type Reduction = unsafe extern "C" fn(*const bf16, *mut bf16, *const c_int, *const c_void);

function_table!(Functions {
    init: fn(*mut c_int, *mut c_void, c_int, *mut c_int) -> Status = ["MPI_Init_thread"];
    finalize: fn() -> Status = ["MPI_Finalize"];
    rank: fn(Handle, *mut c_int) -> Status = ["MPI_Comm_rank"];
    size: fn(Handle, *mut c_int) -> Status = ["MPI_Comm_size"];
    set_error_handler: fn(Handle, Handle) -> Status = ["MPI_Comm_set_errhandler"];
    error_string: fn(Status, *mut c_char, *mut c_int) -> Status = ["MPI_Error_string"];
    create_op: fn(Reduction, c_int, *mut Handle) -> Status = ["MPI_Op_create"];
    all_reduce: fn(*const u8, *mut u8, c_int, Handle, Handle, Handle) -> Status = ["MPI_Allreduce"];
    reduce: fn(*const u8, *mut u8, c_int, Handle, Handle, c_int, Handle) -> Status = ["MPI_Reduce"];
    broadcast: fn(*mut u8, c_int, Handle, c_int, Handle) -> Status = ["MPI_Bcast"];
    all_gather: fn(*const u8, c_int, Handle, *mut u8, c_int, Handle, Handle) -> Status = ["MPI_Allgather"];
});

/// The library, started for all the ranks of a launch. Its methods take `&mut self`, since calls must not overlap.
pub struct Mpi {
    functions: Functions,
    size: usize,
    world: Handle,
    byte: Handle,
    /// The type and the operation with which each of these is summed.
    f32: (Handle, Handle),
    bf16: (Handle, Handle),
    /// The address that stands for `MPI_IN_PLACE`.
    in_place: usize,
}

impl Mpi {
    /// Waits for the other ranks. A process can do this once. The error says why there is no MPI.
    pub fn start(launch: &Launch) -> Result<Self, String> {
        let abi = launch.mpi.ok_or("no MPI launcher has started this process")?;
        // SAFETY: a library of these names is MPI.
        let find =
            unsafe { open_first(libraries(abi)) }.map_err(|reason| format!("MPI cannot be loaded ({reason}); put the launcher's folder on PATH, or its library's on LD_LIBRARY_PATH"))?;
        // SAFETY: so its functions have MPI's signatures, and it is never unloaded.
        let functions = unsafe { Functions::load(&find, 0)? };
        let constant = |mpich: Handle, open_mpi: &str| match abi {
            MpiAbi::Mpich => Ok(mpich),
            MpiAbi::OpenMpi => {
                find(open_mpi).map(<*const c_void>::expose_provenance).ok_or(format!("MPI lacks {open_mpi}"))
            }
        };
        let errors_return = constant(0x5400_0001, "ompi_mpi_errors_return")?;
        let mut mpi = Self {
            functions,
            size: launch.size,
            world: constant(0x4400_0000, "ompi_mpi_comm_world")?,
            byte: constant(0x4c00_010d, "ompi_mpi_byte")?,
            f32: (constant(0x4c00_040a, "ompi_mpi_float")?, constant(0x5800_0003, "ompi_mpi_op_sum")?),
            bf16: (constant(0x4c00_0204, "ompi_mpi_unsigned_short")?, 0),
            in_place: if abi == MpiAbi::Mpich { usize::MAX } else { 1 },
        };
        let [mut threads, mut rank, mut size] = [0; 3];
        // SAFETY: the handles are this library's, and each pointer is null where MPI allows it, or to a local.
        let has_started = unsafe {
            (functions.init)(null_mut(), null_mut(), THREAD_SERIALIZED, &mut threads) == 0
                && (functions.set_error_handler)(mpi.world, errors_return) == 0
                && (functions.rank)(mpi.world, &mut rank) == 0
                && (functions.size)(mpi.world, &mut size) == 0
                && (functions.create_op)(add_bf16, 1, &mut mpi.bf16.1) == 0
        };
        if !has_started || threads < THREAD_SERIALIZED {
            return Err("MPI does not start, or cannot be called from several threads".into());
        } else if (rank as usize, size as usize) != (launch.rank, launch.size) {
            return Err(format!(
                "MPI counts {size} of the {} ranks, so its library is not the launcher's",
                launch.size
            ));
        }
        Ok(mpi)
    }

    /// Runs `collective` on `bytes`, which are aligned elements of `dtype`. A sum needs f32 or bf16.
    pub fn run(&mut self, collective: Collective, dtype: DType, bytes: &mut [u8]) -> Result<()> {
        let Self { functions, world, byte, .. } = *self;
        let (kind, sum) = if dtype == DType::BF16 { self.bf16 } else { self.f32 };
        let is_summable =
            matches!(dtype, DType::F32 | DType::BF16) && bytes.as_ptr().addr().is_multiple_of(dtype.size());
        assert!(is_summable || matches!(collective, Collective::Broadcast(_)));
        let (length, elements) = (count(bytes.len()), count(bytes.len() / dtype.size()));
        // MPICH 4.0, which Debian 12 has, crashes in a reduction in place, unless its root is rank 0.
        let addends = if matches!(collective, Collective::Reduce(_)) { aligned_copy(bytes) } else { Vec::new() };
        let (buffer, in_place) = (bytes.as_mut_ptr(), without_provenance(self.in_place));
        // SAFETY: each count and type covers no more than `bytes` or its copy, which last until the call returns.
        self.check(unsafe {
            match collective {
                Collective::AllReduce => (functions.all_reduce)(in_place, buffer, elements, kind, sum, world),
                Collective::Reduce(root) => {
                    (functions.reduce)(addends.as_ptr().cast(), buffer, elements, kind, sum, count(root), world)
                }
                Collective::Broadcast(root) => (functions.broadcast)(buffer, length, byte, count(root), world),
            }
        })
    }

    /// Each rank's `own` bytes, one after another. All must give as many.
    pub fn all_gather(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        let Self { functions, world, byte, .. } = *self;
        let (mut all, length) = (vec![0; self.size * own.len()], count(own.len()));
        // SAFETY: `all` has room for `length` bytes from each rank.
        self.check(unsafe {
            (functions.all_gather)(own.as_ptr(), length, byte, all.as_mut_ptr(), length, byte, world)
        })?;
        Ok(all)
    }

    /// A launcher takes a process that ends without this for one that has failed, and ends the others.
    pub fn finish(self) -> Result<()> {
        // SAFETY: MPI was started, and nothing can call it after this.
        self.check(unsafe { (self.functions.finalize)() })
    }

    fn check(&self, code: Status) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let (mut text, mut length) = ([0; ERROR_BYTES], 0);
        // SAFETY: the text has more room than MPI fills, and so keeps its last zero.
        let description = unsafe {
            (self.functions.error_string)(code, text.as_mut_ptr(), &mut length);
            from_c_string(text.as_ptr())
        };
        Err(Error::Driver { call: "MPI".into(), code, description })
    }
}

fn aligned_copy(bytes: &[u8]) -> Vec<f32> {
    let mut copy = vec![0.0; bytes.len().div_ceil(size_of::<f32>())];
    as_bytes_mut(&mut copy)[..bytes.len()].copy_from_slice(bytes);
    copy
}

fn count(number: usize) -> c_int {
    number.try_into().expect("large tensors are exchanged in pieces")
}

/// MPI has no bf16, so this is the operation that sums it.
unsafe extern "C" fn add_bf16(addends: *const bf16, sums: *mut bf16, length: *const c_int, _type: *const c_void) {
    // SAFETY: MPI passes the number of elements, and two buffers of that many.
    unsafe {
        for index in 0..*length as usize {
            let sum = addends.add(index).read_unaligned().to_f32() + sums.add(index).read_unaligned().to_f32();
            sums.add(index).write_unaligned(bf16::from_f32(sum));
        }
    }
}

/// Where the library may be. The one beside the `mpiexec` on the path comes first, since that is most likely the launcher.
fn libraries(abi: MpiAbi) -> Vec<PathBuf> {
    let names: &[&str] = match abi {
        _ if cfg!(windows) => &["impi.dll", "msmpi.dll"],
        MpiAbi::Mpich => &["libmpich.so.12", "libmpi.so.12"],
        MpiAbi::OpenMpi => &["libmpi.so.40"],
    };
    let path = env::var_os("PATH").unwrap_or_default();
    let launchers = env::split_paths(&path).filter(|folder| folder.is_absolute() && folder.join("mpiexec").exists());
    let folders = launchers.map(|folder| folder.join("../lib")).chain([PathBuf::new()]);
    folders.flat_map(|folder| names.iter().map(move |name| folder.join(name))).collect()
}
