//! Runs a request for a completion, and sends its reply whole or as a stream of events.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use lanefuse_engine::generate::Event;
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, timeout_at};

use super::Server;
use super::body::{Body, with_body};
use super::error::{ApiError, Result, json_response};
use super::request::Prepared;
use super::response::{Api, Responder};
use super::worker::{Client, Job};

/// A comment, which clients skip. It keeps them, and proxies, from giving up on a stream during a long prompt.
const PING: &str = ":\n\n";

/// When the client leaves, this future or its stream is dropped, and the closed channel cancels the request.
pub async fn complete(server: Arc<Server>, api: Api, request: Request) -> Result<Response> {
    let prepare = move |server: &Server, body: &Body| {
        let place = server.places.clone().try_acquire_owned().map_err(|_| {
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "every slot is busy and the queue is full; try again later")
        })?;
        Ok((server.prepare(api, body)?, place))
    };
    let (Prepared { request, parser, options }, place) = with_body(server.clone(), request, prepare).await?;
    let mut responder = Responder::new(server.clone(), options, parser, request.prompt.clone());
    let (sender, mut events) = unbounded_channel();
    server.jobs.send(Job { request, client: Client { events: sender, place } }).map_err(|_| shutting_down())?;
    if responder.options.stream {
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
fn stream_reply(responder: Responder, events: UnboundedReceiver<Event>) -> Response {
    let opening = server_events(responder.opening());
    let rest = stream::unfold(Some((responder, events)), |state| async {
        let (mut responder, mut events) = state?;
        Some(match next_text(&mut responder, &mut events).await {
            Ok((text, goes_on)) => (text, goes_on.then_some((responder, events))),
            Err(error) => (server_events([error.body()]), None),
        })
    });
    let body = axum::body::Body::from_stream(stream::iter([opening]).chain(rest).map(Ok::<_, Infallible>));
    ([(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")], body).into_response()
}

/// A stream's next text, which is a ping if nothing else comes in time, and whether more will follow.
async fn next_text(responder: &mut Responder, events: &mut UnboundedReceiver<Event>) -> Result<(String, bool)> {
    let ping_time = responder.options.ping_interval.map(|interval| Instant::now() + interval);
    loop {
        let event = match ping_time {
            None => events.recv().await,
            Some(time) => match timeout_at(time, events.recv()).await {
                Ok(event) => event,
                Err(_) => return Ok((PING.into(), true)),
            },
        };
        match event.ok_or_else(shutting_down)? {
            Event::Token(token) => {
                responder.add(token)?;
                if let Some(chunk) = responder.chunk() {
                    return Ok((server_events([chunk]), true));
                }
            }
            Event::Done(outcome) => {
                let end = if responder.options.api == Api::Native { "" } else { "data: [DONE]\n\n" };
                return Ok((server_events(responder.last_chunks(&outcome)) + end, false));
            }
            Event::Failed(error) => return Err(error.into()),
        }
    }
}

/// Compact JSON has no line break, so no text can end its event early.
fn server_events(chunks: impl IntoIterator<Item = Value>) -> String {
    chunks.into_iter().map(|chunk| format!("data: {chunk}\n\n")).collect()
}

fn shutting_down() -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down")
}
