//! Who may use the server: API keys, and the web pages that may send it requests.

use std::net::{IpAddr, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::ensure;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::Response;
use clap::Args;
use lanefuse_engine::formats::read_text;
use subtle::{Choice, ConstantTimeEq};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use super::error::{ApiError, Result};

#[derive(Args)]
pub struct AccessFlags {
    /// Keys, with commas between them, of which a request must have one [env: LLAMA_API_KEY]
    #[arg(long, value_name = "KEY", value_delimiter = ',')]
    api_key: Vec<String>,
    /// A file with such a key on each line; lines that start with # are comments
    #[arg(long, value_name = "FILE")]
    api_key_file: Vec<PathBuf>,
    /// The web pages that may use the server besides this machine's own, such as https://chat.example; * for all
    #[arg(long, value_name = "ORIGINS", value_delimiter = ',')]
    cors_origins: Vec<String>,
}

impl AccessFlags {
    pub fn access(&self) -> anyhow::Result<Access> {
        let mut keys = Vec::from_iter(self.api_key.iter().map(|key| key.trim().to_string()));
        ensure!(!keys.contains(&String::new()), "an API key is empty; give one, or leave it out");
        for path in &self.api_key_file {
            let (text, before) = (read_text(path)?, keys.len());
            keys.extend(
                text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from),
            );
            ensure!(keys.len() > before, "{} holds no key", path.display());
        }
        // To llama-server, `localhost` means the machine's own pages.
        let origins = self.cors_origins.iter().map(|origin| origin.trim().trim_end_matches('/').to_lowercase());
        let origins = Vec::from_iter(origins.filter(|origin| origin != "localhost"));
        for origin in &origins {
            let is_origin =
                origin.split_once("://").is_some_and(|(_, host)| !host.is_empty() && !host.contains(['/', '*']));
            ensure!(
                is_origin || ["*", "null"].contains(&origin.as_str()),
                "--cors-origins has {origin:?}, but takes * or origins such as https://chat.example:8443"
            );
        }
        Ok(Access { keys, origins })
    }
}

pub struct Access {
    keys: Vec<String>,
    origins: Vec<String>,
}

impl Access {
    pub fn has_keys(&self) -> bool {
        !self.keys.is_empty()
    }

    /// Answers a browser's question before a request, and lets the pages that are allowed read the response.
    pub fn cors(self: Arc<Self>) -> CorsLayer {
        let origins = AllowOrigin::predicate(move |origin, _| self.allows(origin));
        let layer = CorsLayer::new().allow_origin(origins).allow_methods(AllowMethods::mirror_request());
        layer.allow_headers(AllowHeaders::mirror_request())
    }

    /// A client or a proxy may send both headers, one of which is meant for another server.
    fn has_valid_key(&self, headers: &HeaderMap) -> bool {
        let is_known = |given: &str| {
            self.keys.iter().fold(Choice::from(0), |known, key| known | key.as_bytes().ct_eq(given.as_bytes())).into()
        };
        ["authorization", "x-api-key"].into_iter().filter_map(|name| key_in(headers.get(name)?)).any(is_known)
    }

    fn allows(&self, origin: &HeaderValue) -> bool {
        let origin = origin.to_str().unwrap_or_default().to_lowercase();
        let is_own = || origin.parse::<Uri>().is_ok_and(|uri| uri.host().is_some_and(is_this_machine));
        self.origins.iter().any(|listed| listed == "*" || *listed == origin) || (is_web_page(&origin) && is_own())
    }
}

pub async fn require_key(State(access): State<Arc<Access>>, request: Request, next: Next) -> Result<Response> {
    if access.has_keys() && !access.has_valid_key(request.headers()) {
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, "Invalid API Key"));
    }
    Ok(next.run(request).await)
}

/// A browser sends some requests to any address without asking first, so leaving out the CORS headers is not enough.
/// A request with a valid key comes from someone who was given it, such as a web front end's proxy.
pub async fn refuse_other_pages(State(access): State<Arc<Access>>, request: Request, next: Next) -> Result<Response> {
    if let Some(origin) = request.headers().get(header::ORIGIN)
        && is_web_page(&String::from_utf8_lossy(origin.as_bytes()).to_lowercase())
        && !access.allows(origin)
        && !is_served_here(origin, request.headers())
        && !access.has_valid_key(request.headers())
    {
        let message = format!("the web page {origin:?} may not use this server; allow it with --cors-origins");
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    Ok(next.run(request).await)
}

/// Whether a page came from the IP address and port that it sends to, as the chat page does when a container or a router
/// forwards the port. The same is no proof for a name, which may have led to another server a moment ago.
fn is_served_here(origin: &HeaderValue, headers: &HeaderMap) -> bool {
    let page = Uri::try_from(origin.as_bytes()).ok().and_then(|uri| uri.into_parts().authority);
    page.is_some_and(|page| {
        ip_address(page.host()).is_some() && headers.get(header::HOST).is_some_and(|host| host == page.as_str())
    })
}

/// Editors and extensions have schemes of their own. Any page can hide its origin as `null`, in a sandboxed frame.
fn is_web_page(origin: &str) -> bool {
    origin.starts_with("http://") || origin.starts_with("https://") || origin == "null"
}

/// Other names are not looked up, since whoever owns one can point it at this machine.
fn is_this_machine(host: &str) -> bool {
    match ip_address(host) {
        // Only the machine's own addresses can be bound. That sends nothing.
        Some(address) => address.is_loopback() || (!address.is_multicast() && UdpSocket::bind((address, 0)).is_ok()),
        None => host == "localhost" || host.ends_with(".localhost"),
    }
}

fn ip_address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

fn key_in(value: &HeaderValue) -> Option<&str> {
    let value = str::from_utf8(value.as_bytes()).ok()?;
    let bearer = value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    Some(bearer.map_or(value, |(_, key)| key.trim()))
}
