//! Accepts connections, and closes those that are silent, so that they cannot use up the process's file descriptors.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use axum::Router;
use futures_util::future::{Either, select};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, Semaphore};
use tokio::time::sleep;
use tokio_io_timeout::TimeoutWriter;

/// Each may hold a request's head and a small body.
const MAX_CONNECTIONS: usize = 2048;
const MAX_HEAD_BYTES: usize = 64 << 10;
/// How many bodies are worked on at a time.
const PREPARING_THREADS: usize = 8;
/// A new connection has this long to send its request, even in a crowd.
const GRACE: Duration = Duration::from_millis(500);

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
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(PREPARING_THREADS).build()?;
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
            sleep(Duration::from_millis(50)).await;
        }
    }
}

/// When the server is `crowded`, the connection closes as soon as it has no request to answer.
async fn converse(stream: TcpStream, router: Router, timeouts: Timeouts, crowded: Arc<Notify>) {
    // A token's event is small, and must not wait for the next.
    stream.set_nodelay(true).ok();
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(timeouts.transfer));
    let mut settings = http1::Builder::new();
    settings.timer(TokioTimer::new()).header_read_timeout(timeouts.silence).max_buf_size(MAX_HEAD_BYTES);
    let connection = pin!(settings.serve_connection(TokioIo::new(Box::pin(stream)), TowerToHyperService::new(router)));
    let must_leave = pin!(async {
        sleep(GRACE).await;
        crowded.notified().await;
    });
    // An error here is the client's: it has left, was too slow, or does not speak HTTP.
    if let Either::Right(((), mut connection)) = select(connection, must_leave).await {
        connection.as_mut().graceful_shutdown();
        connection.await.ok();
    }
}
