//! The simulator's streams and events. Work runs as soon as it is queued, except for downloads into pinned memory. Those
//! run as late as HIP allows, so that a missing wait gives wrong bytes.

use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use super::{Handle, Status};

/// How long the host waits for a late download. Meanwhile its other threads can queue work that overtakes it.
const LATENCY: Duration = Duration::from_millis(5);

struct Download {
    at: Point,
    to: usize,
    from: usize,
    bytes: usize,
}

/// A place in a stream's queue.
#[derive(Clone, Copy)]
struct Point {
    stream: Handle,
    time: usize,
}

impl Point {
    fn now(stream: Handle) -> Self {
        Self { stream, time: next_number() }
    }

    fn follows(self, download: &Download) -> bool {
        self.stream == download.at.stream && self.time > download.at.time
    }
}

static LATE: Mutex<Vec<Download>> = Mutex::new(Vec::new());
/// Where each event was last recorded.
static EVENTS: Mutex<BTreeMap<Handle, Point>> = Mutex::new(BTreeMap::new());

fn next_number() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// # Safety
///
/// Both ranges must stay allocated until something has waited for the download.
pub unsafe fn download_late(to: *mut u8, from: *const u8, bytes: usize, stream: Handle) {
    let (to, from) = (to.expose_provenance(), from.expose_provenance());
    LATE.lock().unwrap().push(Download { at: Point::now(stream), to, from, bytes });
}

fn run_up_to(point: Point) {
    for Download { to, from, bytes, .. } in LATE.lock().unwrap().extract_if(.., |download| point.follows(download)) {
        // SAFETY: the caller of `download_late` vouches for both ranges.
        unsafe { with_exposed_provenance_mut::<u8>(to).copy_from(with_exposed_provenance(from), bytes) };
    }
}

fn recorded(event: Handle) -> Option<Point> {
    EVENTS.lock().unwrap().get(&event).copied()
}

pub extern "C" fn create(handle: &mut Handle, _flags: c_uint) -> Status {
    *handle = next_number();
    0
}

/// Other work on a stream calls this before it runs.
pub extern "C" fn synchronize(stream: Handle) -> Status {
    run_up_to(Point::now(stream));
    0
}

pub extern "C" fn record_event(event: Handle, stream: Handle) -> Status {
    EVENTS.lock().unwrap().insert(event, Point::now(stream));
    0
}

pub extern "C" fn wait_for_event(_stream: Handle, event: Handle, _flags: c_uint) -> Status {
    recorded(event).into_iter().for_each(run_up_to);
    0
}

pub extern "C" fn synchronize_event(event: Handle) -> Status {
    if let Some(point) = recorded(event) {
        if LATE.lock().unwrap().iter().any(|download| point.follows(download)) {
            thread::sleep(LATENCY);
        }
        run_up_to(point);
    }
    0
}

pub extern "C" fn destroy_event(event: Handle) -> Status {
    EVENTS.lock().unwrap().remove(&event);
    0
}
