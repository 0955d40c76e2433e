//! Runs a request of any protocol, and sends its reply whole or as a stream of events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use lanefuse_engine::Error;
use lanefuse_engine::generate::{self, Event, Outcome, Token};
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, timeout_at};

use super::Server;
use super::body::{Body, with_body};
use super::error::{ApiError, JSON, Result};
use super::worker::{Job, Requests};

/// A comment, which clients skip. It keeps them, and proxies, from giving up on a stream during a long prompt.
const PING: &str = ":\n\n";

/// How a response is sent.
#[derive(Clone, Copy)]
pub struct Delivery {
    pub stream: bool,
    /// How long a stream may be silent.
    pub ping_interval: Option<Duration>,
}

/// Turns the scheduler's events into one protocol's response. If that has several choices, each has a responder.
pub trait Responder: Send + Sized + 'static {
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
    /// What follows the closing of a stream's last choice. `outcomes` are those of all choices, in order.
    fn ending(&self, _outcomes: &[Outcome]) -> String {
        String::new()
    }
    /// The response that is not streamed, from the `wholes` of several choices.
    fn join(&self, wholes: Vec<Value>, _outcomes: &[Outcome]) -> Value {
        wholes.into()
    }
}

/// `translate` reads the protocol's request. When the client leaves, this future or its stream is
/// dropped, and the closed channel cancels the request.
pub async fn complete<R: Responder>(
    server: Arc<Server>,
    request: Request,
    translate: impl FnOnce(Arc<Server>, &Body) -> Result<(generate::Request, R)> + Send + 'static,
) -> Result<Response> {
    complete_choices(server, request, |server, body| {
        let (request, responder) = translate(server, body)?;
        Ok((Box::new(std::iter::once(request)), vec![responder]))
    })
    .await
}

/// As [`complete`], for a request that may have several choices.
pub async fn complete_choices<R: Responder>(
    server: Arc<Server>,
    request: Request,
    translate: impl FnOnce(Arc<Server>, &Body) -> Result<(Requests, Vec<R>)> + Send + 'static,
) -> Result<Response> {
    let (responders, events) = submit(server, request, translate).await?;
    let choices = Choices { outcomes: vec![None; responders.len()], responders, events };
    if choices.responders[0].delivery().stream { Ok(choices.stream()) } else { choices.whole().await }
}

/// Takes a place in the queue, and hands the scheduler the requests that `translate` makes of the body.
pub async fn submit<T: Send + 'static>(
    server: Arc<Server>,
    request: Request,
    translate: impl FnOnce(Arc<Server>, &Body) -> Result<(Requests, T)> + Send + 'static,
) -> Result<(T, Events)> {
    let prepare = move |server: &Arc<Server>, body: &Body| {
        let place = server.places.clone().try_acquire_owned().map_err(|_| {
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "every slot is busy and the queue is full; try again later")
        })?;
        Ok((translate(server.clone(), body)?, place))
    };
    let ((requests, translated), place) = with_body(server.clone(), request, prepare).await?;
    let ((events, receiver), unfinished) = (unbounded_channel(), requests.len());
    server.jobs.send(Job { requests: requests.enumerate(), events, _place: place }).map_err(|_| shutting_down())?;
    Ok((translated, Events { receiver, unfinished }))
}

/// The events of the requests that were submitted together. Dropping it cancels them.
pub struct Events {
    receiver: UnboundedReceiver<(usize, Event)>,
    unfinished: usize,
}

impl Events {
    pub fn is_open(&self) -> bool {
        self.unfinished > 0
    }

    /// The next one, with the index of its request. A failure of any request is an error.
    pub async fn next(&mut self) -> Result<(usize, Event)> {
        match self.receiver.recv().await.ok_or_else(shutting_down)? {
            (_, Event::Failed(error)) => Err(error.into()),
            (index, event) => {
                self.unfinished -= usize::from(matches!(event, Event::Done(_)));
                Ok((index, event))
            }
        }
    }
}

/// The choices of one response, while they are generated.
struct Choices<R> {
    responders: Vec<R>,
    outcomes: Vec<Option<Outcome>>,
    events: Events,
}

impl<R: Responder> Choices<R> {
    /// Hands the next event to its choice, and returns that one's index.
    async fn advance(&mut self) -> Result<usize> {
        let (index, event) = self.events.next().await?;
        match event {
            Event::Token(token) => self.responders[index].add(token)?,
            Event::Done(outcome) => self.outcomes[index] = Some(outcome),
            Event::Failed(_) => unreachable!("that is an error"),
        }
        Ok(index)
    }

    fn take_outcomes(&mut self) -> Vec<Outcome> {
        self.outcomes.drain(..).flatten().collect()
    }

    async fn whole(mut self) -> Result<Response> {
        while self.events.is_open() {
            self.advance().await?;
        }
        let text = off_thread(move || {
            let outcomes = self.take_outcomes();
            let wholes = self.responders.iter_mut().zip(&outcomes).map(|(choice, outcome)| choice.whole(outcome));
            match <[Value; 1]>::try_from(Vec::from_iter(wholes)) {
                Ok([only]) => only.to_string(),
                Err(wholes) => self.responders[0].join(wholes, &outcomes).to_string(),
            }
        });
        Ok(([(header::CONTENT_TYPE, JSON)], text.await?).into_response())
    }

    /// The request has passed every check, so the headers go out at once.
    fn stream(mut self) -> Response {
        let opening: String = self.responders.iter_mut().map(R::opening).collect();
        let rest = stream::unfold(Some(self), |choices| async {
            let mut choices = choices?;
            Some(match choices.next_text().await {
                Ok(text) => (text, choices.events.is_open().then_some(choices)),
                Err(error) => (choices.responders[0].failure(&error), None),
            })
        });
        let body = axum::body::Body::from_stream(stream::iter([opening]).chain(rest).map(Ok::<_, Infallible>));
        ([(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")], body).into_response()
    }

    /// A stream's next text, which is a ping if nothing else comes in time.
    async fn next_text(&mut self) -> Result<String> {
        let ping_time = self.responders[0].delivery().ping_interval.map(|interval| Instant::now() + interval);
        loop {
            let index = match ping_time {
                None => self.advance().await?,
                Some(time) => match timeout_at(time, self.advance()).await {
                    Ok(index) => index?,
                    Err(_) => return Ok(self.responders[0].ping()),
                },
            };
            let mut text = match &self.outcomes[index] {
                None => self.responders[index].unsent(),
                Some(outcome) => self.responders[index].closing(outcome),
            };
            if !self.events.is_open() {
                let outcomes = self.take_outcomes();
                text += &self.responders[0].ending(&outcomes);
            }
            if !text.is_empty() || !self.events.is_open() {
                return Ok(text);
            }
        }
    }
}

/// Writes a response that may be large, without holding up the thread that serves all connections.
pub async fn off_thread(write: impl FnOnce() -> String + Send + 'static) -> Result<String> {
    Ok(tokio::task::spawn_blocking(write).await.or(Err(Error::Internal))?)
}

/// Compact JSON has no line break, so no text can end its event early.
pub fn server_events(chunks: impl IntoIterator<Item = Value>) -> String {
    chunks.into_iter().map(|chunk| format!("data: {chunk}\n\n")).collect()
}

fn shutting_down() -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down")
}
