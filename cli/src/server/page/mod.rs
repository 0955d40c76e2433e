//! The chat page at `/`. It holds nothing of the model, so it needs no key; the requests that it sends do.

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, get};
use clap::Args;

use super::error::ApiError;
use super::random_id;

const PAGE: &str = include_str!("index.html");

#[derive(Args)]
pub struct PageFlags {
    /// Serve the chat page at /, which is the default
    #[arg(long, alias = "ui", overrides_with = "no_webui")]
    webui: bool,
    /// Serve no chat page
    #[arg(long, alias = "no-ui")]
    no_webui: bool,
}

impl PageFlags {
    pub fn route<S: Clone + Send + Sync + 'static>(&self) -> MethodRouter<S> {
        if self.no_webui {
            get(async || ApiError::new(StatusCode::NOT_FOUND, "the chat page is turned off by --no-webui"))
        } else {
            get(page)
        }
    }
}

/// The policy lets the page run only its own script and style, speak only to this server, and make no HTML from text.
async fn page() -> impl IntoResponse {
    let nonce = random_id();
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
         trusted-types 'none'"
    );
    let headers = [(header::CONTENT_TYPE, "text/html; charset=utf-8"), (header::CACHE_CONTROL, "no-cache")];
    (headers, [(header::CONTENT_SECURITY_POLICY, policy)], PAGE.replace("{nonce}", &nonce))
}
