//! Stops slow work on text, such as rendering a template, once nobody waits for its result.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Error, Result};

thread_local! {
    /// The template engine's callbacks take no argument of ours, so the flag belongs to the thread.
    static WATCHED: RefCell<Cancellation> = RefCell::default();
}

/// A flag that one thread sets and another watches. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    /// Asks the work to stop.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Runs `work` on this thread. After [`cancel`](Self::cancel), its slow steps fail with [`Error::Cancelled`].
    pub fn watch<T>(&self, work: impl FnOnce() -> T) -> T {
        let earlier = WATCHED.replace(self.clone());
        let result = work();
        WATCHED.set(earlier);
        result
    }
}

/// The flag of this thread's work, for another thread that does a part of it.
pub(crate) fn watched() -> Cancellation {
    WATCHED.with_borrow(Cancellation::clone)
}

/// Fails if this thread's work has been cancelled.
pub fn check() -> Result<()> {
    if WATCHED.with_borrow(|flag| flag.0.load(Ordering::Relaxed)) { Err(Error::Cancelled) } else { Ok(()) }
}
