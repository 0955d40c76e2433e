//! Finds the files of a dataset, and streams their rows.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::renaming::{Renaming, check_found, rename};
use super::search::files_of;
use super::source::{self, Record};
use super::splits::Purpose;
use crate::{Error, Result, Setting};

/// Rows are converted in parallel, a batch at a time, so that only their tokens pile up and never their text.
const BATCH_ROWS: usize = 4096;
const BATCH_BYTES: usize = 8 << 20;

/// The files of a dataset, and the names to read their columns under.
#[derive(Clone, Debug)]
pub struct DataFiles {
    paths: Vec<PathBuf>,
    renamings: Vec<Renaming>,
    /// Whether no other file can be the one that the renamings are meant for.
    is_alone: bool,
}

impl DataFiles {
    /// The files to train on that `sources` name, in their order.
    pub fn find(sources: &[impl AsRef<Path>], renamings: &[Renaming]) -> Result<Self> {
        Self::find_for(Purpose::Training, sources, renamings)
    }

    /// Each source is a file, a folder or a dataset's id on the hub, which is downloaded. The last two may end in
    /// `:split`; otherwise `purpose` chooses the split.
    pub fn find_for(purpose: Purpose, sources: &[impl AsRef<Path>], renamings: &[Renaming]) -> Result<Self> {
        for (index, Renaming { name, .. }) in renamings.iter().enumerate() {
            if renamings[..index].iter().any(|earlier| earlier.name == *name) {
                return Err(Error::Setting(format!("{} gives `{name}` twice; keep one", Setting("columns"))));
            }
        }
        let paths = sources.iter().map(|source| files_of(source.as_ref(), purpose)).collect::<Result<Vec<_>>>()?;
        let paths = paths.concat();
        // Rows to validate on come beside the files to train on.
        let is_alone = paths.len() == 1 && purpose != Purpose::Validation;
        Ok(Self { paths, renamings: renamings.to_vec(), is_alone })
    }

    /// In the order in which they are read.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// All of `path`, one of the files, if it is plain text and so has no rows.
    pub(super) fn plain_text(&self, path: &Path) -> Result<Option<String>> {
        let text = source::plain_text(path, &self.renamings)?;
        if text.is_some() {
            self.check_found(path, &vec![false; self.renamings.len()])?;
        }
        Ok(text)
    }

    /// Passes each row of `path`, one of the files, through `convert` in parallel, and gives the results to `accept` in
    /// the file's order. The first faulty row is the one that is reported.
    pub(super) fn map_rows<T: Send>(
        &self,
        path: &Path,
        convert: impl Fn(&Record) -> Result<T> + Sync,
        mut accept: impl FnMut(T),
    ) -> Result<()> {
        let mut flush = |batch: Vec<Record>| {
            let rows: Vec<_> = batch.into_par_iter().map(|record| convert(&record)).collect();
            rows.into_iter().try_for_each(|row| row.map(&mut accept))
        };
        let (mut batch, mut batch_bytes) = (Vec::new(), 0);
        let (mut found, mut has_rows) = (vec![false; self.renamings.len()], false);
        let read = source::read(path, &self.renamings, &mut |mut record| {
            rename(&mut record.value, &self.renamings, &mut found);
            has_rows = true;
            batch_bytes += record.bytes;
            batch.push(record);
            if batch.len() < BATCH_ROWS && batch_bytes < BATCH_BYTES {
                return Ok(());
            }
            batch_bytes = 0;
            flush(std::mem::take(&mut batch))
        });
        flush(batch).and(read)?;
        if has_rows { self.check_found(path, &found) } else { Ok(()) }
    }

    fn check_found(&self, path: &Path, found: &[bool]) -> Result<()> {
        check_found(&self.renamings, found, self.is_alone).map_err(|problem| Error::file(path, problem))
    }
}
