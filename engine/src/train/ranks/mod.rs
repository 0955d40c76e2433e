//! Data-parallel training: each process, or *rank*, has the whole model and takes a share of each step's rows. The
//! gradients are summed, so every rank makes the same update. Rank 0 alone writes.

mod agreement;
mod watchdog;

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lanefuse::internal::collectives::{Collective, Communicator, Launch, Traffic};
use lanefuse::{Device, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use self::watchdog::{Watch, Watchdog};
use crate::{Error, Result};

/// How the ranks are to connect.
#[derive(Clone, Copy)]
pub struct Connection {
    /// Whether to leave RCCL and NCCL untried.
    pub only_mpi: bool,
    /// How long a rank waits for the others.
    pub timeout: Duration,
    /// Is called on a thread of its own, with the cause, when a wait has failed. No collective can be cancelled, so this
    /// has to end the process.
    pub give_up: fn(&str) -> !,
}

/// The processes of a run, as one of them sees them. The default is a process on its own, and a clone is the same rank.
///
/// All ranks must call the methods that return a `Result` in the same order.
#[derive(Clone, Default)]
pub struct Ranks(Option<Arc<Member>>);

struct Member {
    rank: usize,
    size: usize,
    /// `None` once the rank has left. After a failure it is never dropped, since that would wait for the other ranks.
    communicator: &'static Mutex<Option<Communicator>>,
    watchdog: Arc<Watchdog>,
}

impl Ranks {
    /// Waits for the other processes of `launch`, and logs which library joins them. If there is none, the error ends
    /// with `remedy`.
    pub fn join(launch: &Launch, device: &Device, connection: Connection, remedy: &str) -> Result<Self> {
        let watchdog = Watchdog::start(connection);
        let _watch = watchdog.watch();
        let communicator = Communicator::open(launch, device, connection.only_mpi)
            .map_err(|reason| Error::Ranks(format!("the {} ranks cannot connect: {reason}{remedy}", launch.size)))?;
        tracing::info!("{} ranks; the collectives are those of {}", launch.size, communicator.description());
        watchdog.poll(communicator.to_watch());
        let communicator = Box::leak(Box::new(Mutex::new(Some(communicator))));
        let ranks = Self(Some(Arc::new(Member { rank: launch.rank, size: launch.size, communicator, watchdog })));
        // This comes first, since another version may go on with other exchanges.
        ranks.agree(json!({"the version of lanefuse": env!("CARGO_PKG_VERSION")}))?;
        ranks.agree(json!({"whether the device is a GPU": device.target().is_some()}))?;
        tracing::info!("the ranks' devices: {}", ranks.gather(device.name().to_owned())?.join(", "));
        Ok(ranks)
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, |member| member.rank)
    }

    /// How many processes there are.
    pub fn size(&self) -> usize {
        self.0.as_ref().map_or(1, |member| member.size)
    }

    /// Whether this is rank 0.
    pub fn is_first(&self) -> bool {
        self.rank() == 0
    }

    /// Whether it is true for any rank.
    pub fn any(&self, own: bool) -> Result<bool> {
        Ok(self.gather(own)?.contains(&true))
    }

    /// Rank 0's value.
    pub fn of_first<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<T> {
        Ok(self.gather(own)?.swap_remove(0))
    }

    /// Waits until every rank has come this far, and closes the connections.
    pub fn leave(self) -> Result<()> {
        self.gather(())?;
        let Some(member) = &self.0 else { return Ok(()) };
        let (_watch, communicator) = (self.watch(), member.communicator.lock().unwrap().take());
        Ok(communicator.map_or(Ok(()), Communicator::finish)?)
    }

    /// This rank's part of `count` rows, which stay `together` in runs of that many. It may be empty.
    pub(super) fn share(&self, count: usize, together: usize) -> Range<usize> {
        let first_of = |rank: usize| count / together * rank / self.size() * together;
        first_of(self.rank())..first_of(self.rank() + 1)
    }

    /// Each rank's value, in order.
    pub(super) fn gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        if self.0.is_none() {
            return Ok(vec![own]);
        }
        let unreadable = |cause| Error::Ranks(format!("the ranks do not run the same command: {cause}"));
        let bytes = serde_json::to_vec(&own).map_err(unreadable)?;
        let all = self.exchange(|communicator| communicator.all_gather(&bytes))?;
        all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(unreadable)).collect()
    }

    /// Each rank's numbers, one after another. They travel as bits, since JSON has no NaN.
    pub(super) fn concatenate(&self, own: impl IntoIterator<Item = f64>) -> Result<Vec<f64>> {
        let all = self.gather(Vec::from_iter(own.into_iter().map(f64::to_bits)))?;
        Ok(all.into_iter().flatten().map(f64::from_bits).collect())
    }

    /// Starts collectives beside the device's work. That work may use the tensors again after a [`wait`](Self::wait).
    pub(super) fn start(&self, parts: impl IntoIterator<Item = (Collective, Tensor)>) -> Result<()> {
        self.exchange(|communicator| match &Vec::from_iter(parts)[..] {
            [] => Ok(()),
            parts => communicator.start(parts),
        })
    }

    pub(super) fn wait(&self) -> Result<()> {
        self.exchange(Communicator::wait)
    }

    /// The cost of the collectives since the last call.
    pub(super) fn take_traffic(&self) -> Result<Traffic> {
        self.exchange(Communicator::take_traffic)
    }

    /// Holds the time-out over work in which any wait for the device may be a wait for the other ranks.
    pub(super) fn watch(&self) -> Option<Watch> {
        self.0.as_ref().map(|member| member.watchdog.watch())
    }

    /// A process on its own has nothing to exchange, and gets the default.
    fn exchange<T: Default>(&self, call: impl FnOnce(&mut Communicator) -> lanefuse::Result<T>) -> Result<T> {
        let Some(member) = &self.0 else { return Ok(T::default()) };
        let (_watch, mut communicator) = (self.watch(), member.communicator.lock().unwrap());
        let communicator = communicator.as_mut().expect("a rank that has left exchanges nothing");
        call(communicator).map_err(|error| match error {
            lanefuse::Error::Driver { .. } => Error::Ranks(watchdog::failure(&error)),
            error => error.into(),
        })
    }
}
