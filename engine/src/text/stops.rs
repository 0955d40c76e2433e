//! Ends a text at a stop string, however the string is split over tokens.

use crate::{Error, Result};

const MAX_STRINGS: usize = 256;
const MAX_BYTES: usize = 1024;

/// Passes text on, but holds back an ending that may yet become a stop string.
#[derive(Clone, Debug, Default)]
pub struct StopStrings {
    strings: Vec<String>,
    held: String,
}

impl StopStrings {
    /// Empty strings are left out.
    pub fn new(mut strings: Vec<String>) -> Result<Self> {
        if strings.len() > MAX_STRINGS || strings.iter().any(|string| string.len() > MAX_BYTES) {
            return Err(Error::Setting(format!("the limit is {MAX_STRINGS} stop strings of {MAX_BYTES} bytes each")));
        }
        strings.retain(|string| !string.is_empty());
        Ok(Self { strings, held: String::new() })
    }

    /// The text that `piece` settles, and the stop string that ends it, if one does.
    pub fn push(&mut self, piece: &str) -> (String, Option<String>) {
        self.held += piece;
        let found = self.strings.iter().filter_map(|stop| Some((self.held.find(stop)?, stop)));
        // The one that is complete first wins, so that the result does not depend on the split.
        if let Some((at, stop)) = found.min_by_key(|&(at, stop)| (at + stop.len(), at)) {
            self.held.truncate(at);
            return (std::mem::take(&mut self.held), Some(stop.clone()));
        }
        let settled = self.strings.iter().map(|stop| before_partial(&self.held, stop)).min();
        (self.held.drain(..settled.unwrap_or(self.held.len())).collect(), None)
    }

    /// What is still held back when the text ends.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// The length of `text` without its longest ending that `mark` starts with.
pub(crate) fn before_partial(text: &str, mark: &str) -> usize {
    let starts = text.len().saturating_sub(mark.len())..text.len();
    starts.into_iter().find(|&at| text.get(at..).is_some_and(|end| mark.starts_with(end))).unwrap_or(text.len())
}
