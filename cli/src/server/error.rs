//! Errors, in llama-server's shape.

use std::fmt::Display;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use lanefuse_engine::Error;
use serde_json::{Value, json};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

pub const JSON: &str = "application/json; charset=utf-8";
/// A message may quote a part of the request, which can be megabytes long.
const MAX_MESSAGE_BYTES: usize = 2048;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    /// What the body has under `error`.
    details: Box<Value>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let kind = match status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::SERVICE_UNAVAILABLE => "unavailable_error",
            _ if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        let mut message = message.to_string();
        if message.len() > MAX_MESSAGE_BYTES {
            let start = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2);
            message.replace_range(start..message.floor_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2), "...");
        }
        Self { status, details: json!({"code": status.as_u16(), "message": message, "type": kind}).into() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    fn too_long(message: impl Display, tokens: usize, context: usize) -> Self {
        let mut refusal = Self::invalid(message);
        refusal.details["type"] = json!("exceed_context_size_error");
        refusal.details["n_prompt_tokens"] = json!(tokens);
        refusal.details["n_ctx"] = json!(context);
        refusal
    }

    pub fn body(&self) -> Value {
        json!({"error": self.details})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::PromptTooLong { tokens, context } => Self::too_long(error, tokens, context),
            Error::Setting(_) | Error::Template(_) | Error::Tokenizer(_) => Self::invalid(error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, json_response(&self.body())).into_response()
    }
}

pub fn json_response(value: &Value) -> Response {
    ([(header::CONTENT_TYPE, JSON)], value.to_string()).into_response()
}
