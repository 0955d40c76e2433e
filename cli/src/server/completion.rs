//! Runs a request of any protocol, and sends its reply whole or as a stream of events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use lanefuse_engine::generate::{self, Event, Outcome, Token};
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, timeout_at};

use super::Server;
use super::body::{Body, with_body};
use super::error::{ApiError, Result, json_response};
use super::worker::{Client, Job};

/// A comment, which clients skip. It keeps them, and proxies, from giving up on a stream during a long prompt.
const PING: &str = ":\n\n";

/// How a response is sent.
#[derive(Clone, Copy)]
pub struct Delivery {
    pub stream: bool,
    /// How long a stream may be silent.
    pub ping_interval: Option<Duration>,
}

/// Turns the scheduler's events into one protocol's response.
pub trait Responder: Send + 'static {
    fn delivery(&self) -> Delivery;
    fn add(&mut self, token: Token) -> Result<()>;
    /// The text that a stream starts with.
    fn opening(&mut self) -> String;
    /// A stream's text for the tokens that were added since the last call. It may be empty.
    fn unsent(&mut self) -> String;
    /// The text that a stream ends with.
    fn closing(&mut self, outcome: &Outcome) -> String;
    /// The text that a stream ends with if its request fails.
    fn failure(&mut self, error: &ApiError) -> String {
        server_events([error.body()])
    }
    /// The text that keeps a silent stream open.
    fn ping(&mut self) -> String {
        PING.into()
    }
    /// The response that is not streamed.
    fn whole(&mut self, outcome: &Outcome) -> Value;
}

/// `translate` reads the protocol's request. When the client leaves, this future or its stream is
/// dropped, and the closed channel cancels the request.
pub async fn complete<R: Responder>(
    server: Arc<Server>,
    request: Request,
    translate: impl FnOnce(Arc<Server>, &Body) -> Result<(generate::Request, R)> + Send + 'static,
) -> Result<Response> {
    let prepare = move |server: &Arc<Server>, body: &Body| {
        let place = server.places.clone().try_acquire_owned().map_err(|_| {
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "every slot is busy and the queue is full; try again later")
        })?;
        Ok((translate(server.clone(), body)?, place))
    };
    let ((request, mut responder), place) = with_body(server.clone(), request, prepare).await?;
    let (sender, mut events) = unbounded_channel();
    server.jobs.send(Job { request, client: Client { events: sender, place } }).map_err(|_| shutting_down())?;
    if responder.delivery().stream {
        return Ok(stream_reply(responder, events));
    }
    loop {
        match events.recv().await.ok_or_else(shutting_down)? {
            Event::Token(token) => responder.add(token)?,
            Event::Done(outcome) => return Ok(json_response(&responder.whole(&outcome))),
            Event::Failed(error) => return Err(error.into()),
        }
    }
}

/// The request has passed every check, so the headers go out at once.
fn stream_reply(mut responder: impl Responder, events: UnboundedReceiver<Event>) -> Response {
    let opening = responder.opening();
    let rest = stream::unfold(Some((responder, events)), |state| async {
        let (mut responder, mut events) = state?;
        Some(match next_text(&mut responder, &mut events).await {
            Ok((text, goes_on)) => (text, goes_on.then_some((responder, events))),
            Err(error) => (responder.failure(&error), None),
        })
    });
    let body = axum::body::Body::from_stream(stream::iter([opening]).chain(rest).map(Ok::<_, Infallible>));
    ([(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")], body).into_response()
}

/// A stream's next text, which is a ping if nothing else comes in time, and whether more will follow.
async fn next_text(responder: &mut impl Responder, events: &mut UnboundedReceiver<Event>) -> Result<(String, bool)> {
    let ping_time = responder.delivery().ping_interval.map(|interval| Instant::now() + interval);
    loop {
        let event = match ping_time {
            None => events.recv().await,
            Some(time) => match timeout_at(time, events.recv()).await {
                Ok(event) => event,
                Err(_) => return Ok((responder.ping(), true)),
            },
        };
        match event.ok_or_else(shutting_down)? {
            Event::Token(token) => {
                responder.add(token)?;
                let text = responder.unsent();
                if !text.is_empty() {
                    return Ok((text, true));
                }
            }
            Event::Done(outcome) => return Ok((responder.closing(&outcome), false)),
            Event::Failed(error) => return Err(error.into()),
        }
    }
}

/// Compact JSON has no line break, so no text can end its event early.
pub fn server_events(chunks: impl IntoIterator<Item = Value>) -> String {
    chunks.into_iter().map(|chunk| format!("data: {chunk}\n\n")).collect()
}

fn shutting_down() -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down")
}
