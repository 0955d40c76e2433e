//! The libraries and launchers with which several GPUs train together.

use std::env;
use std::path::PathBuf;

use super::{System, library_folders};

pub struct Collectives {
    /// Every RCCL, once however many links it has.
    pub rccl: Vec<PathBuf>,
    /// The first `mpiexec` on the path.
    pub mpi_launcher: Option<PathBuf>,
    /// The first MPI library, beside that launcher or in the loader's folders.
    pub mpi_library: Option<PathBuf>,
}

impl Collectives {
    pub fn gather(system: &System) -> Self {
        let (launcher, libraries): (_, &[&str]) = match system.windows {
            Some(_) => ("mpiexec.exe", &["impi.dll", "msmpi.dll"]),
            None => ("mpiexec", &["libmpi.so.40", "libmpich.so.12", "libmpi.so.12"]),
        };
        let programs = Vec::from_iter(system.variable("PATH").into_iter().flat_map(env::split_paths));
        let mpi_launcher = programs.iter().map(|folder| folder.join(launcher)).find(|path| system.has(path));
        let folders = if system.windows.is_some() { programs } else { library_folders(system) };
        let beside_launcher = mpi_launcher.as_ref().and_then(|path| Some(path.parent()?.parent()?.join("lib")));
        let mut mpi =
            beside_launcher.iter().chain(&folders).flat_map(|folder| libraries.iter().map(|name| folder.join(name)));
        let mut rccl = Vec::from_iter(folders.iter().filter_map(|folder| system.resolve(folder.join("librccl.so.1"))));
        rccl.sort();
        rccl.dedup();
        Self { rccl, mpi_library: mpi.find(|path| system.has(path)), mpi_launcher }
    }
}
