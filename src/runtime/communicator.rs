//! Collectives on tensors, among the processes of a launch: RCCL's or NCCL's where they work, and otherwise MPI's.

use std::env;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::checker::{Checker, ensure};
use crate::device::{Device, Executor};
use crate::driver::collectives::{Collective, Launch, Mpi, Nccl, NcclLibrary, NcclStream, UniqueId};
use crate::dtype::as_bytes_mut;
use crate::targets::NVIDIA;
use crate::{DType, Result, Tensor};

const CHECK: Checker = Checker("collective");
/// With MPI, a tensor passes through the host in pieces of this many elements.
const PIECE: usize = 1 << 23;

/// What some collectives have cost one rank.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// What a ring sends from each rank. A library that chooses another algorithm may send more.
    pub sent_bytes: f64,
    /// How long they ran, which includes waiting for slower ranks.
    pub busy: Duration,
    /// How long the device's own work stood still for them. The rest of `busy` overlapped that work.
    pub stalled: Duration,
}

/// One rank's end of the collectives. All ranks must make the same calls in the same order, and a call may wait for ever
/// for a rank that has died.
pub struct Communicator {
    /// At least one of the two is there. With both, tensors go through the first, and the host's bytes through MPI.
    nccl: Option<NcclStream>,
    mpi: Option<Mpi>,
    description: String,
    device: Device,
    rank: usize,
    size: usize,
    /// The tensors of the collectives that the device's stream has not waited for.
    in_flight: Vec<Tensor>,
    /// The host's copy of a piece. It has this type for its alignment.
    staging: Vec<f32>,
    traffic: Traffic,
}

impl Communicator {
    /// Waits for the other ranks. The error says why neither library can be used.
    ///
    /// Without MPI, the ranks find each other at `NCCL_COMM_ID`, which the caller must have set.
    pub fn open(launch: &Launch, device: &Device, only_mpi: bool) -> Result<Self, String> {
        let (mpi, without_mpi) =
            Mpi::start(launch).map_or_else(|reason| (None, reason), |mpi| (Some(mpi), String::new()));
        let (Launch { rank, size, .. }, device) = (launch.clone(), device.clone());
        let (description, in_flight, staging, traffic) = Default::default();
        let mut this = Self { nccl: None, mpi, description, device, rank, size, in_flight, staging, traffic };
        this.description = match this.connect_gpus(only_mpi) {
            Ok(name) => name.into(),
            Err(reason) if this.mpi.is_none() => return Err(format!("{reason}, and {without_mpi}")),
            Err(reason) => format!("MPI through the host's memory, because {reason}"),
        };
        Ok(this)
    }

    /// Connects with RCCL or NCCL and tries a sum, and returns the library's name.
    fn connect_gpus(&mut self, only_mpi: bool) -> Result<&'static str, String> {
        let found = match self.device.executor() {
            _ if only_mpi => Err("MPI was asked for".into()),
            Executor::Gpu(driver) if !self.device.name().starts_with("sim:") => {
                NcclLibrary::open(self.device.target() == Some(NVIDIA)).map(|library| (library, driver.clone()))
            }
            _ => Err(format!("RCCL does not run on {}", self.device.name())),
        };
        let (library, driver) = self.on_all_ranks(found)?;
        let id = match self.mpi {
            Some(_) if self.rank > 0 => Ok(UniqueId([0; 128])),
            None if env::var_os("NCCL_COMM_ID").is_none() => Err("the launcher gives no MASTER_ADDR".into()),
            _ => library.unique_id(&driver).map_err(|error| error.to_string()),
        };
        let mut id = self.on_all_ranks(id)?;
        if let Some(mpi) = &mut self.mpi {
            mpi.run(Collective::Broadcast(0), DType::U8, &mut id.0).map_err(|error| error.to_string())?;
        }
        let connected = NcclStream::connect(library, &driver, id, self.rank, self.size);
        let connected = connected.map(|stream| self.nccl = Some(stream)).map_err(|error| error.to_string());
        let tried = self.on_all_ranks(connected).and_then(|()| self.try_a_sum(library.name));
        if tried.is_err() {
            self.nccl.take().into_iter().for_each(NcclStream::abort);
            self.in_flight.clear();
        }
        tried.map(|()| library.name)
    }

    fn try_a_sum(&mut self, library: &str) -> Result<(), String> {
        const LENGTH: usize = 1 << 16;
        let values =
            |offset: usize, factor: usize| Vec::from_iter((0..LENGTH).map(|at| (at % 251 * factor + offset) as f32));
        let queued = Tensor::from_slice(&self.device, &[LENGTH], &values(self.rank, 1))
            .and_then(|tensor| self.start(&[(Collective::AllReduce, tensor.clone())]).map(|()| tensor));
        // In a chipset's slot, the sum fails to start on that rank alone. The others would wait for it for ever.
        let tensor = self.on_all_ranks(queued.map_err(|error| error.to_string()))?;
        let checked = match self.wait().and_then(|()| tensor.to_vec::<f32>()) {
            Ok(sums) if sums == values((0..self.size).sum(), self.size) => Ok(()),
            Ok(_) => Err(format!("{library} gives a wrong sum")),
            Err(error) => Err(error.to_string()),
        };
        self.on_all_ranks(checked)
    }

    /// Makes one rank's failure everybody's, if there is MPI to tell them.
    fn on_all_ranks<T>(&mut self, own: Result<T, String>) -> Result<T, String> {
        let Some(mpi) = &mut self.mpi else { return own };
        let failures = mpi.all_gather(&[own.is_err().into()]).map_err(|error| error.to_string())?;
        match failures.iter().position(|&failed| failed != 0) {
            Some(rank) if own.is_ok() => Err(format!("rank {rank} cannot use RCCL or NCCL")),
            _ => own,
        }
    }

    /// The library that is used and, if that is MPI, why.
    pub fn description(&self) -> &str {
        &self.description
    }

    /// RCCL's or NCCL's communicator, whose failures show only if some thread asks for them.
    pub fn to_watch(&self) -> Option<Arc<Nccl>> {
        self.nccl.as_ref().map(|nccl| nccl.shared.clone())
    }

    /// Starts collectives on what the tensors hold after the work that is queued so far. Later work may use those tensors
    /// only after a [`wait`](Self::wait), or their values are unspecified. With MPI, this blocks until they are done.
    pub fn start(&mut self, parts: &[(Collective, Tensor)]) -> Result<()> {
        for (collective, tensor) in parts {
            ensure!(CHECK, *tensor.device() == self.device, "{tensor:?} is not on this rank's device");
            CHECK.contiguous("the tensor", tensor)?;
            if !matches!(collective, Collective::Broadcast(_)) {
                CHECK.dtype("a tensor to sum", tensor, &[DType::F32, DType::BF16])?;
            }
            let rounds = if *collective == Collective::AllReduce { 2 } else { 1 };
            self.traffic.sent_bytes += (rounds * tensor.bytes() * (self.size - 1)) as f64 / self.size as f64;
        }
        let Some(nccl) = &mut self.nccl else {
            return parts.iter().try_for_each(|(collective, tensor)| self.through_host(*collective, tensor));
        };
        self.in_flight.extend(parts.iter().map(|(_, tensor)| tensor.clone()));
        let memory = |(collective, tensor): &(Collective, Tensor)| {
            (*collective, tensor.dtype(), tensor.as_ptr().addr()..tensor.as_ptr().addr() + tensor.bytes())
        };
        // SAFETY: the ranges are those of tensors on this device, which `in_flight` holds until `wait`.
        unsafe { nccl.start(&Vec::from_iter(parts.iter().map(memory))) }
    }

    fn through_host(&mut self, collective: Collective, tensor: &Tensor) -> Result<()> {
        let mpi = self.mpi.as_mut().expect("there is one of the two libraries");
        let (gives, gets) = match collective {
            Collective::AllReduce => (true, true),
            Collective::Reduce(root) => (true, root == self.rank),
            Collective::Broadcast(root) => (root == self.rank, root != self.rank),
        };
        let flat = tensor.reshape(&[tensor.len()])?;
        self.staging.resize(self.staging.len().max(flat.len().min(PIECE)), 0.0);
        for first in (0..flat.len()).step_by(PIECE) {
            let piece = flat.narrow(0, first, PIECE.min(flat.len() - first))?;
            let bytes = &mut as_bytes_mut(&mut self.staging)[..piece.bytes()];
            if gives {
                piece.read_bytes(bytes)?;
            }
            let started = Instant::now();
            mpi.run(collective, piece.dtype(), bytes)?;
            self.traffic.busy += started.elapsed();
            if gets {
                piece.write_bytes(bytes)?;
            }
        }
        Ok(())
    }

    /// Makes the device's later work wait for the collectives so far. The caller does not wait.
    pub fn wait(&mut self) -> Result<()> {
        if let Some(nccl) = self.nccl.as_mut().filter(|_| !self.in_flight.is_empty()) {
            nccl.precede_work()?;
            self.in_flight.clear();
        }
        Ok(())
    }

    /// Each rank's `own` bytes, which may differ in number, in the order of the ranks. It is meant for a few bytes.
    pub fn all_gather(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let lengths = self.all_gather_evenly(&own.len().to_le_bytes())?;
        let lengths = Vec::from_iter(lengths.as_chunks().0.iter().copied().map(usize::from_le_bytes));
        let mut padded = own.to_vec();
        padded.resize(lengths.iter().copied().fold(1, usize::max), 0);
        let all = self.all_gather_evenly(&padded)?;
        Ok(all.chunks(padded.len()).zip(lengths).map(|(bytes, length)| bytes[..length].to_vec()).collect())
    }

    /// Without MPI, each rank broadcasts its row of a matrix on the device.
    fn all_gather_evenly(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        if let Some(mpi) = &mut self.mpi {
            return mpi.all_gather(own);
        }
        let all = Tensor::empty(&self.device, DType::U8, &[self.size, own.len()])?;
        all.select(0, self.rank)?.write_bytes(own)?;
        let rows = (0..self.size).map(|rank| Ok((Collective::Broadcast(rank), all.select(0, rank)?)));
        self.start(&rows.collect::<Result<Vec<_>>>()?)?;
        self.wait()?;
        all.to_vec()
    }

    /// Waits for the collectives since the last call, and gives their cost.
    pub fn take_traffic(&mut self) -> Result<Traffic> {
        let traffic = std::mem::take(&mut self.traffic);
        let (busy, stalled) = self.nccl.as_mut().map_or(Ok((traffic.busy, traffic.busy)), NcclStream::take_times)?;
        Ok(Traffic { busy, stalled, ..traffic })
    }

    /// Ends a run that has gone well.
    pub fn finish(self) -> Result<()> {
        self.nccl.map_or(Ok(()), NcclStream::finish)?;
        self.mpi.map_or(Ok(()), Mpi::finish)
    }
}
