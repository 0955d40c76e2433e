//! What a launcher tells each process through its environment.

use std::env;
use std::fs::File;

use super::Mpi;

/// The two binary interfaces that MPI libraries have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MpiAbi {
    /// Also that of Intel's, Cray's and Microsoft's MPI.
    Mpich,
    OpenMpi,
}

/// A process's place among those of its run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    /// Its number, from 0.
    pub rank: usize,
    /// How many there are.
    pub size: usize,
    /// Its number among those on its machine.
    pub local_rank: usize,
    /// A `host:port` at which rank 0 can listen, if the launcher gives one.
    pub address: Option<String>,
    /// The environment variable that gave the size, or none if this process starts the others.
    pub variable: Option<&'static str>,
    /// The kind of MPI that the launcher serves, if any.
    pub(crate) mpi: Option<MpiAbi>,
}

impl Launch {
    /// `None` if no launcher has started the process, or if it is the only one.
    pub fn from_environment() -> Option<Self> {
        // An `srun` that is typed into the shell of `srun --pty` passes this variable on, but not the terminal.
        let counts = |name: &str| name != "SLURM_PTY_PORT" || File::open("/dev/tty").is_ok();
        Self::from_variables(|name| env::var(name).ok().filter(|_| counts(name)))
    }

    /// Whether the launcher is MPI's.
    pub fn has_mpi(&self) -> bool {
        self.mpi.is_some()
    }

    /// For a rank that fails before it has connected. MPICH's launcher ends the other ranks only if this one has
    /// started MPI.
    pub fn check_in(&self) {
        let _ = Mpi::start(self);
    }

    /// Rank 0 of `size` processes on one machine, which it starts itself.
    pub fn first_of(size: usize, address: String) -> Self {
        Self { rank: 0, size, local_rank: 0, address: Some(address), variable: None, mpi: None }
    }

    fn from_variables(text: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |name: &str| text(name)?.parse::<usize>().ok();
        let place = |rank, size: &'static str, local_ranks: &[&str]| {
            Some((number(rank)?, number(size)?, size, local_ranks.iter().find_map(|name| number(name))))
        };
        let torchrun = place("RANK", "WORLD_SIZE", &["LOCAL_RANK"]).filter(|(.., local)| local.is_some());
        let open_mpi = place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", &["OMPI_COMM_WORLD_LOCAL_RANK"]);
        let mpich = place("PMI_RANK", "PMI_SIZE", &["MPI_LOCALRANKID", "SLURM_LOCALID"]);
        // A batch script has SLURM_NTASKS too, but only srun makes a step. Of `srun --pty`, only one task has a shell.
        let srun = place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", &["SLURM_LOCALID"]);
        let srun = srun.filter(|_| text("SLURM_PTY_PORT").is_none());
        // Where one launcher starts another, the inner one comes first here.
        let (rank, size, variable, local_rank) = torchrun.or(open_mpi).or(mpich).or(srun)?;

        let is_own =
            |place: Option<(usize, usize, _, _)>| place.is_some_and(|place| (place.0, place.1) == (rank, size));
        let mpi = match is_own(open_mpi) || (is_own(srun) && !is_own(mpich) && text("PMIX_RANK").is_some()) {
            true => Some(MpiAbi::OpenMpi),
            false => is_own(mpich).then_some(MpiAbi::Mpich),
        };
        let nodes = text("SLURM_STEP_NODELIST").filter(|_| is_own(srun));
        let host = text("MASTER_ADDR").or_else(|| nodes.as_deref().map(first_host));
        // torchrun listens on MASTER_PORT itself. Slurm's jobs may share a machine, so each step gets a port of its own.
        let port = number("MASTER_PORT").map(|port| port.saturating_add(1));
        let step = number("SLURM_STEP_ID").unwrap_or(0) % 100;
        let port = port.or_else(|| Some(20_000 + (number("SLURM_JOB_ID")? % 10_000 + 101 * step) % 10_000));
        let address = host.zip(port).map(|(host, port)| match host.contains(':') {
            true => format!("[{host}]:{port}"),
            false => format!("{host}:{port}"),
        });
        (size > 1).then_some(Self {
            rank,
            size,
            local_rank: local_rank.unwrap_or(rank),
            address,
            variable: Some(variable),
            mpi,
        })
    }
}

/// The first name in one of Slurm's lists, such as `gpu07` of `gpu[07-09,12],login`.
fn first_host(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list);
    while let Some((before, range)) = rest.split_once('[').filter(|(before, _)| !before.contains(',')) {
        host.extend([before, range.split([',', '-', ']']).next().unwrap_or_default()]);
        rest = range.split_once(']').map_or("", |(_, after)| after);
    }
    host + rest.split(',').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    type Place = (usize, usize, usize, Option<MpiAbi>, String);

    fn place(variables: &str) -> Option<Place> {
        let pairs = Vec::from_iter(variables.split_whitespace().filter_map(|pair| pair.split_once('=')));
        let launch = Launch::from_variables(|name| Some(pairs.iter().find(|pair| pair.0 == name)?.1.into()))?;
        Some((launch.rank, launch.size, launch.local_rank, launch.mpi, launch.address.unwrap_or_default()))
    }

    #[test]
    fn each_launcher_is_understood() {
        let torchrun = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 MASTER_ADDR=first MASTER_PORT=29500";
        let srun =
            "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 SLURM_STEP_NODELIST=gpu[07-08] SLURM_JOB_ID=10042";
        let open_mpi = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=0";
        assert_eq!(place(torchrun), Some((5, 8, 1, None, "first:29501".into())));
        assert_eq!(place(&format!("{srun} PMIX_RANK=1 {torchrun}")), place(torchrun));
        assert_eq!(place(srun), Some((1, 2, 0, None, "gpu07:20042".into())));
        assert_eq!(place(&format!("{srun} PMIX_RANK=1")).unwrap().3, Some(MpiAbi::OpenMpi));
        assert_eq!(place(open_mpi), Some((2, 3, 0, Some(MpiAbi::OpenMpi), String::new())));
        assert_eq!(place("PMI_RANK=1 PMI_SIZE=2"), Some((1, 2, 1, Some(MpiAbi::Mpich), String::new())));
    }

    #[test]
    fn a_batch_script_a_shell_and_a_single_rank_are_no_launch() {
        for variables in [
            "",
            "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0",
            "PMI_RANK=0 PMI_SIZE=1",
            "RANK=0 WORLD_SIZE=2",
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=40000",
        ] {
            assert_eq!(place(variables), None, "{variables}");
        }
    }

    #[test]
    fn the_first_host_of_a_list_is_found() {
        let lists = ["one", "one,two[1-2]", "gpu[07-09,12],login", "r[1,3]-n[04-05].lan,x"];
        assert_eq!(lists.map(first_host), ["one", "one", "gpu07", "r1-n04.lan"]);
    }
}
