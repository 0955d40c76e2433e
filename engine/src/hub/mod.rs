//! Models and datasets on the Hugging Face hub, through the cache that transformers uses.
//!
//! Files go straight into the cache's `snapshots`, as the Python client's do where it may not make links.

mod checksum;
mod client;
mod dataset;
mod gguf;
mod quantisation;

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{env, io};

pub(crate) use dataset::HubDataset;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
pub use quantisation::Quantisation;
use serde::Deserialize;

use self::checksum::Checksum;
use self::client::{Client, Fault, header, missing};
use self::quantisation::Listed;
use crate::formats::weights_writer::{INDEX_FILE, WEIGHTS_FILE};
use crate::formats::{CONFIG, atomic};
use crate::system::rename;

const SNAPSHOTS: &str = "snapshots";
/// Holds an empty file for each that a revision lacks, so that later runs need no network.
const ABSENT: &str = ".no_exist";
const MAX_LISTING_BYTES: u64 = 32 << 20;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

static OPTIONS: OnceLock<HubOptions> = OnceLock::new();

/// What outranks the environment's `HF_HUB_OFFLINE` and `HF_TOKEN`.
pub struct HubOptions {
    /// Use only the cache.
    pub offline: bool,
    /// For gated and private models.
    pub token: Option<String>,
}

impl HubOptions {
    /// Makes these hold for the whole process. Only the first call counts.
    pub fn install(self) {
        OPTIONS.get_or_init(|| self);
    }
}

/// What a repository holds.
#[derive(Clone, Copy)]
enum Kind {
    Model,
    Dataset,
}

impl Kind {
    /// Its name in the hub's API and in the cache.
    fn plural(self) -> &'static str {
        match self {
            Self::Model => "models",
            Self::Dataset => "datasets",
        }
    }

    /// What the address of a file starts with.
    fn prefix(self) -> &'static str {
        match self {
            Self::Model => "",
            Self::Dataset => "datasets/",
        }
    }
}

/// A model or a dataset on the hub.
pub(crate) struct Repository {
    kind: Kind,
    /// `owner/name`
    repository: String,
    /// What follows a colon, which names a GGUF file.
    tag: Option<String>,
    /// Its folder in the cache.
    cache: PathBuf,
    client: Client,
    offline: bool,
    /// The pinned commit's files, which are asked for when a 404 is in doubt.
    files: OnceLock<Option<Vec<Listed>>>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
    siblings: Vec<Listed>,
}

impl Repository {
    /// `None` unless `id` has the form `owner/name` or `owner/name:tag`.
    pub(crate) fn new(id: &str) -> Option<Self> {
        Self::of_kind(Kind::Model, id)
    }

    fn of_kind(kind: Kind, id: &str) -> Option<Self> {
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let (repository, tag) = id.split_once(':').map_or((id, None), |(repository, tag)| (repository, Some(tag)));
        let (owner, name) = repository.split_once('/').filter(|(owner, name)| is_name(owner) && is_name(name))?;
        let is_on = |value: String| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase());
        let caches = variable("HF_HUB_CACHE").map_or_else(|| home().join("hub"), PathBuf::from);
        Some(Self {
            kind,
            repository: repository.into(),
            tag: tag.map(String::from),
            cache: caches.join(format!("{}--{owner}--{name}", kind.plural())),
            client: Client::new(),
            offline: OPTIONS.get().is_some_and(|options| options.offline)
                || variable("HF_HUB_OFFLINE").is_some_and(is_on),
            files: OnceLock::new(),
        })
    }

    pub(crate) fn has_tag(&self) -> bool {
        self.tag.is_some()
    }

    /// The cached copy of `name`, downloaded if need be, or `None` if the model has no such file.
    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>, String> {
        if !stays_inside(name) {
            return Err(format!("it names the file {name:?}, which cannot be kept in the cache"));
        }
        let download = |commit: &str| self.download(commit, name, Checksum::default()).map(drop);
        self.find(name, download).map_err(|fault| failed(name, fault))
    }

    /// What to say of a model that has neither a config nor a GGUF file.
    pub(crate) fn not_found(&self) -> String {
        match self.offline {
            true => format!(
                "there is no such folder, and no such model in {}. Check the spelling, or unset HF_HUB_OFFLINE to \
                 download it",
                self.cache.parent().unwrap_or(&self.cache).display()
            ),
            false => "there is no such folder, and no such model with a config.json or a GGUF file on the hub. Check \
                      the spelling"
                .into(),
        }
    }

    /// Whether it has weights in transformers' layout. This downloads none.
    fn has_safetensors(&self) -> Result<bool, Fault> {
        for name in [WEIGHTS_FILE, INDEX_FILE] {
            let ask = |commit: &str| match self.client.head(&self.route(commit, name))? {
                response if response.status() == 404 => Err(missing(&response)),
                _ => Ok(()),
            };
            if self.find(name, ask)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The place of `name` in the cache, if the model has it. Where the cache cannot tell, `ask` does, for a commit.
    fn find(&self, name: &str, ask: impl FnOnce(&str) -> Result<(), Fault>) -> Result<Option<PathBuf>, Fault> {
        let Some(commit) = self.commit()? else { return Ok(None) };
        let [path, absent] = [SNAPSHOTS, ABSENT].map(|part| self.path(part, &commit, name));
        if path.exists() {
            return Ok(Some(path));
        }
        if self.offline || absent.exists() {
            return Ok(None);
        }
        let is_certain = match ask(&commit) {
            Err(Fault::Missing { is_certain: true }) => true,
            Err(Fault::Missing { is_certain: false }) => match self.lists(&commit, name) {
                Some(true) => return Err(Fault::Status(404)),
                listed => listed.is_some(),
            },
            Err(Fault::Unreachable(cause)) if self.has_cached_weights(&commit) => {
                tracing::warn!(
                    "{name} is not in the cache, and the hub cannot be asked for it ({cause}); going on without it"
                );
                false
            }
            asked => return asked.map(|()| Some(path)),
        };
        if is_certain {
            // Without this note, later runs only ask again.
            let _ = atomic::write_bytes(&absent, b"");
        }
        Ok(None)
    }

    /// Whether the list of a commit's files has `name`. Some mirrors give no list.
    fn lists(&self, commit: &str, name: &str) -> Option<bool> {
        let files = self.files.get_or_init(|| Some(self.revision(commit).ok()?.siblings));
        Some(files.as_ref()?.iter().any(|file| file.name == name))
    }

    fn revision(&self, name: &str) -> Result<Revision, Fault> {
        Ok(serde_json::from_slice(&self.listing(name)?).map_err(io::Error::from)?)
    }

    /// What the hub says of a revision and its files, in JSON.
    fn listing(&self, revision: &str) -> Result<Vec<u8>, Fault> {
        let route = format!("api/{}/{}/revision/{revision}?blobs=true", self.kind.plural(), self.repository);
        let mut text = Vec::new();
        self.client
            .get(&route, 0, None)?
            .1
            .into_with_config()
            .limit(MAX_LISTING_BYTES)
            .reader()
            .read_to_end(&mut text)?;
        Ok(text)
    }

    fn has_cached_weights(&self, commit: &str) -> bool {
        [WEIGHTS_FILE, INDEX_FILE].iter().any(|name| self.path(SNAPSHOTS, commit, name).exists())
    }

    /// The revision that all files come from. Once cached it stays, so that a resumed run gets the same model.
    fn commit(&self) -> Result<Option<String>, Fault> {
        let cached = self.cached_commit();
        if cached.is_some() || self.offline {
            return Ok(cached);
        }
        let response = self.client.head(&self.route("main", CONFIG))?;
        match header(&response, "x-repo-commit") {
            None if response.status() == 404 => Ok(None),
            commit => self.pin(commit.unwrap_or_default()).map(|()| commit.map(String::from)),
        }
    }

    fn cached_commit(&self) -> Option<String> {
        let text = fs::read_to_string(self.cache.join("refs").join("main")).ok()?;
        is_commit(text.trim()).then(|| text.trim().into())
    }

    /// Checks a commit that the hub names, and keeps it unless the cache has one.
    fn pin(&self, commit: &str) -> Result<(), Fault> {
        if !is_commit(commit) {
            return Err(io::Error::other("the server's answer names no revision").into());
        }
        if self.cached_commit().is_none() {
            atomic::write_bytes(&self.cache.join("refs").join("main"), commit.as_bytes()).map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// Goes on from where an earlier download of the same file stopped. Only a file with the hub's size and hash, of
    /// which `listed` has what is known so far, enters the cache.
    fn download(&self, commit: &str, name: &str, listed: Checksum) -> Result<PathBuf, Fault> {
        let path = self.path(SNAPSHOTS, commit, name);
        if path.exists() {
            return Ok(path);
        }
        let route = self.route(commit, name);
        let expected = if listed.has_hash() { listed } else { listed.or(self.client.checksum(&route)?) };
        let partial = self.cache.join("blobs").join(format!("{commit}-{}.incomplete", name.replace('/', "--")));
        let in_cache = |cause| io::Error::other(format!("cannot write to {}: {cause}", self.cache.display()));
        for folder in [&partial, &path].into_iter().filter_map(|path| path.parent()) {
            fs::create_dir_all(folder).map_err(in_cache)?;
        }
        let mut file =
            File::options().create(true).read(true).write(true).truncate(false).open(&partial).map_err(in_cache)?;
        if file.try_lock().is_err() {
            tracing::info!("waiting for another process that downloads {name}");
            file.lock().map_err(in_cache)?;
        }
        if path.exists() {
            // The other process has finished.
            return Ok(path);
        }
        let mut attempt = || {
            self.client.download(&route, name, expected.bytes, &mut file)?;
            let mismatch = expected.mismatch(&mut file)?;
            if mismatch.is_some() {
                file.set_len(0)?;
            }
            Ok::<_, Fault>(mismatch)
        };
        let checked = attempt().and_then(|mismatch| {
            let Some(problem) = mismatch else { return Ok(()) };
            tracing::warn!("downloading {name} again: {problem}");
            attempt()?.map_or(Ok(()), |problem| Err(io::Error::other(problem).into()))
        });
        if checked.is_err() && file.metadata()?.len() == 0 {
            let _ = fs::remove_file(&partial);
        }
        checked?;
        rename(&partial, &path).map_err(in_cache)?;
        Ok(path)
    }

    fn route(&self, revision: &str, name: &str) -> String {
        format!("{}{}/resolve/{revision}/{}", self.kind.prefix(), self.repository, utf8_percent_encode(name, ESCAPED))
    }

    /// Where the cache's folder `part` keeps a file, whose `name` [`stays_inside`].
    fn path(&self, part: &str, commit: &str, name: &str) -> PathBuf {
        self.cache.join(part).join(commit).join(PathBuf::from_iter(name.split('/')))
    }
}

fn failed(what: &str, fault: Fault) -> String {
    match fault {
        Fault::Gated | Fault::Unknown => fault.to_string(),
        _ => format!("cannot download {what}: {fault}"),
    }
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether a file's name in a repository stays below a folder on every system, and is safe to print. Windows drops a
/// name's last dots and spaces.
fn stays_inside(name: &str) -> bool {
    !name.contains(|c: char| c.is_control() || r#"\:*?"<>|"#.contains(c))
        && name.split('/').all(|part| !part.is_empty() && !part.ends_with(['.', ' ']))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> PathBuf {
    let default = || env::home_dir().unwrap_or_default().join(".cache");
    let caches = variable("XDG_CACHE_HOME").map_or_else(default, PathBuf::from);
    variable("HF_HOME").map_or_else(|| caches.join("huggingface"), PathBuf::from)
}
