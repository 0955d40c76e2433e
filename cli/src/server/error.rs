//! Errors. They have llama-server's shape, except under the paths of a protocol that has its own.

use std::fmt::Display;

use axum::Extension;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use lanefuse_engine::Error;
use serde_json::{Value, json};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

pub const JSON: &str = "application/json; charset=utf-8";
/// A message may quote a part of the request, which can be megabytes long.
const MAX_MESSAGE_BYTES: usize = 2048;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// For a prompt that is too long, its tokens and those of the context.
    pub overflow: Option<(usize, usize)>,
    /// What Anthropic's clients know this error by, if they can act on it.
    pub anthropic_code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let mut message = message.to_string();
        if message.len() > MAX_MESSAGE_BYTES {
            let start = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2);
            message.replace_range(start..message.floor_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2), "...");
        }
        Self { status, message, overflow: None, anthropic_code: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// For what this server's model or flags do not allow.
    pub fn not_supported(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, message)
    }

    pub fn kind(&self) -> &'static str {
        match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::NOT_IMPLEMENTED => "not_supported_error",
            StatusCode::SERVICE_UNAVAILABLE => "unavailable_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        }
    }

    pub fn body(&self) -> Value {
        let mut details = json!({"code": self.status.as_u16(), "message": self.message, "type": self.kind()});
        if let Some((tokens, context)) = self.overflow {
            details["type"] = json!("exceed_context_size_error");
            details["n_prompt_tokens"] = json!(tokens);
            details["n_ctx"] = json!(context);
        }
        json!({"error": details})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::PromptTooLong { tokens, context } => {
                Self { overflow: Some((tokens, context)), ..Self::invalid(error) }
            }
            Error::Setting(_) | Error::Template(_) | Error::Tokenizer(_) => Self::invalid(error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, body) = (self.status, json_response(&self.body()));
        (status, Extension(self), body).into_response()
    }
}

/// If `response` is an error, this gives it the status and the body that `shape` makes of that. Its headers stay.
pub fn reshaped(mut response: Response, shape: fn(&ApiError) -> (StatusCode, Value)) -> Response {
    if let Some((status, body)) = response.extensions().get().map(shape) {
        *response.status_mut() = status;
        *response.body_mut() = body.to_string().into();
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    response
}

pub fn json_response(value: &Value) -> Response {
    ([(header::CONTENT_TYPE, JSON)], value.to_string()).into_response()
}
