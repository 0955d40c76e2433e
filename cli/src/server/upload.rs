//! Receives a request's body within limits on its size and time, and on the memory of all bodies together.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::StatusCode;
use futures_util::StreamExt;
use futures_util::future::{Either, select};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::connections::{CALL_INTERVAL, Crowded, GRACE, Timeouts};
use super::error::{ApiError, Result};

const MAX_BYTES: usize = 8 << 20;
/// Sizes and their numbers of permits. A body that grows past a size needs one of its permits, and releases the one it had.
const SIZE_CLASSES: [(usize, usize); 2] = [(64 << 10, 128), (1 << 20, 16)];
/// An upload that falls [`GRACE`] behind this pace has stalled.
const MIN_BYTES_PER_SECOND: f64 = 65_536.0;

/// The places for large bodies.
pub struct Uploads([SizeClass; SIZE_CLASSES.len()]);

struct SizeClass {
    past_bytes: usize,
    places: Arc<Semaphore>,
    /// Called while a body waits for a place.
    wanted: Notify,
}

impl SizeClass {
    async fn enter(&self) -> Option<OwnedSemaphorePermit> {
        let mut place = pin!(self.places.clone().acquire_owned());
        loop {
            match timeout(CALL_INTERVAL, &mut place).await {
                Ok(place) => return place.ok(),
                Err(_) => self.wanted.notify_waiters(),
            }
        }
    }
}

impl Default for Uploads {
    fn default() -> Self {
        Self(SIZE_CLASSES.map(|(past_bytes, places)| SizeClass {
            past_bytes,
            places: Arc::new(Semaphore::new(places)),
            wanted: Notify::new(),
        }))
    }
}

impl Uploads {
    /// The body, and its place if it needs one. A stalled upload ends once others need its place or its connection's.
    pub async fn receive(
        &self,
        request: Request,
        timeouts: Timeouts,
    ) -> Result<(Vec<u8>, Option<OwnedSemaphorePermit>)> {
        let (crowded, body) = (request.extensions().get::<Crowded>().cloned().unwrap_or_default(), request.into_body());
        // A client that is not far over is heard out, since many read no answer before they have sent everything.
        if body.size_hint().lower() > 2 * MAX_BYTES as u64 {
            return Err(too_large());
        }
        let (mut pieces, mut bytes, mut place) = (body.into_data_stream(), Vec::new(), None);
        let (mut class, mut larger_classes) = (None::<&SizeClass>, self.0.iter().peekable());
        let (mut stalls_at, mut deadline) = (Instant::now() + GRACE, Instant::now() + timeouts.transfer);
        loop {
            let next = pin!(timeout_at(deadline.min(Instant::now() + timeouts.silence), pieces.next()));
            let piece = match select(next, pin!(is_in_the_way(stalls_at, &crowded, class))).await {
                Either::Left((Ok(None), _)) => return Ok((bytes, place)),
                Either::Left((Ok(Some(piece)), _)) => piece,
                Either::Left((Err(_), _)) => {
                    let Timeouts { silence, transfer } = timeouts;
                    return Err(too_slow(&format!("paused for {silence:?}, or took over {transfer:?}")));
                }
                Either::Right(_) => return Err(too_slow("stalled while other requests needed its place")),
            };
            let piece = piece.map_err(|cause| ApiError::invalid(format!("the body cannot be read: {cause}")))?;
            bytes.extend_from_slice(&piece);
            if bytes.len() > MAX_BYTES {
                return Err(too_large());
            }
            let now = Instant::now();
            let earned = Duration::from_secs_f64(piece.len() as f64 / MIN_BYTES_PER_SECOND);
            stalls_at = (stalls_at + earned).clamp(now, now + GRACE);
            if let Some(larger) = larger_classes.next_if(|class| bytes.len() > class.past_bytes) {
                (place, class) = (larger.enter().await, Some(larger));
                (stalls_at, deadline) = (Instant::now() + GRACE, Instant::now() + timeouts.transfer);
            }
        }
    }
}

/// Ends when, after `stalls_at`, a connection or a place in `class` is wanted.
async fn is_in_the_way(stalls_at: Instant, crowded: &Crowded, class: Option<&SizeClass>) {
    sleep_until(stalls_at).await;
    let is_wanted = async {
        match class {
            Some(class) => class.wanted.notified().await,
            None => pending().await,
        }
    };
    select(pin!(crowded.notified()), pin!(is_wanted)).await;
}

fn too_large() -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {} MiB", MAX_BYTES >> 20))
}

fn too_slow(how: &str) -> ApiError {
    ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body {how}"))
}
