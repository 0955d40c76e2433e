//! Requests to the hub, and what its refusals mean.
//!
//! The hf-hub crate trusts only the certificates compiled into it, and asks for a file's revision in a way that some
//! mirrors do not answer. This makes the requests that the Python client makes instead.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::checksum::Checksum;
use super::{OPTIONS, home, variable};

/// A download of this size is announced even where no progress bar can be drawn.
const NOTABLE_BYTES: u64 = 1 << 20;
/// The seconds before each new try, when the hub is busy and does not say how long to wait.
const PAUSES: [u64; 4] = [1, 2, 4, 8];
const LONGEST_PAUSE: u64 = 300;

/// Why a file did not come.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    /// Only the hub's own answer `is_certain`. A mirror or a proxy also says 404 when it is in trouble.
    #[error("the hub does not have it")]
    Missing { is_certain: bool },
    #[error(
        "the model is gated. Accept its terms on its page on the hub, then set HF_TOKEN to a token of that account"
    )]
    Gated,
    /// The hub gives strangers the same answer for a model that is private and one that does not exist.
    #[error(
        "there is no such folder, and the hub shows no such model. Check the spelling; if the model is private or \
         gated, set HF_TOKEN to a valid token of an account that has access"
    )]
    Unknown,
    #[error("the hub answers with the status {0}; try again later")]
    Status(u16),
    #[error(
        "{0}. Check the connection and the disk, then run again to go on, or set HF_HUB_OFFLINE=1 to use only what is \
         in the cache"
    )]
    Transfer(#[from] io::Error),
    /// The hub could not even be asked whether it has the file.
    #[error("{0}. Check the connection and run again, or set HF_HUB_OFFLINE=1 to use only what is in the cache")]
    Unreachable(io::Error),
}

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

impl Client {
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but the other provider is a far larger C build"
    )]
    pub(super) fn new() -> Self {
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let settings = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            // Large files come from other hosts, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(30)))
            // A mirror may fetch the whole file before it answers.
            .timeout_per_read(Some(Duration::from_secs(600)));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        // The file is where `hf auth login` keeps it.
        let token_file = variable("HF_TOKEN_PATH").map_or_else(|| home().join("token"), Into::into);
        let given = OPTIONS.get().and_then(|options| options.token.clone());
        let token = given.or_else(|| variable("HF_TOKEN")).or_else(|| fs::read_to_string(token_file).ok());
        Self {
            agent: settings.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.map(|token| token.trim().to_string()).filter(|token| !token.is_empty()),
        }
    }

    /// The answer for `route`, which may say that a file is missing.
    pub(super) fn head(&self, route: &str) -> Result<Response<Body>, Fault> {
        self.call(Method::HEAD, route, None, true)
    }

    /// The size and the hash of a file. The hub's own answer has them, and not that of a host that it redirects to.
    pub(super) fn checksum(&self, route: &str) -> Result<Checksum, Fault> {
        let response = self.call(Method::HEAD, route, None, false)?;
        let is_direct = response.status() == 200;
        let either = |linked, own| header(&response, linked).or(header(&response, own).filter(|_| is_direct));
        let bytes = either("x-linked-size", "content-length").and_then(|bytes| bytes.parse().ok());
        match response.status().as_u16() {
            404 => Err(missing(&response)),
            // Some servers answer HEAD with the length of its empty body.
            _ => Ok(Checksum::new(bytes.filter(|&bytes| bytes > 0), either("x-linked-etag", "etag"))),
        }
    }

    /// The bytes of `route` from `start`, up to `end` if there is one, and where they really start: a server may
    /// ignore a range.
    pub(super) fn get(&self, route: &str, start: u64, end: Option<u64>) -> Result<(u64, Body), Fault> {
        let last = end.map(|end| (end - 1).to_string()).unwrap_or_default();
        let range = (start > 0 || end.is_some()).then(|| format!("bytes={start}-{last}"));
        let response = self.call(Method::GET, route, range, true)?;
        let is_as_asked = |range: &str| range.starts_with(&format!("bytes {start}-"));
        match response.status().as_u16() {
            200 => Ok((0, response.into_body())),
            206 if header(&response, "content-range").is_some_and(is_as_asked) => Ok((start, response.into_body())),
            206 | 416 if start > 0 => self.get(route, 0, end),
            404 => Err(missing(&response)),
            status => Err(Fault::Status(status)),
        }
    }

    /// Completes `file`, which holds the start of `route`, and has `bytes` if that is known. It goes on after a break
    /// for as long as that gains anything.
    pub(super) fn download(&self, route: &str, name: &str, bytes: Option<u64>, file: &mut File) -> Result<(), Fault> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
        let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
        let bar = bar.with_message(name.to_string());
        loop {
            let held = file.metadata()?.len();
            // The last byte is asked for again, because a range may not be empty.
            let (start, body) = self.get(route, held.saturating_sub(1), None)?;
            file.set_len(start)?;
            file.seek(io::SeekFrom::End(0))?;
            if let Some(rest) = body.content_length() {
                if bar.is_hidden() && rest >= NOTABLE_BYTES {
                    tracing::info!("downloading {} of {name}", HumanBytes(rest));
                }
                bar.set_length(start.saturating_add(rest));
            }
            bar.set_position(start);
            bar.reset_eta();
            let copied = io::copy(&mut bar.wrap_read(body.into_reader()), file);
            let length = file.metadata()?.len();
            match copied {
                // Without a Content-Length, a break looks like the end.
                Ok(_) if length > held && bytes.is_some_and(|bytes| length < bytes) => {}
                Ok(_) => return Ok(file.sync_all()?),
                Err(_) if length > held => {}
                Err(cause) => return Err(cause.into()),
            }
        }
    }

    /// Extends `bytes`, which are the start of `route`, to `length` or to its end.
    pub(super) fn extend(&self, route: &str, bytes: &mut Vec<u8>, length: usize) -> Result<(), Fault> {
        let (start, body) = self.get(route, bytes.len() as u64, Some(length as u64))?;
        bytes.truncate(start as usize);
        body.into_reader().take(length as u64 - start).read_to_end(bytes)?;
        Ok(())
    }

    /// Tries again while the hub is busy, and once after a 404 that may not be the hub's own.
    fn call(&self, method: Method, route: &str, range: Option<String>, follows: bool) -> Result<Response<Body>, Fault> {
        let (mut pauses, mut has_doubted) = (PAUSES.into_iter(), false);
        loop {
            let fault = if method == Method::HEAD { Fault::Unreachable } else { Fault::Transfer };
            let response = self.send(method.clone(), route, range.clone(), follows).map_err(fault)?;
            match (response.status().as_u16(), header(&response, "x-error-code")) {
                (_, Some("GatedRepo")) => return Err(Fault::Gated),
                (401 | 403, _) | (_, Some("RepoNotFound")) => return Err(Fault::Unknown),
                (404, None) if !has_doubted => has_doubted = true,
                (200..=399 | 404 | 416, _) => return Ok(response),
                (status @ (408 | 429 | 500 | 502..=504), _) => {
                    let pause = pauses.next().ok_or(Fault::Status(status))?;
                    let asked = header(&response, "retry-after").and_then(|seconds| seconds.parse().ok());
                    let pause = asked.unwrap_or(pause).min(LONGEST_PAUSE);
                    tracing::info!("the hub answers with the status {status}; trying again in {pause} s");
                    sleep(Duration::from_secs(pause));
                }
                (status, _) => return Err(Fault::Status(status)),
            }
        }
    }

    fn send(&self, method: Method, route: &str, range: Option<String>, follows: bool) -> io::Result<Response<Body>> {
        let mut request = Request::builder().method(method).uri(format!("{}/{route}", self.endpoint));
        let bearer = self.token.as_ref().map(|token| format!("Bearer {token}"));
        for (name, value) in [("authorization", bearer), ("range", range)] {
            if let Some(value) = value {
                request = request.header(name, value);
            }
        }
        let invalid = |cause| io::Error::other(format!("HF_ENDPOINT or HF_TOKEN is not valid: {cause}"));
        let request = self.agent.configure_request(request.body(()).map_err(invalid)?);
        let request = if follows { request } else { request.max_redirects(0) };
        self.agent.run(request.build()).map_err(ureq::Error::into_io)
    }
}

pub(super) fn missing(response: &Response<Body>) -> Fault {
    Fault::Missing { is_certain: header(response, "x-error-code") == Some("EntryNotFound") }
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
