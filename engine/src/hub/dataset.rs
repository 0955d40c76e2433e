//! A dataset on the hub: the list of its files, and each of them.

use std::path::PathBuf;
use std::{fs, io};

use serde::Deserialize;
use serde_json::Value;

use super::client::Fault;
use super::quantisation::Listed;
use super::{Kind, Repository, SNAPSHOTS, failed, is_commit, stays_inside};
use crate::formats::atomic;

/// Beside `snapshots`: what the hub said of each commit, as it came. The name holds the version of this layout.
const LISTINGS: &str = "listings-1";

pub(crate) struct HubDataset(Repository);

/// What one commit of a dataset holds.
#[derive(Deserialize)]
pub(crate) struct Contents {
    #[serde(rename = "sha")]
    commit: String,
    #[serde(rename = "siblings")]
    files: Vec<Listed>,
    /// The metadata at the top of its README, or null.
    #[serde(rename = "cardData", default)]
    pub(crate) card: Value,
}

impl Contents {
    pub(crate) fn names(&self) -> Vec<String> {
        self.files.iter().map(|file| file.name.clone()).collect()
    }
}

impl HubDataset {
    /// `None` unless `id` has the form `owner/name`.
    pub(crate) fn new(id: &str) -> Option<Self> {
        Repository::of_kind(Kind::Dataset, id).filter(|repository| !repository.has_tag()).map(Self)
    }

    /// The list is cached too, because a snapshot cannot show that a part of a split was never downloaded.
    pub(crate) fn contents(&self) -> Result<Contents, String> {
        let place = |commit: &str| self.0.cache.join(LISTINGS).join(format!("{commit}.json"));
        let parse = |text: &[u8]| serde_json::from_slice::<Contents>(text).map_err(io::Error::from);
        let commit = self.0.cached_commit();
        let cached = commit.as_deref().and_then(|commit| parse(&fs::read(place(commit)).ok()?).ok());
        if let Some(contents) = cached.filter(|contents| is_commit(&contents.commit)) {
            return Ok(contents);
        } else if self.0.offline {
            return Err("there is no such file or folder, and no such dataset in the cache. Check the spelling, or \
                        unset HF_HUB_OFFLINE to download it"
                .into());
        }
        let fetch = || {
            let text = self.0.listing(commit.as_deref().unwrap_or("main"))?;
            let contents = parse(&text)?;
            self.0.pin(&contents.commit)?;
            atomic::write_bytes(&place(&contents.commit), &text).map_err(io::Error::other)?;
            Ok(contents)
        };
        fetch().map_err(|fault| match fault {
            Fault::Missing { .. } => refusal("the list of its files", Fault::Unknown),
            fault => refusal("the list of its files", fault),
        })
    }

    /// The cached copy of one of its files, downloaded if need be.
    pub(crate) fn file(&self, contents: &Contents, name: &str) -> Result<PathBuf, String> {
        let listed = contents.files.iter().find(|file| file.name == name && stays_inside(name));
        let listed = listed.ok_or_else(|| format!("it names the file {name:?}, which cannot be kept in the cache"))?;
        if self.0.offline && !self.0.path(SNAPSHOTS, &contents.commit, name).exists() {
            return Err(format!("its file {name} is not in the cache; unset HF_HUB_OFFLINE to download it"));
        }
        self.0.download(&contents.commit, name, listed.checksum()).map_err(|fault| refusal(name, fault))
    }
}

fn refusal(what: &str, fault: Fault) -> String {
    match fault {
        Fault::Gated => "the dataset is gated. Accept its terms on its page on the hub, then set HF_TOKEN to a token \
                         of that account"
            .into(),
        Fault::Unknown => "there is no such file or folder, and the hub shows no such dataset. Check the spelling; if \
                           it is private, set HF_TOKEN to a token of an account that has access"
            .into(),
        fault => failed(what, fault),
    }
}
