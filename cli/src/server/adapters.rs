//! Which adapters a request gets, and the route `/lora-adapters`.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use axum::extract::{Request, State};
use axum::response::Response;
use lanefuse_engine::files::SwitchableAdapter;
use lanefuse_engine::generate::AdapterChoice;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Server;
use super::body::{Body, from_json};
use super::error::{ApiError, Result, json_response};

/// The `model` that stands for no adapter at all.
const BASE: &str = "base";
/// A list of scales is parsed on the thread that serves all connections.
const MAX_LIST_BYTES: usize = 1 << 20;

/// The adapters of `--lora`.
pub struct Adapters {
    /// By their ids.
    paths: Vec<String>,
    /// The name of each, and then that of the bare base. Without adapters there is none.
    names: Vec<String>,
    /// The name of the model itself.
    model: String,
    /// For requests that make no choice.
    default_choice: Mutex<AdapterChoice>,
    unknown_model_warning: Once,
}

#[derive(Deserialize)]
struct Scale {
    id: usize,
    scale: f32,
}

impl Adapters {
    /// `model` is the name of the model itself.
    pub fn new(model: &str, adapters: &[SwitchableAdapter], default_choice: AdapterChoice) -> Self {
        let mut names = Vec::new();
        let base = (!adapters.is_empty()).then(|| BASE.to_string());
        for wanted in base.into_iter().chain(adapters.iter().map(|adapter| short_name(adapter.path()))) {
            let mut candidates =
                [wanted.clone()].into_iter().chain((2usize..).map(|number| format!("{wanted}-{number}")));
            let free = candidates.find(|name| name != model && !names.contains(name));
            names.extend(free);
        }
        // The base chose its name first.
        names.rotate_left(usize::from(!adapters.is_empty()));
        let paths = Vec::from_iter(adapters.iter().map(|adapter| adapter.path().display().to_string()));
        for (id, (name, path)) in names.iter().zip(&paths).enumerate() {
            tracing::info!("adapter {id} is {name:?}, from {path}, with a scale of {}", default_choice.scale(id));
        }
        Self {
            paths,
            names,
            model: model.into(),
            default_choice: default_choice.into(),
            unknown_model_warning: Once::new(),
        }
    }

    /// The values of `model` that choose an adapter, or none.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// What `body` asks for with `lora` or with `model`. As in llama-server, an empty `lora` makes no choice.
    pub fn choice_of(&self, body: &Body) -> Result<AdapterChoice> {
        let scales: Vec<Scale> = body.get("lora")?.unwrap_or_default();
        match (self.named_by(body), &scales[..]) {
            (Some(id), []) if id < self.paths.len() => Ok(AdapterChoice::only(id)),
            (Some(_), []) => Ok(AdapterChoice::default()),
            (Some(id), _) => Err(ApiError::invalid(format!(
                "`model` chooses {:?}, and `lora` chooses adapters too; give only one of them",
                self.names[id]
            ))),
            (None, []) => {
                self.warn_of_unknown_model(body);
                Ok(self.default_choice().clone())
            }
            (None, _) => self.with_scales(&scales),
        }
    }

    /// For a `body` that chooses no adapter. Its `model` may be a misspelt one, but many clients send a name of their own,
    /// so it is not refused. The log never holds a request's text.
    fn warn_of_unknown_model(&self, body: &Body) {
        if !self.names.is_empty() && body.value("model").is_some_and(|name| name != self.model.as_str()) {
            self.unknown_model_warning.call_once(|| {
                tracing::warn!(
                    "a request's `model` is neither {:?} nor one of {:?}, so it gets the adapters at the server's scales; \
                     this is logged only once",
                    self.model,
                    self.names
                );
            });
        }
    }

    /// The place in `names` of the body's `model`.
    fn named_by(&self, body: &Body) -> Option<usize> {
        let model = body.value("model")?;
        self.names.iter().position(|name| model == name)
    }

    /// The adapters that are not listed get a scale of 0.
    fn with_scales(&self, listed: &[Scale]) -> Result<AdapterChoice> {
        let mut scales = vec![None; self.paths.len()];
        for &Scale { id, scale } in listed {
            let unknown = || format!("there is no adapter {id}; the server has {} from --lora", self.paths.len());
            if scales.get_mut(id).ok_or_else(|| ApiError::invalid(unknown()))?.replace(scale).is_some() {
                return Err(ApiError::invalid(format!("adapter {id} is listed twice")));
            }
        }
        Ok(AdapterChoice::from_scales(&Vec::from_iter(scales.into_iter().map(Option::unwrap_or_default)))?)
    }

    fn default_choice(&self) -> MutexGuard<'_, AdapterChoice> {
        self.default_choice.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Server {
    /// The `model` of the reply to `body`: the request's own if that chose an adapter or the bare base.
    pub fn name_for(&self, body: &Body) -> String {
        self.adapters.named_by(body).map_or(&self.name, |at| &self.adapters.names[at]).clone()
    }
}

/// A folder's name, or a file's without its extension.
fn short_name(path: &Path) -> String {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let name = if path.is_dir() { path.file_name() } else { path.file_stem() };
    name.unwrap_or(OsStr::new("adapter")).to_string_lossy().into()
}

pub fn list(server: &Server) -> Value {
    let (Adapters { paths, names, .. }, default_choice) = (&server.adapters, server.adapters.default_choice());
    let entry = |(id, (path, name))| json!({"id": id, "path": path, "scale": default_choice.scale(id), "task_name": "", "prompt_prefix": "", "name": name});
    paths.iter().zip(names).enumerate().map(entry).collect()
}

/// Sets the scales of later requests that make no choice.
pub async fn set(State(server): State<Arc<Server>>, request: Request) -> Result<Response> {
    let (bytes, _place) = server.uploads.receive(request, server.timeouts).await?;
    if bytes.len() > MAX_LIST_BYTES {
        return Err(ApiError::invalid(format!(
            "the body has {} bytes, and the limit is {MAX_LIST_BYTES}",
            bytes.len()
        )));
    }
    let scales: Vec<Scale> = from_json(&bytes)
        .map_err(|cause| ApiError::invalid(format!("the body must be a list of `id` and `scale`: {cause}")))?;
    *server.adapters.default_choice() = server.adapters.with_scales(&scales)?;
    Ok(json_response(&json!({"success": true})))
}
