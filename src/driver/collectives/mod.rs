//! The libraries through which the processes of a run exchange data: RCCL or NCCL, and MPI. Each is opened at run time.

mod launch;
mod mpi;
mod nccl;

use std::ffi::c_void;
use std::path::PathBuf;

pub use self::launch::Launch;
pub use self::mpi::Mpi;
pub use self::nccl::{Nccl, NcclLibrary, NcclStream, UniqueId};
use super::{keep_open, open_for_now};

/// What the ranks do with a buffer of the same size that each of them has. It happens in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    /// Every rank gets the sum.
    AllReduce,
    /// This rank gets the sum, and the others keep what they have.
    Reduce(usize),
    /// Every rank gets what this one has.
    Broadcast(usize),
}

/// Opens the first of `paths` that loads, for the rest of the process. The error is the loader's, for the last path.
///
/// # Safety
///
/// Loading runs the library's initialisers.
unsafe fn open_first(paths: Vec<PathBuf>) -> Result<impl Fn(&str) -> Option<*const c_void>, String> {
    let mut reason = String::new();
    for path in paths {
        // SAFETY: passed on to the caller.
        match unsafe { open_for_now(&path) } {
            Ok(library) => return Ok(keep_open(library)),
            Err(error) => reason = error,
        }
    }
    Err(reason)
}
