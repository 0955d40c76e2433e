//! The simulator's streams and events. Work is queued, and runs as late as HIP allows: only when the host waits for it, or
//! for work on another stream that waits for it. So a missing wait gives wrong bytes.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{CStr, c_uint};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::{FAULT, Handle, INVALID_HANDLE, LAUNCH_FAILED, Status};
use crate::driver::resources::BLOCKING;

/// How long a thread sleeps before a blocking event. Meanwhile the others can queue work that overtakes it.
const LATENCY: Duration = Duration::from_millis(5);

/// What went wrong in a kernel.
pub type Fault = &'static CStr;

enum Command {
    Run(Box<dyn FnOnce() -> Result<(), Fault> + Send>),
    Wait(Point),
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Command>,
    /// How many pieces of work have left the queue.
    done: usize,
    /// As on a GPU, a fault is final: no later work runs, and every wait reports it.
    fault: Option<Fault>,
}

type Stream = Arc<Mutex<Queue>>;

/// The end of a stream's first `count` pieces of work.
#[derive(Clone)]
struct Point {
    stream: Stream,
    count: usize,
}

struct Event {
    is_blocking: bool,
    recorded: Option<Point>,
}

static STREAMS: Mutex<BTreeMap<Handle, Stream>> = Mutex::new(BTreeMap::new());
static EVENTS: Mutex<BTreeMap<Handle, Event>> = Mutex::new(BTreeMap::new());

impl Point {
    fn end_of(stream: Stream) -> Self {
        let queue = stream.lock().unwrap();
        let count = queue.done + queue.waiting.len();
        drop(queue);
        Self { stream, count }
    }

    /// Runs the work before this point, and from other streams only the work that it waits for.
    fn reach(&self) -> Result<(), Fault> {
        loop {
            let mut queue = self.stream.lock().unwrap();
            if queue.fault.is_some() || queue.done >= self.count {
                return queue.fault.map_or(Ok(()), Err);
            }
            let mut outcome = Ok(());
            if let Some(Command::Wait(other)) = queue.waiting.front() {
                // Holding two streams at once could deadlock with another thread.
                let (other, position) = (other.clone(), queue.done);
                drop(queue);
                outcome = other.reach();
                queue = self.stream.lock().unwrap();
                if queue.done != position {
                    continue;
                }
            }
            if let Some(Command::Run(work)) = queue.waiting.pop_front() {
                outcome = work();
            }
            (queue.done, queue.fault) = (queue.done + 1, outcome.err());
        }
    }

    fn status(&self) -> Status {
        self.reach().map_err(|fault| FAULT.set(fault)).map_or(LAUNCH_FAILED, |()| 0)
    }
}

fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Null is the default stream.
fn with_stream(handle: Handle, action: impl FnOnce(Stream) -> Status) -> Status {
    let mut streams = STREAMS.lock().unwrap();
    let stream = if handle == 0 { Some(streams.entry(0).or_default().clone()) } else { streams.get(&handle).cloned() };
    drop(streams);
    stream.map_or(INVALID_HANDLE, action)
}

fn push(stream: Handle, work: Command) -> Status {
    with_stream(stream, |stream| {
        stream.lock().unwrap().waiting.push_back(work);
        0
    })
}

pub fn queue(stream: Handle, work: impl FnOnce() -> Result<(), Fault> + Send + 'static) -> Status {
    push(stream, Command::Run(Box::new(work)))
}

pub extern "C" fn create_stream(handle: &mut Handle, _flags: c_uint) -> Status {
    *handle = new_handle();
    STREAMS.lock().unwrap().insert(*handle, Stream::default());
    0
}

pub extern "C" fn synchronize(stream: Handle) -> Status {
    with_stream(stream, |stream| Point::end_of(stream).status())
}

pub extern "C" fn destroy_stream(stream: Handle) -> Status {
    let status = synchronize(stream);
    STREAMS.lock().unwrap().remove(&stream);
    status
}

pub extern "C" fn create_event(handle: &mut Handle, flags: c_uint) -> Status {
    *handle = new_handle();
    EVENTS.lock().unwrap().insert(*handle, Event { is_blocking: flags & BLOCKING != 0, recorded: None });
    0
}

pub extern "C" fn record_event(event: Handle, stream: Handle) -> Status {
    with_stream(stream, |stream| {
        let point = Point::end_of(stream);
        EVENTS.lock().unwrap().get_mut(&event).map_or(INVALID_HANDLE, |event| {
            event.recorded = Some(point);
            0
        })
    })
}

/// Calls `action` with the event's last record and whether it blocks. An event that was never recorded counts as
/// complete.
fn with_record(event: Handle, action: impl FnOnce(Point, bool) -> Status) -> Status {
    let found = EVENTS.lock().unwrap().get(&event).map(|event| (event.recorded.clone(), event.is_blocking));
    found.map_or(INVALID_HANDLE, |(point, is_blocking)| point.map_or(0, |point| action(point, is_blocking)))
}

pub extern "C" fn wait_for_event(stream: Handle, event: Handle, _flags: c_uint) -> Status {
    with_record(event, |point, _| push(stream, Command::Wait(point)))
}

pub extern "C" fn synchronize_event(event: Handle) -> Status {
    with_record(event, |point, is_blocking| {
        if is_blocking && point.stream.lock().unwrap().done < point.count {
            thread::sleep(LATENCY);
        }
        point.status()
    })
}

pub extern "C" fn destroy_event(event: Handle) -> Status {
    EVENTS.lock().unwrap().remove(&event).map_or(INVALID_HANDLE, |_| 0)
}
