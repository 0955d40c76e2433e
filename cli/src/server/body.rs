//! A request's body as JSON, within limits on what it takes once it is parsed.

use std::cell::Cell;
use std::sync::Arc;

use axum::extract::Request;
use lanefuse_engine::Error;
use lanefuse_engine::cancel::Cancellation;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Server;
use super::error::{ApiError, Result};

/// Parsed, a value takes about 100 bytes, and a list or an object up to 500.
const MAX_VALUES: usize = 1 << 20;
const MAX_CONTAINERS: usize = 1 << 18;

/// A request's JSON object. Null counts as absent.
#[derive(Default)]
pub struct Body {
    members: Map<String, Value>,
    /// The values that have been admitted, and the lists and objects among them.
    counts: Cell<(usize, usize)>,
}

impl Body {
    fn parse(bytes: &[u8]) -> Result<Self> {
        let mut body = Self::default();
        body.admit(bytes).map_err(ApiError::invalid)?;
        body.members =
            from_json(bytes).map_err(|cause| ApiError::invalid(format!("the body is not a JSON object: {cause}")))?;
        Ok(body)
    }

    /// Counts `json` against the limits. This must come before any of the body's strings is parsed as JSON.
    pub fn admit(&self, json: &[u8]) -> Result<(), String> {
        let (before, added) = (self.counts.get(), count_values(json));
        let (values, containers) = (before.0 + added.0, before.1 + added.1);
        self.counts.set((values, containers));
        if values > MAX_VALUES || containers > MAX_CONTAINERS {
            return Err(format!(
                "the body has {values} JSON values, {containers} of them lists and objects; the limits are {MAX_VALUES} \
                 and {MAX_CONTAINERS}"
            ));
        }
        Ok(())
    }

    pub fn value(&self, name: &str) -> Option<&Value> {
        self.members.get(name).filter(|value| !value.is_null())
    }

    pub fn get<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Result<Option<T>> {
        self.value(name)
            .map(T::deserialize)
            .transpose()
            .map_err(|cause| ApiError::invalid(format!("`{name}`: {cause}")))
    }

    pub fn require(&self, name: &str) -> Result<&Value> {
        self.value(name).ok_or_else(|| ApiError::invalid(format!("`{name}` is required")))
    }

    /// What `read` makes of each item of a list, which may be absent. An error says which item is wrong.
    pub fn each<T>(&self, name: &str, mut read: impl FnMut(&Value) -> Result<T, String>) -> Result<Vec<T>> {
        let Some(list) = self.value(name) else { return Ok(Vec::new()) };
        let items = list.as_array().ok_or_else(|| ApiError::invalid(format!("`{name}` must be a list")))?;
        let wrong = |index, problem| ApiError::invalid(format!("`{name}[{index}]`: {problem}"));
        items.iter().enumerate().map(|(index, item)| read(item).map_err(|problem| wrong(index, problem))).collect()
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(false))
    }
}

/// Skips a byte order mark, which PowerShell and some editors write.
pub fn from_json<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> serde_json::Result<T> {
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
}

/// The values in some JSON, and the lists and objects among them, by the commas and brackets outside its strings.
fn count_values(json: &[u8]) -> (usize, usize) {
    let (mut commas, mut containers, mut is_in_string, mut bytes) = (0, 0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match (byte, is_in_string) {
            (b'"', _) => is_in_string = !is_in_string,
            (b'\\', true) => drop(bytes.next()),
            (b',', false) => commas += 1,
            (b'[' | b'{', false) => containers += 1,
            _ => {}
        }
    }
    (commas + containers, containers)
}

/// Reads the body, and gives it to `work` on a thread that may take its time. The work stops if the client leaves.
pub async fn with_body<T: Send + 'static>(
    server: Arc<Server>,
    request: Request,
    work: impl FnOnce(&Arc<Server>, &Body) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (bytes, place) = server.uploads.receive(request, server.timeouts).await?;
    let turn = server.lanes.enter(&bytes).await;
    let guard = CancelOnDrop(Cancellation::default());
    let cancellation = guard.0.clone();
    let work = move || {
        let _held = (place, turn);
        cancellation.watch(|| work(&server, &Body::parse(&bytes)?))
    };
    tokio::task::spawn_blocking(work).await.or(Err(Error::Internal))?
}

/// The future that holds this is dropped when its client leaves.
struct CancelOnDrop(Cancellation);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}
