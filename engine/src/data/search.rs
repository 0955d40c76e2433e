//! From what the user names, a file, a folder or a dataset on the hub, to files on this machine.

use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;
use walkdir::WalkDir;

use super::format::{is_named_as_rows, is_named_as_text};
use super::splits::{self, Purpose, is_hidden, listed};
use crate::hub::HubDataset;
use crate::{Error, Result};

/// The files of `source`. A colon and a split may follow a folder or an id.
pub(super) fn files_of(source: &Path, purpose: Purpose) -> Result<Vec<PathBuf>> {
    if source.is_dir() {
        return in_folder(source, None, purpose);
    }
    // Reading a file that is not there says so.
    let is_file = source.exists() || is_named_as_rows(source) || is_named_as_text(source);
    let Some(text) = source.to_str().filter(|_| !is_file) else { return Ok(vec![source.into()]) };
    let (name, split) = text.rsplit_once(':').map_or((text, None), |(name, split)| (name, Some(split)));
    if Path::new(name).is_dir() {
        in_folder(Path::new(name), split, purpose)
    } else if let Some(dataset) = HubDataset::new(name) {
        on_hub(&dataset, name, split, purpose).map_err(|problem| Error::file(source, problem))
    } else {
        Ok(vec![source.into()])
    }
}

fn in_folder(folder: &Path, split: Option<&str>, purpose: Purpose) -> Result<Vec<PathBuf>> {
    let walk = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
    let mut names = Vec::new();
    for entry in walk.filter_entry(|entry| entry.depth() == 0 || !is_hidden(&entry.file_name().to_string_lossy())) {
        let entry = entry.map_err(|cause| Error::io("list", folder)(io::Error::from(cause)))?;
        let parts = entry.path().strip_prefix(folder).into_iter().flatten().map(|part| part.to_string_lossy());
        names.extend(entry.file_type().is_file().then(|| Vec::from_iter(parts).join("/")));
    }
    let chosen =
        splits::choose(&names, &Value::Null, split, purpose).map_err(|problem| Error::file(folder, problem))?;
    let others = listed(names.iter().filter(|name| chosen.binary_search(&name.as_str()).is_err()));
    let others = if others.is_empty() { others } else { format!("; leaving out {others}") };
    tracing::info!("{}: reading {}{others}", folder.display(), listed(&chosen));
    Ok(chosen.iter().map(|name| folder.join(name)).collect())
}

fn on_hub(dataset: &HubDataset, id: &str, split: Option<&str>, purpose: Purpose) -> Result<Vec<PathBuf>, String> {
    let contents = dataset.contents()?;
    let names = contents.names();
    let chosen = splits::choose(&names, &contents.card, split, purpose)?;
    tracing::info!("{id}: reading {}", listed(&chosen));
    chosen.iter().map(|name| dataset.file(&contents, name)).collect()
}
