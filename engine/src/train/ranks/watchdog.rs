//! Ends a rank whose wait for the others has failed, or has lasted too long.

use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use lanefuse::internal::collectives::Nccl;

use super::Connection;
use crate::Setting;

const INTERVAL: Duration = Duration::from_millis(200);

pub struct Watchdog {
    /// How many watches there are, and when one last began or ended.
    watches: Mutex<(usize, Instant)>,
    nccl: OnceLock<Option<Arc<Nccl>>>,
}

/// While one lives, some watch must begin or end within each time-out.
pub struct Watch(Arc<Watchdog>);

impl Watchdog {
    /// Its thread ends when it is dropped.
    pub fn start(Connection { timeout, give_up, .. }: Connection) -> Arc<Self> {
        let watchdog = Arc::new(Self { watches: Mutex::new((0, Instant::now())), nccl: OnceLock::new() });
        let weak = Arc::downgrade(&watchdog);
        thread::spawn(move || {
            while let Some(watchdog) = weak.upgrade() {
                if let Some(cause) = watchdog.cause_to_give_up(timeout) {
                    give_up(&cause);
                }
                thread::sleep(INTERVAL);
            }
        });
        watchdog
    }

    /// From now on it asks `nccl` for failures too.
    pub fn poll(&self, nccl: Option<Arc<Nccl>>) {
        self.nccl.get_or_init(|| nccl);
    }

    pub fn watch(self: &Arc<Self>) -> Watch {
        self.count(1);
        Watch(self.clone())
    }

    fn count(&self, change: isize) {
        let mut watches = self.watches.lock().unwrap();
        *watches = (watches.0.saturating_add_signed(change), Instant::now());
    }

    fn cause_to_give_up(&self, timeout: Duration) -> Option<String> {
        let (1.., since) = *self.watches.lock().unwrap() else { return None };
        if let Some(Err(error)) = self.nccl.get().and_then(Option::as_ref).map(|nccl| nccl.check()) {
            return Some(failure(&error));
        }
        let (seconds, [limit, backend]) = (timeout.as_secs(), ["ddp_timeout", "ddp_backend"].map(Setting));
        (since.elapsed() > timeout).then(|| match self.nccl.get() {
            None => format!(
                "the ranks have not connected within {seconds} s ({limit}): another rank has died or cannot be \
                 reached, or RCCL hangs, which {backend} mpi avoids"
            ),
            Some(_) => format!("another rank has died or hangs: there has been no answer for {seconds} s ({limit})"),
        })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.count(-1);
    }
}

/// The message for a library's error.
pub fn failure(error: &lanefuse::Error) -> String {
    format!("another rank has died, or its connection has failed: {error}")
}
