//! Runs a grid's blocks on the host's threads. `hip/sim/scheduler.cpp` runs the lanes within each.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::memory::Guarded;
use crate::catalog::{Kernel, SimulatedKernel};

const MAX_THREADS: usize = 1024;
const LDS_BYTES: usize = 65_536;
/// Not a power of two, or the tops of all stacks would compete for the same cache sets.
const STACK_BYTES: usize = (64 << 10) + 320;

#[repr(C)]
struct Block {
    kernel: SimulatedKernel,
    params: *const c_void,
    shared: *mut u8,
    stacks: *mut u8,
    stack_bytes: usize,
    seed: u64,
    threads: c_int,
    wave_size: c_int,
    index: [u32; 3],
}

unsafe extern "C" {
    fn lanefuse_sim_run_block(block: &Block) -> *const c_char;
}

/// Each launch takes the next seed, so running the same thing twice tries two orders of waves and lanes.
static SEED: LazyLock<AtomicU64> =
    LazyLock::new(|| std::env::var("LANEFUSE_SIM_SEED").ok().and_then(|seed| seed.parse().ok()).unwrap_or(0).into());

/// These threads run nothing but blocks, so they never wait for a stream that is waiting for them.
static WORKERS: LazyLock<ThreadPool> =
    LazyLock::new(|| ThreadPoolBuilder::new().build().expect("the system can start threads"));

thread_local! {
    static STACKS_AND_LDS: Option<(Guarded, Guarded)> = Guarded::new(MAX_THREADS * STACK_BYTES).zip(Guarded::new(LDS_BYTES));
}

/// # Safety
///
/// `params` must be the kernel's argument, with which it stays within live memory and its blocks do not race.
pub unsafe fn run(
    kernel: &Kernel,
    grid: [u32; 3],
    wave_size: c_int,
    params: *const c_void,
) -> Result<(), &'static CStr> {
    let entry = kernel.simulated.ok_or(c"the kernel was not built for the simulator")?;
    let (seed, params) = (SEED.fetch_add(1, Ordering::Relaxed), params.expose_provenance());
    let [x, y, z] = grid.map(u64::from);
    let run_block = |turn: u64| {
        let number = if seed % 2 == 0 { turn } else { x * y * z - 1 - turn };
        STACKS_AND_LDS.with(|memory| {
            let (stacks, lds) = memory.as_ref().ok_or(c"the host has no memory for the lanes' stacks")?;
            let block = Block {
                kernel: entry,
                params: with_exposed_provenance(params),
                // The LDS ends at the guard page, so that reading past the kernel's own LDS faults.
                shared: with_exposed_provenance_mut(
                    lds.address() + LDS_BYTES - kernel.shared_bytes.next_multiple_of(16),
                ),
                stacks: with_exposed_provenance_mut(stacks.address()),
                stack_bytes: STACK_BYTES,
                seed: (seed << 32 ^ number).wrapping_mul(0x9e37_79b9_7f4a_7c15),
                threads: kernel.threads as c_int,
                wave_size,
                index: [number % x, number / x % y, number / x / y].map(|index| index as u32),
            };
            // SAFETY: the stacks and the LDS are this thread's and large enough; a fault is a string literal.
            unsafe {
                block.shared.write_bytes(0xff, kernel.shared_bytes);
                lanefuse_sim_run_block(&block).as_ref().map_or(Ok(()), |fault| Err(CStr::from_ptr(fault)))
            }
        })
    };
    let run_grid = || WORKERS.install(|| (0..x * y * z).into_par_iter().try_for_each(run_block));
    match rayon::current_thread_index() {
        None => run_grid(),
        // While it waits in `install`, a worker takes up its own pool's tasks, and one of those may need this stream.
        Some(_) => thread::scope(|scope| scope.spawn(run_grid).join()).expect("a block does not panic"),
    }
}
