//! Files of a model on the Hugging Face hub, through the cache that transformers uses.

use std::path::PathBuf;
use std::{env, fs};

use hf_hub::api::sync::{ApiBuilder, ApiError};
use hf_hub::{Cache, Repo};

pub(super) struct HubModel {
    repo: Repo,
    cache: Cache,
}

impl HubModel {
    /// `None` unless `id` has the form `owner/name`.
    pub(super) fn new(id: &str) -> Option<Self> {
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        id.split_once('/').filter(|(owner, name)| is_name(owner) && is_name(name))?;
        let cache = env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |folder| Cache::new(folder.into()));
        Some(Self { repo: Repo::model(id.into()), cache })
    }

    /// The cached copy of `name`, downloaded if need be, or `None` if the model has no such file.
    pub(super) fn file(&self, name: &str) -> Result<Option<PathBuf>, String> {
        if let Some(path) = self.cache.repo(self.repo.clone()).get(name) {
            return Ok(Some(path));
        }
        let offline =
            env::var("HF_HUB_OFFLINE").is_ok_and(|on| ["1", "true", "yes", "on"].contains(&&*on.to_lowercase()));
        let absence = self.absence_marker(name);
        if offline || absence.as_ref().is_some_and(|marker| marker.exists()) {
            return Ok(None);
        }
        let cause = match self.download(name) {
            Ok(path) => return Ok(Some(path)),
            Err(cause) => cause,
        };
        match status(&cause) {
            Some(404) => {
                // A cache that cannot be written only costs the next run a request.
                let _ = absence.map(|marker| super::atomic::write_bytes(&marker, b""));
                Ok(None)
            }
            // The hub gives strangers the same answer for a model that is private and one that does not exist.
            Some(401 | 403) => Err(format!(
                "there is no such folder, and the hub refuses to give {name}. Check the spelling; if the model is \
                 gated or private, ask for access on its page and set HF_TOKEN"
            )),
            _ => Err(format!("cannot download {name}: {cause}. Check the connection, or pass a model folder")),
        }
    }

    fn download(&self, name: &str) -> Result<PathBuf, ApiError> {
        let mut builder = ApiBuilder::from_env().with_cache_dir(self.cache.path().clone()).with_retries(3);
        if let Some(token) = env::var("HF_TOKEN").ok().filter(|token| !token.is_empty()) {
            builder = builder.with_token(Some(token));
        }
        builder.build()?.repo(self.repo.clone()).download(name)
    }

    /// Where the cache notes that the cached revision lacks `name`, which lets later runs work without a network.
    fn absence_marker(&self, name: &str) -> Option<PathBuf> {
        let folder = self.cache.path().join(self.repo.folder_name());
        let commit = fs::read_to_string(folder.join("refs").join(self.repo.revision())).ok()?;
        Some(folder.join(".no_exist").join(commit.trim()).join(name))
    }
}

fn status(error: &ApiError) -> Option<u16> {
    match error {
        ApiError::RequestError(cause) => match **cause {
            ureq::Error::Status(code, _) => Some(code),
            ureq::Error::Transport(_) => None,
        },
        ApiError::TooManyRetries(cause) => status(cause),
        _ => None,
    }
}
