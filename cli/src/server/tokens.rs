//! `/tokenize` and `/detokenize`.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde_json::{Value, json};

use super::Server;
use super::body::{Body, with_body};
use super::error::{ApiError, JSON, Result};

/// The response is many times the size of the text, so it is written this many tokens at a time.
const TOKENS_AT_A_TIME: usize = 2048;

pub async fn tokenize(State(server): State<Arc<Server>>, request: Request) -> Result<Response> {
    let (tokens, with_pieces) = with_body(server.clone(), request, encode).await?;
    let item = move |id: u32| {
        let Some(bytes) = with_pieces.then(|| server.vocabulary.bytes(id).unwrap_or_default()) else {
            return id.to_string();
        };
        format!(r#"{{"id":{id},"piece":{}}}"#, str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from))
    };
    let pieces = (0..tokens.len()).step_by(TOKENS_AT_A_TIME).map(move |start| {
        let items = Vec::from_iter(tokens[start..].iter().take(TOKENS_AT_A_TIME).map(|&id| item(id)));
        format!("{}{}", if start == 0 { "" } else { "," }, items.join(","))
    });
    let texts = [r#"{"tokens":["#.to_string()].into_iter().chain(pieces).chain(["]}".into()]);
    let body = stream::unfold(texts, async |mut texts| {
        // Other connections share this thread.
        tokio::task::yield_now().await;
        Some((Ok::<_, std::convert::Infallible>(texts.next()?), texts))
    });
    Ok(([(header::CONTENT_TYPE, JSON)], axum::body::Body::from_stream(body)).into_response())
}

/// The tokens, and whether their pieces are asked for.
fn encode(server: &Arc<Server>, body: &Body) -> Result<(Vec<u32>, bool)> {
    if body.get("parse_special")? == Some(false) {
        return Err(ApiError::invalid("`parse_special` is not supported; leave it out, or set it to true"));
    }
    let (text, with_pieces) = (body.get("content")?.unwrap_or_default(), body.flag("with_pieces")?);
    if with_pieces {
        // The first use lists the tokens, which must not happen on the thread that serves all connections.
        server.vocabulary.bytes(0)?;
    }
    Ok((server.encode_whole(text, body.flag("add_special")?)?, with_pieces))
}

pub fn detokenize(server: &Server, body: &Body) -> Result<Value> {
    let (tokens, vocabulary): (Vec<u32>, _) = (body.get("tokens")?.unwrap_or_default(), server.config.vocabulary);
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
        return Err(ApiError::invalid(format!("token {token} lies past the vocabulary of {vocabulary}")));
    }
    let mut response = json!({});
    response["content"] = server.tokenizer.decode(&tokens)?.into();
    Ok(response)
}
