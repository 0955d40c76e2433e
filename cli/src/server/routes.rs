//! The routes.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use serde_json::{Value, json};

use super::access::{Access, refuse_other_pages, require_key};
use super::body::{Body, with_body};
use super::completion::{complete, complete_choices};
use super::embeddings::embed;
use super::error::{ApiError, Result, json_response, reshaped};
use super::openai::{self, Api};
use super::{PageFlags, Server, adapters, anthropic, responses, status, tokens};

type Shared = State<Arc<Server>>;

pub fn router(server: Arc<Server>, access: Arc<Access>, page: &PageFlags) -> Router {
    let completion = |api| {
        post(move |State(server): Shared, request| {
            complete_choices(server, request, move |server, body| openai::prepare(server, api, body))
        })
    };
    let respond = post(|State(server): Shared, request| complete(server, request, responses::prepare));
    let embeddings = |is_openai| post(move |State(server): Shared, request| embed(server, request, is_openai));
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
        .route("/v1/messages", post(|State(server): Shared, request| complete(server, request, anthropic::prepare)))
        .route("/v1/messages/count_tokens", tool(anthropic::count_tokens))
        .route("/v1/responses", respond.clone())
        .route("/responses", respond)
        .route("/infill", completion(Api::Infill))
        .route("/v1/embeddings", embeddings(true))
        .route("/embeddings", embeddings(false))
        .route("/embedding", embeddings(false))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", tool(tokens::detokenize))
        .route("/apply-template", tool(openai::apply_template))
        .route("/lora-adapters", report(adapters::list).post(adapters::set))
        .route("/props", report(status::props))
        .route("/slots", report(status::slots))
        .route("/metrics", get(metrics))
        .route_layer(from_fn_with_state(access.clone(), require_key))
        .route("/", page.route())
        .route("/health", report(|_| json!({"status": "ok"})))
        .route("/v1/health", report(|_| json!({"status": "ok"})))
        .route("/models", report(status::models))
        .route("/v1/models", report(status::models))
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(not_allowed)
        .layer(access.clone().cors())
        .layer(from_fn_with_state(access, refuse_other_pages))
        .layer(from_fn(errors_by_protocol))
        .with_state(server)
}

/// Gives an error its protocol's shape, even if it was raised before the request reached a route.
async fn errors_by_protocol(request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let shape = match path.strip_prefix("/v1").unwrap_or(path).split('/').nth(1) {
        Some("messages") => anthropic::error,
        Some("responses") => responses::error,
        _ => return next.run(request).await,
    };
    reshaped(next.run(request).await, shape)
}

/// A route that needs no slot.
fn tool(work: fn(&Server, &Body) -> Result<Value>) -> MethodRouter<Arc<Server>> {
    post(move |State(server): Shared, request| async move {
        with_body(server, request, move |server, body| Ok(json_response(&work(server, body)?))).await
    })
}
