//! The threads that the CPU's ops run on.
//!
//! A rayon worker that waits for part of an op runs other tasks of its pool meanwhile. A task from another caller could
//! then wait for the device lock that the op holds, and deadlock. So each pool here serves one caller at a time.

use std::cell::Cell;
use std::panic::resume_unwind;
use std::sync::Mutex;
use std::thread;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

static IDLE: Mutex<Vec<ThreadPool>> = Mutex::new(Vec::new());

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` on a worker of an idle pool, which has as many threads as the caller's pool.
pub fn among_workers<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    if IS_OURS.get() {
        return work();
    }
    let (mut work, mut result) = (Some(work), None);
    in_idle_pool(&mut || result = work.take().map(|work| work()));
    result.expect("the pool ran it once")
}

/// Not generic, so that it is compiled once and not for each op.
fn in_idle_pool(work: &mut (dyn FnMut() + Send)) {
    let threads = rayon::current_num_threads();
    let idle = IDLE.lock().unwrap().extract_if(.., |pool| pool.current_num_threads() == threads).next();
    let pool = idle.unwrap_or_else(|| {
        let builder = ThreadPoolBuilder::new().num_threads(threads).start_handler(|_| IS_OURS.set(true));
        builder.build().expect("the system can start threads")
    });
    match rayon::current_thread_index() {
        None => pool.install(work),
        // This thread must block. `install` would let it run its own pool's tasks while it waits.
        Some(_) => thread::scope(|scope| scope.spawn(|| pool.install(work)).join())
            .unwrap_or_else(|panic| resume_unwind(panic)),
    }
    IDLE.lock().unwrap().push(pool);
}

/// Runs an op that holds the device lock. If the caller is in no pool, the op stays on this thread, so that a small op
/// wakes no other.
pub fn apart_from_callers_tasks<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    if rayon::current_thread_index().is_none() { work() } else { among_workers(work) }
}

/// Copies into pinned memory. One thread alone is slower than PCIe, but a short copy is not worth waking others for.
pub fn copy_in_parallel(to: &mut [u8], from: &[u8]) {
    const TASK_BYTES: usize = 1 << 18;
    if from.len() < 2 * TASK_BYTES {
        return to.copy_from_slice(from);
    }
    let tasks = to.par_chunks_mut(TASK_BYTES).zip(from.par_chunks(TASK_BYTES));
    // The caller holds the device lock, which every thread of its own pool may be waiting for.
    among_workers(|| tasks.for_each(|(to, from)| to.copy_from_slice(from)));
}
