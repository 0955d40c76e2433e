//! The routes, and the key and limits that guard them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use futures_util::{StreamExt, stream};
use lanefuse_engine::Error;
use lanefuse_engine::generate::Event;
use serde_json::{Value, json};
use subtle::{Choice, ConstantTimeEq};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::error::{ApiError, Result, json_response};
use super::request::{Body, Prepared};
use super::response::{Api, Responder};
use super::worker::{Client, Job};
use super::{Server, status};

const MAX_BODY_BYTES: usize = 8 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

type Shared = State<Arc<Server>>;

pub fn router(server: Arc<Server>) -> Router {
    let completion = |api| post(move |State(server): Shared, request| complete(server, api, request));
    let report =
        |make: fn(&Server) -> Value| get(move |State(server): Shared| async move { json_response(&make(&server)) });
    let metrics = |State(server): Shared| async move {
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], status::metrics(&server))
    };
    let not_allowed = async || ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method");
    Router::new()
        .route("/v1/chat/completions", completion(Api::Chat))
        .route("/chat/completions", completion(Api::Chat))
        .route("/v1/completions", completion(Api::Completions))
        .route("/completion", completion(Api::Native))
        .route("/completions", completion(Api::Native))
        .route("/tokenize", tool(tokenize))
        .route("/detokenize", tool(detokenize))
        .route("/apply-template", tool(|server, body| Ok(json!({"prompt": server.render(body)?.0}))))
        .route("/props", report(status::props))
        .route("/slots", report(status::slots))
        .route("/metrics", get(metrics))
        .route_layer(middleware::from_fn_with_state(server.clone(), require_key))
        .route("/health", report(|_| json!({"status": "ok"})))
        .route("/v1/health", report(|_| json!({"status": "ok"})))
        .route("/models", report(status::models))
        .route("/v1/models", report(status::models))
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(not_allowed)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(server)
}

async fn require_key(State(server): Shared, request: Request, next: Next) -> Result<Response> {
    let given = given_key(request.headers()).unwrap_or_default().as_bytes();
    let is_known = server.keys.iter().fold(Choice::from(0), |known, key| known | key.as_bytes().ct_eq(given));
    if server.keys.is_empty() || is_known.into() {
        return Ok(next.run(request).await);
    }
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "Invalid API Key"))
}

fn given_key(headers: &HeaderMap) -> Option<&str> {
    let value = headers.get(header::AUTHORIZATION).or(headers.get("x-api-key"))?;
    let value = str::from_utf8(value.as_bytes()).ok()?;
    let bearer = value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    Some(bearer.map_or(value, |(_, key)| key.trim()))
}

/// Reads the body, and gives it to `work` on a thread that may take its time.
async fn with_body<T: Send + 'static>(
    server: Arc<Server>,
    request: Request,
    work: impl FnOnce(&Server, &Body) -> Result<T> + Send + 'static,
) -> Result<T> {
    let bytes = match tokio::time::timeout(BODY_TIMEOUT, Bytes::from_request(request, &())).await {
        Ok(Ok(bytes)) => bytes,
        Ok(Err(refusal)) if refusal.status() == StatusCode::PAYLOAD_TOO_LARGE => {
            return Err(ApiError::new(refusal.status(), format!("the body is over {} MiB", MAX_BODY_BYTES >> 20)));
        }
        Ok(Err(refusal)) => return Err(ApiError::new(refusal.status(), refusal)),
        Err(_) => {
            return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body took over {BODY_TIMEOUT:?}")));
        }
    };
    tokio::task::spawn_blocking(move || work(&server, &Body::parse(&bytes)?)).await.or(Err(Error::Internal))?
}

/// A route that needs no slot.
fn tool(work: fn(&Server, &Body) -> Result<Value>) -> MethodRouter<Arc<Server>> {
    post(move |State(server): Shared, request| async move {
        with_body(server, request, move |server, body| Ok(json_response(&work(server, body)?))).await
    })
}

fn tokenize(server: &Server, body: &Body) -> Result<Value> {
    let (text, tokenizer) = (body.get("content")?.unwrap_or_default(), &server.tokenizer);
    let tokens = if body.flag("add_special")? { tokenizer.encode(text)? } else { tokenizer.encode_rendered(text)? };
    if !body.flag("with_pieces")? {
        return Ok(json!({"tokens": tokens}));
    }
    let with_piece = |&id: &u32| {
        let bytes = server.vocabulary.bytes(id)?;
        Ok(json!({"id": id, "piece": str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from)}))
    };
    Ok(json!({"tokens": tokens.iter().map(with_piece).collect::<Result<Value>>()?}))
}

fn detokenize(server: &Server, body: &Body) -> Result<Value> {
    let (tokens, vocabulary): (Vec<u32>, _) = (body.get("tokens")?.unwrap_or_default(), server.config.vocabulary);
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
        return Err(ApiError::invalid(format!("token {token} lies past the vocabulary of {vocabulary}")));
    }
    Ok(json!({"content": server.tokenizer.decode(&tokens)?}))
}

/// When the client leaves, this future or its stream is dropped, and the closed channel cancels the request.
async fn complete(server: Arc<Server>, api: Api, request: Request) -> Result<Response> {
    let place = server.places.clone().try_acquire_owned().map_err(|_| {
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "every slot is busy and the queue is full; try again later")
    })?;
    let prepare = move |server: &Server, body: &Body| Ok((server.prepare(api, body)?, place));
    let (Prepared { request, parser, options }, place) = with_body(server.clone(), request, prepare).await?;
    let mut responder = Responder::new(server.clone(), options, parser, request.prompt.clone());
    let (sender, mut events) = unbounded_channel();
    server.jobs.send(Job { request, client: Client { events: sender, place } }).map_err(|_| shutting_down())?;
    if responder.options.stream {
        return stream_reply(responder, events).await;
    }
    loop {
        match events.recv().await.ok_or_else(shutting_down)? {
            Event::Token(token) => responder.add(token)?,
            Event::Done(outcome) => return Ok(json_response(&responder.whole(&outcome))),
            Event::Failed(error) => return Err(error.into()),
        }
    }
}

/// The headers wait for the first event, so that a refusal has its own status.
async fn stream_reply(mut responder: Responder, mut events: UnboundedReceiver<Event>) -> Result<Response> {
    let opening = server_events(responder.opening());
    let (first, goes_on) = next_events(&mut responder, &mut events).await?;
    let rest = stream::unfold(goes_on.then_some((responder, events)), |state| async {
        let (mut responder, mut events) = state?;
        Some(match next_events(&mut responder, &mut events).await {
            Ok((text, goes_on)) => (text, goes_on.then_some((responder, events))),
            Err(error) => (server_events([error.body()]), None),
        })
    });
    let body = axum::body::Body::from_stream(stream::iter([opening + &first]).chain(rest).map(Ok::<_, Infallible>));
    Ok(([(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")], body).into_response())
}

/// A stream's text for the scheduler's next event, and whether more will follow.
async fn next_events(responder: &mut Responder, events: &mut UnboundedReceiver<Event>) -> Result<(String, bool)> {
    match events.recv().await.ok_or_else(shutting_down)? {
        Event::Token(token) => responder.add(token).map(|()| (server_events(responder.chunk()), true)),
        Event::Done(outcome) => {
            let end = if responder.options.api == Api::Native { "" } else { "data: [DONE]\n\n" };
            Ok((server_events(responder.last_chunks(&outcome)) + end, false))
        }
        Event::Failed(error) => Err(error.into()),
    }
}

/// Compact JSON has no line break, so no text can end its event early.
fn server_events(chunks: impl IntoIterator<Item = Value>) -> String {
    chunks.into_iter().map(|chunk| format!("data: {chunk}\n\n")).collect()
}

fn shutting_down() -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down")
}
