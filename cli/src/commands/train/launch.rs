//! How a run comes to have several processes: a launcher starts them, or for a list of devices this one does.

use std::cell::Cell;
use std::env;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{ChildStdin, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use lanefuse::Device;
use lanefuse::internal::collectives::Launch;
use lanefuse_engine::devices::Devices;
use lanefuse_engine::train::{Connection, Ranks, defaults};

use crate::global::Global;
use crate::gpus::GpuFlags;
use crate::values::count;
use crate::{interrupt, log};

/// Is set for the ranks that rank 0 has started. Their standard input closes when it ends, after a byte if it has
/// reported an error of its own.
const STARTED_BY_RANK_0: &str = "LANEFUSE_STARTED_BY_RANK_0";
/// Most errors are the same on all ranks. The others hold theirs back for this long, so that rank 0's ends the run.
const DEFERENCE: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct RankFlags {
    /// Divide the gradients and the optimiser's state among the ranks
    #[arg(long, help_heading = "Several GPUs")]
    pub shard: bool,
    /// The library for collectives; auto takes RCCL or NCCL if it works, and otherwise MPI
    #[arg(long, value_enum, default_value_t = Backend::Auto, help_heading = "Several GPUs")]
    ddp_backend: Backend,
    /// End the run if another rank has not answered for this long
    #[arg(long, value_name = "SECONDS", default_value_t = defaults::DDP_TIMEOUT, help_heading = "Several GPUs")]
    #[arg(value_parser = count(1 << 24))]
    ddp_timeout: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Backend {
    Auto,
    Mpi,
}

/// This process's place in its run.
pub struct Place {
    launch: Option<Launch>,
    has_tried_to_join: Cell<bool>,
    children: Vec<Child>,
}

/// A rank that this process has started.
struct Child {
    input: ChildStdin,
    /// Ends this process if that one fails.
    watcher: JoinHandle<()>,
}

impl Place {
    /// Starts the other ranks if there is a list of devices and no launcher, unless this `is_dry_run`.
    ///
    /// # Safety
    ///
    /// This sets environment variables, so the process must not have started a thread.
    pub unsafe fn take(global: &Global, gpus: &GpuFlags, is_dry_run: bool) -> Result<Self> {
        let (launched, devices) = (Launch::from_environment(), gpus.ranks(global));
        let starts_others = launched.is_none() && devices > 1;
        let launch = if starts_others { Some(Launch::first_of(devices, free_address()?)) } else { launched };
        let Some(Launch { rank, size, address, .. }) = launch.clone() else {
            if env::var("WORLD_SIZE").is_ok_and(|size| size != "1") {
                tracing::warn!("WORLD_SIZE is set without both RANK and LOCAL_RANK, so this process trains alone");
            }
            return Ok(Self { launch, has_tried_to_join: true.into(), children: Vec::new() });
        };
        ensure!(rank < size, "the launcher's variables make this rank {rank} of only {size}");
        log::speak_as_rank(rank);
        for (name, value) in [
            ("NCCL_COMM_ID", address.as_deref()),
            // Ranks on one machine need not listen on any other interface.
            ("NCCL_SOCKET_IFNAME", starts_others.then_some("lo")),
            // Without this, RCCL refuses an Instinct whose firmware is old.
            ("HSA_NO_SCRATCH_RECLAIM", Some("1")),
        ] {
            if let Some(value) = value.filter(|_| env::var_os(name).is_none()) {
                // SAFETY: the caller vouches that no other thread reads the environment.
                unsafe { env::set_var(name, value) };
            }
        }
        if env::var_os(STARTED_BY_RANK_0).is_some() {
            thread::spawn(|| {
                if let Ok(1..) = io::stdin().read_to_end(&mut Vec::new()) {
                    signal_hook::low_level::exit(1);
                }
                give_up("rank 0 has died");
            });
        }
        let others = (1..size).filter(|_| starts_others && !is_dry_run);
        let children = others.map(|rank| start_rank(rank, size)).collect::<Result<_>>()?;
        Ok(Self { launch, has_tried_to_join: is_dry_run.into(), children })
    }

    pub fn size(&self) -> usize {
        self.launch.as_ref().map_or(1, |launch| launch.size)
    }

    pub fn is_first(&self) -> bool {
        self.launch.as_ref().is_none_or(|launch| launch.rank == 0)
    }

    /// A rank takes the entry of a list, or else the GPU, that has its number on its machine.
    pub fn open_devices(&self, global: &Global, gpus: &GpuFlags) -> Result<Devices> {
        let Some(&Launch { local_rank, size, .. }) = self.launch.as_ref() else { return gpus.open(global) };
        ensure!(
            !gpus.splits_layers(),
            "each of the {size} ranks has the whole model on one device; leave out --split-mode layer and \
             --tensor-split, or start one process without a launcher"
        );
        let names = global.device_names();
        if names.len() > size {
            tracing::warn!("--device names {} devices, but there are only {size} ranks", names.len());
        }
        let device = match names[..] {
            [name @ ("auto" | "hip" | "cuda")] => gpu_of_rank(name, local_rank)?,
            [name] => Device::open(name)?,
            _ if local_rank < names.len() => Device::open(names[local_rank])?,
            _ => bail!("--device names {} devices, but this machine has more ranks", names.len()),
        };
        Ok(Devices::one(&global.prepare(device)))
    }

    /// Waits for the other ranks.
    pub fn join(&self, flags: &RankFlags, device: &Device) -> Result<Ranks> {
        let Some(launch) = &self.launch else { return Ok(Ranks::default()) };
        if let Some(variable) = launch.variable {
            tracing::info!("{variable} is {}, so this process waits for the other ranks", launch.size);
        }
        let (only_mpi, timeout) = (flags.ddp_backend == Backend::Mpi, Duration::from_secs(flags.ddp_timeout as u64));
        let remedy = if launch.has_mpi() { String::new() } else { format!(". {}", mpi_remedy(launch.size)) };
        self.has_tried_to_join.set(true);
        Ok(Ranks::join(launch, device, Connection { only_mpi, timeout, give_up }, &remedy)?)
    }

    /// Waits for the ranks that this process has started, which must have left the run.
    pub fn wait_for_children(&mut self) {
        self.children.drain(..).for_each(|child| drop(child.watcher.join()));
    }

    /// Comes before this rank reports an error.
    pub fn prepare_to_fail(mut self) {
        self.launch.iter().filter(|_| !self.has_tried_to_join.get()).for_each(Launch::check_in);
        for mut child in self.children.drain(..) {
            let _ = child.input.write_all(b"\n");
            // It must stay open until this process ends. Otherwise the child's exit would pass for the cause.
            std::mem::forget(child);
        }
        if !self.is_first() {
            thread::sleep(DEFERENCE);
        }
    }
}

/// Of the kind of device that `name` stands for, the one with the rank's number on its machine.
fn gpu_of_rank(name: &str, local_rank: usize) -> Result<Device> {
    let mut kinds = ["hip", "cuda"].into_iter().filter(|kind| name == "auto" || name == *kind);
    if let Some(gpu) = kinds.find_map(|kind| Device::open(&format!("{kind}:{local_rank}")).ok()) {
        return Ok(gpu);
    }
    // A launcher may show each rank only its own GPU.
    let names_one = |kind: &str| env::var(format!("{kind}_VISIBLE_DEVICES")).is_ok_and(|list| !list.contains(','));
    let device = Device::open(name)?;
    ensure!(
        device.target().is_none() || ["ROCR", "HIP", "CUDA"].into_iter().any(names_one),
        "GPU {local_rank} of this machine cannot be opened, so this rank has none of its own; start one rank for each \
         GPU, or list the GPUs in --device"
    );
    Ok(device)
}

fn free_address() -> Result<String> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot find a free port for the ranks")?;
    Ok(listener.local_addr()?.to_string())
}

/// Runs this command again as another rank.
fn start_rank(rank: usize, size: usize) -> Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    let place = [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", size), (STARTED_BY_RANK_0, 1)];
    command.args(env::args_os().skip(1)).envs(place.map(|(name, number)| (name, number.to_string())));
    let mut child = command.stdin(Stdio::piped()).spawn().with_context(|| format!("cannot start rank {rank}"))?;
    let input = child.stdin.take().expect("it is piped");
    let watcher = thread::spawn(move || match child.wait() {
        Ok(status) if status.success() || status.code() == Some(interrupt::EXIT_CODE.into()) => {}
        Ok(status) => give_up(&format!("rank {rank} has died or failed, with {status}")),
        Err(error) => give_up(&format!("rank {rank} is lost: {error}")),
    });
    Ok(Child { input, watcher })
}

/// Ends the process from any thread, while the main one may be stuck in a collective.
fn give_up(cause: &str) -> ! {
    tracing::error!("{cause}. If the run has a checkpoint, go on with --resume-from-checkpoint");
    // The runtimes' exit handlers would wait for that collective.
    signal_hook::low_level::exit(1)
}

/// The line that starts this command under MPI, and what to install for it.
fn mpi_remedy(size: usize) -> String {
    let is_plain = |word: &str| word.chars().all(|letter| letter.is_alphanumeric() || "-_=:,./\\".contains(letter));
    let quoted = |word: std::ffi::OsString| match word.to_string_lossy() {
        word if is_plain(&word) && !word.is_empty() && (cfg!(windows) || !word.contains('\\')) => word.into_owned(),
        word if cfg!(windows) => format!("\"{word}\""),
        word => format!("'{}'", word.replace('\'', r"'\''")),
    };
    let (launcher, package) = if cfg!(windows) {
        ("mpiexec", "Microsoft MPI")
    } else {
        ("mpirun", "Open MPI or MPICH (openmpi-bin or mpich)")
    };
    let line = Vec::from_iter(env::args_os().map(quoted)).join(" ");
    format!("Install {package} if there is no {launcher}, and run:\n  {launcher} -n {size} {line}")
}
