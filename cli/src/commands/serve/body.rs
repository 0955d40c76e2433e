//! Reads a request's body within limits on its size and time, and on the memory of all bodies together.

use std::sync::Arc;

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::StatusCode;
use futures_util::StreamExt;
use lanefuse_engine::Error;
use lanefuse_engine::cancel::Cancellation;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::Server;
use super::error::{ApiError, Result};

const MAX_BYTES: usize = 8 << 20;
/// Parsed, a value takes about 100 bytes, and a list or an object up to 500.
const MAX_VALUES: usize = 1 << 20;
const MAX_CONTAINERS: usize = 1 << 18;
/// Only so many bodies over this size are in memory at a time. The others wait, unread.
const LARGE_BYTES: usize = 64 << 10;
const LARGE_BODIES: usize = 16;
/// Bodies over this size are worked on one at a time.
const HUGE_BYTES: usize = 512 << 10;

/// The turns that large bodies take.
pub struct BodyQueues {
    large: Arc<Semaphore>,
    huge: Arc<Semaphore>,
}

impl Default for BodyQueues {
    fn default() -> Self {
        Self { large: Arc::new(Semaphore::new(LARGE_BODIES)), huge: Arc::new(Semaphore::new(1)) }
    }
}

/// A request's JSON object. Null counts as absent.
pub struct Body(Map<String, Value>);

impl Body {
    fn parse(bytes: &[u8]) -> Result<Self> {
        let (values, containers) = count_values(bytes);
        if values > MAX_VALUES || containers > MAX_CONTAINERS {
            return Err(ApiError::invalid(format!(
                "the body has {values} JSON values, {containers} of them lists and objects; the limits are {MAX_VALUES} \
                 and {MAX_CONTAINERS}"
            )));
        }
        let members = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes));
        members.map(Self).map_err(|cause| ApiError::invalid(format!("the body is not a JSON object: {cause}")))
    }

    pub fn value(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    pub fn get<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Result<Option<T>> {
        self.value(name)
            .map(T::deserialize)
            .transpose()
            .map_err(|cause| ApiError::invalid(format!("`{name}`: {cause}")))
    }

    pub fn require(&self, name: &str) -> Result<&Value> {
        self.value(name).ok_or_else(|| ApiError::invalid(format!("`{name}` is required")))
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(false))
    }
}

/// The values in some JSON, and the lists and objects among them, by the commas and brackets outside its strings.
fn count_values(json: &[u8]) -> (usize, usize) {
    let (mut commas, mut containers, mut is_in_string, mut bytes) = (0, 0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match (byte, is_in_string) {
            (b'"', _) => is_in_string = !is_in_string,
            (b'\\', true) => drop(bytes.next()),
            (b',', false) => commas += 1,
            (b'[' | b'{', false) => containers += 1,
            _ => {}
        }
    }
    (commas + containers, containers)
}

/// Reads the body, and gives it to `work` on a thread that may take its time. The work stops if the client leaves.
pub async fn with_body<T: Send + 'static>(
    server: Arc<Server>,
    request: Request,
    work: impl FnOnce(&Server, &Body) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (bytes, large) = read(&server, request).await?;
    let huge = if bytes.len() > HUGE_BYTES { server.body_queues.huge.clone().acquire_owned().await.ok() } else { None };
    let guard = CancelOnDrop(Cancellation::default());
    let cancellation = guard.0.clone();
    let work = move || {
        let _turns = (large, huge);
        cancellation.watch(|| work(&server, &Body::parse(&bytes)?))
    };
    tokio::task::spawn_blocking(work).await.or(Err(Error::Internal))?
}

async fn read(server: &Server, request: Request) -> Result<(Vec<u8>, Option<OwnedSemaphorePermit>)> {
    let (timeouts, body) = (server.timeouts, request.into_body());
    let too_large =
        || ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {} MiB", MAX_BYTES >> 20));
    let too_slow = |_| {
        let (silence, transfer) = (timeouts.silence, timeouts.transfer);
        ApiError::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body paused for {silence:?}, or took over {transfer:?}"),
        )
    };
    // A client that is not far over is heard out, since many read no answer before they have sent everything.
    if body.size_hint().lower() > 2 * MAX_BYTES as u64 {
        return Err(too_large());
    }
    let (mut pieces, mut bytes, mut turn) = (body.into_data_stream(), Vec::new(), None);
    let mut deadline = Instant::now() + timeouts.transfer;
    while let Some(piece) =
        timeout_at(deadline.min(Instant::now() + timeouts.silence), pieces.next()).await.map_err(too_slow)?
    {
        bytes
            .extend_from_slice(&piece.map_err(|cause| ApiError::invalid(format!("the body cannot be read: {cause}")))?);
        if bytes.len() > MAX_BYTES {
            return Err(too_large());
        }
        if bytes.len() > LARGE_BYTES && turn.is_none() {
            turn = server.body_queues.large.clone().acquire_owned().await.ok();
            deadline = Instant::now() + timeouts.transfer;
        }
    }
    Ok((bytes, turn))
}

/// The future that holds this is dropped when its client leaves.
struct CancelOnDrop(Cancellation);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}
