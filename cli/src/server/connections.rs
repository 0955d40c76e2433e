//! Accepts connections, and closes those that are silent, so that they cannot use up the process's file descriptors.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use axum::Router;
use futures_util::future::{Either, select};
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, Semaphore};
use tokio::time::sleep;
use tokio_io_timeout::TimeoutWriter;

use super::lanes::Lanes;

/// Each may hold a request's head and a small body.
const MAX_CONNECTIONS: usize = 2048;
const MAX_HEAD_BYTES: usize = 64 << 10;
/// A client may stall for this long, even in a crowd.
pub const GRACE: Duration = Duration::from_millis(500);
/// How often those who wait for a place call on stalled clients to leave.
pub const CALL_INTERVAL: Duration = Duration::from_millis(50);

/// Called while there is no place for a new connection. Each request has it as an extension.
pub type Crowded = Arc<Notify>;

#[derive(Clone, Copy)]
pub struct Timeouts {
    /// For a request's head, and for each piece of its body.
    pub silence: Duration,
    /// For a whole body, and for a client to take the next piece of a response.
    pub transfer: Duration,
}

impl Timeouts {
    /// From `--timeout`.
    pub fn new(seconds: Option<u32>) -> Self {
        let [silence, transfer] = seconds.map_or([10, 60], |seconds| [seconds, seconds.max(60)]);
        Self { silence: Duration::from_secs(silence.into()), transfer: Duration::from_secs(transfer.into()) }
    }
}

/// Serves `router` on a thread of its own.
pub fn listen(
    listener: std::net::TcpListener,
    router: Router,
    timeouts: Timeouts,
) -> io::Result<JoinHandle<io::Result<()>>> {
    listener.set_nonblocking(true)?;
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(Lanes::threads()).build()?;
    thread::Builder::new().name("http".into()).spawn(move || runtime.block_on(accept(listener, router, timeouts)))
}

async fn accept(listener: std::net::TcpListener, router: Router, timeouts: Timeouts) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    let (places, crowded) = (Arc::new(Semaphore::new(MAX_CONNECTIONS)), Arc::new(Notify::new()));
    loop {
        if let Ok(place) = places.clone().try_acquire_owned()
            && let Ok((stream, _)) = listener.accept().await
        {
            let connection = converse(stream, router.clone(), timeouts, crowded.clone());
            tokio::spawn(async move {
                connection.await;
                drop(place);
            });
        } else {
            // There is no place, or no file descriptor.
            crowded.notify_waiters();
            sleep(CALL_INTERVAL).await;
        }
    }
}

/// When the server is `crowded`, the connection closes as soon as it has no request to answer.
async fn converse(stream: TcpStream, router: Router, timeouts: Timeouts, crowded: Crowded) {
    // A token's event is small, and must not wait for the next.
    stream.set_nodelay(true).ok();
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(timeouts.transfer));
    let mut settings = http1::Builder::new();
    settings.timer(TokioTimer::new()).header_read_timeout(timeouts.silence).max_buf_size(MAX_HEAD_BYTES);
    let (router, has_request) = (TowerToHyperService::new(router), AtomicBool::new(false));
    let service = service_fn(|mut request: Request<Incoming>| {
        has_request.store(true, Ordering::Relaxed);
        request.extensions_mut().insert(crowded.clone());
        router.call(request)
    });
    let connection = pin!(settings.serve_connection(TokioIo::new(Box::pin(stream)), service));
    let must_leave = pin!(async {
        sleep(GRACE).await;
        crowded.notified().await;
    });
    // An error here is the client's: it has left, was too slow, or does not speak HTTP.
    if let Either::Right(((), mut connection)) = select(connection, must_leave).await
        // A graceful shutdown would wait for the rest of a first head.
        && has_request.load(Ordering::Relaxed)
    {
        connection.as_mut().graceful_shutdown();
        connection.await.ok();
    }
}
