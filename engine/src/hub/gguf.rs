//! Finds a repository's GGUF files, on the hub or in the cache, and fetches one model of them.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::client::Fault;
use super::quantisation::{self, DEFAULTS, Listed, Quantisation};
use super::{CONFIG, Repository, SNAPSHOTS, failed, stays_inside};
use crate::Error;
use crate::formats::atomic;
use crate::formats::gguf::header_is_cut_short;

/// Beside `snapshots` and laid out alike: the start of each file, up to the end of its header at least.
const HEADERS: &str = "headers";
/// Beside `snapshots`: the name of the file that the id without a tag was found to stand for.
const DEFAULT_NOTE: &str = "default-gguf";
const FIRST_HEADER_BYTES: usize = 1 << 20;
/// The largest vocabularies take about 16 MiB.
const MAX_HEADER_BYTES: usize = 256 << 20;
/// Of folders in a snapshot, which may be links.
const MAX_DEPTH: usize = 8;

impl Quantisation {
    /// Those of the repository that `model` names, with or without a tag, smallest first. A local model has none.
    ///
    /// With `HF_HUB_OFFLINE`, they are the ones in the cache.
    pub fn list(model: impl AsRef<Path>) -> crate::Result<Vec<Self>> {
        let name = model.as_ref().to_string_lossy();
        let Some(hub) = Repository::new(&name).filter(|_| !model.as_ref().exists()) else { return Ok(Vec::new()) };
        let listed = if hub.offline { Ok(hub.cached(SNAPSHOTS)) } else { hub.listed() };
        listed.map_err(|problem| Error::Model { model: name.into(), problem })
    }
}

impl Repository {
    /// The GGUF file that the id stands for, or its first part, unless it stands for a model in transformers' layout.
    /// Without `whole`, the files may end after their headers. `check` gets the headers before the weights are fetched.
    pub(crate) fn gguf(
        &self,
        whole: bool,
        check: impl Fn(&Path) -> crate::Result<()>,
    ) -> Result<Option<PathBuf>, String> {
        // Many repositories of GGUF files have a config too. If the hub cannot be asked, the config alone may still do.
        let has_config = self.tag.is_none() && self.file(CONFIG)?.is_some();
        if has_config && self.has_safetensors().unwrap_or(true) {
            return Ok(None);
        }
        let given = self.tag.as_deref().filter(|&tag| tag != "latest");
        let parts = if whole { &[SNAPSHOTS][..] } else { &[SNAPSHOTS, HEADERS] };
        let in_cache = |is_wanted: &dyn Fn(&Quantisation) -> bool| {
            parts.iter().find_map(|part| {
                let found = self.cached(part).into_iter().find(is_wanted)?;
                Some(self.path(part, &found.commit, &found.files[0].name))
            })
        };
        let noted = fs::read_to_string(self.cache.join(DEFAULT_NOTE)).ok();
        if let Some(path) = in_cache(&|cached| cached.is_called(given.or(noted.as_deref()).unwrap_or(DEFAULTS[0]))) {
            return Ok(Some(path));
        }
        // Only the hub can tell that nothing is called so, but without it a near name is all there is.
        let cached = Vec::from_iter(parts.iter().flat_map(|part| self.cached(part)));
        let near_tag = given.unwrap_or_else(|| quantisation::default_tag(&cached));
        let nearest = || in_cache(&|cached| cached.is_of_type(near_tag) || cached.is_called(near_tag));
        let choices = match if self.offline { Ok(self.cached(SNAPSHOTS)) } else { self.listed() } {
            Ok(choices) => choices,
            Err(problem) => return nearest().map(Some).or(has_config.then_some(None)).ok_or(problem),
        };
        if let Some(path) = self.offline.then(nearest).flatten() {
            return Ok(Some(path));
        }
        if choices.is_empty() {
            return match &self.tag {
                None => Ok(None),
                Some(_) if self.offline => Err(self.not_found()),
                Some(tag) => {
                    Err(format!("the repository has no GGUF file; leave out \":{tag}\", or name one that has"))
                }
            };
        }
        let place = if self.offline { "the cache, which is all that HF_HUB_OFFLINE allows," } else { "the repository" };
        let tag = given.unwrap_or_else(|| quantisation::default_tag(&choices));
        let chosen = quantisation::choose(&choices, tag).map_err(|problem| format!("{place} {problem}"))?;
        if given.is_none() && !self.offline {
            // Without this note, later runs only ask again.
            let _ = atomic::write_bytes(&self.cache.join(DEFAULT_NOTE), chosen.files[0].name.as_bytes());
        }
        let is_there = |file: &Listed| self.path(SNAPSHOTS, &chosen.commit, &file.name).exists();
        if !chosen.files.iter().all(is_there) && (!whole || chosen.bytes > FIRST_HEADER_BYTES as u64) {
            // A model that is not supported is refused before gigabytes of it have come.
            let header = self.checked_headers(chosen, check)?;
            if !whole {
                return Ok(Some(header));
            }
        }
        let download = |file: &Listed| {
            self.download(&chosen.commit, &file.name, file.checksum()).map_err(|fault| failed(&file.name, fault))
        };
        Ok(chosen.files.iter().map(download).collect::<Result<Vec<_>, _>>()?.into_iter().next())
    }

    /// The first part's header, once all parts' have been read. No hash vouches for them, so refused ones are not kept.
    fn checked_headers(
        &self,
        model: &Quantisation,
        check: impl Fn(&Path) -> crate::Result<()>,
    ) -> Result<PathBuf, String> {
        let fetch =
            |file: &Listed| self.download_header(&model.commit, &file.name).map_err(|fault| failed(&file.name, fault));
        let mut paths = model.files.iter().map(fetch).collect::<Result<Vec<_>, _>>()?;
        if let Err(error) = check(&paths[0]) {
            paths.iter().for_each(|path| drop(fs::remove_file(path)));
            return Err(error.to_string().replace(&paths[0].display().to_string(), &model.files[0].name));
        }
        Ok(paths.swap_remove(0))
    }

    /// Of the newest revision, since quantisations are often added after the first.
    fn listed(&self) -> Result<Vec<Quantisation>, String> {
        let ask = || {
            let revision = self.revision("main")?;
            self.pin(&revision.sha)?;
            let files = revision.siblings.into_iter().filter(|file| stays_inside(&file.name));
            Ok(quantisation::group(&self.repository, &revision.sha, files))
        };
        ask().map_err(|fault| match fault {
            Fault::Missing { .. } => self.not_found(),
            fault => failed("its list of files", fault),
        })
    }

    /// Those that are complete in the cache's folder `part`. Where revisions have the same one, the pinned one counts.
    fn cached(&self, part: &str) -> Vec<Quantisation> {
        let (mut commits, pinned) = (entries(&self.cache.join(part)), self.cached_commit());
        commits.sort_by_key(|commit| (Some(commit) != pinned.as_ref(), commit.clone()));
        let mut found = Vec::<Quantisation>::new();
        for commit in commits {
            let files = files_below(&self.cache.join(part).join(&commit), "", MAX_DEPTH);
            for quantisation in quantisation::group(&self.repository, &commit, files) {
                if !found.iter().any(|earlier| earlier.id == quantisation.id) {
                    found.push(quantisation);
                }
            }
        }
        found.sort_by_key(|quantisation| quantisation.bytes);
        found
    }

    /// Nothing says how long a header is, so twice as much is fetched until it is all there.
    fn download_header(&self, commit: &str, name: &str) -> Result<PathBuf, Fault> {
        let path = self.path(HEADERS, commit, name);
        if !path.exists() {
            let (mut bytes, mut length) = (Vec::new(), FIRST_HEADER_BYTES);
            loop {
                self.client.extend(&self.route(commit, name), &mut bytes, length)?;
                // Whoever reads the file reports what is wrong with it.
                if bytes.len() < length || length == MAX_HEADER_BYTES || !header_is_cut_short(&bytes) {
                    break;
                }
                length *= 2;
            }
            atomic::write_bytes(&path, &bytes).map_err(io::Error::other)?;
        }
        Ok(path)
    }
}

fn entries(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

fn files_below(folder: &Path, prefix: &str, depth: usize) -> Vec<Listed> {
    let files = entries(folder).into_iter().flat_map(|entry| {
        let (path, name) = (folder.join(&entry), format!("{prefix}{entry}"));
        match fs::metadata(&path) {
            Ok(found) if found.is_file() => vec![Listed { name, bytes: Some(found.len()), ..Listed::default() }],
            Ok(_) if depth > 0 => files_below(&path, &format!("{name}/"), depth - 1),
            _ => Vec::new(),
        }
    });
    files.collect()
}
