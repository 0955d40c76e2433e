//! Streams the rows of a dataset's file, whatever its format.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use serde_json::Value;

use super::format::Format;
use super::renaming::Renaming;
use super::row::Row;
use super::{json, parquet, table};
use crate::error::Position;
use crate::formats::json::decoded;
use crate::{Error, Result};

/// About four million tokens.
pub(super) const MAX_ROW_BYTES: usize = 16 << 20;

/// A row as its file has it.
pub(super) struct Record {
    pub(super) position: Position,
    pub(super) value: Value,
    /// Roughly how much text it holds.
    pub(super) bytes: usize,
}

impl Record {
    /// The row, and the names of its members that were not read.
    pub(super) fn parse(&self, path: &Path) -> Result<(Row, BTreeSet<String>)> {
        Row::parse(&self.value).map_err(|problem| self.position.error(path, problem))
    }
}

pub(super) fn too_long() -> String {
    format!("the row is over the limit of {} MiB; split it", MAX_ROW_BYTES >> 20)
}

/// The system that saved a file decides its line endings, and a model should not learn them.
pub(super) fn with_line_feeds(text: &str) -> String {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into() }
}

/// Calls `visit` with each row in turn, until the first error. Plain text has none.
pub(super) fn read(path: &Path, renamings: &[Renaming], visit: &mut dyn FnMut(Record) -> Result<()>) -> Result<()> {
    match open(path, renamings)? {
        (file, Format::Parquet) => parquet::read(path, file, renamings, visit),
        (file, Format::Json) => json::read(path, file, visit),
        (file, Format::Table(header)) => table::read(path, file, &header, renamings, visit),
        (_, Format::Text) => Ok(()),
    }
}

/// All of the file, if it is plain text.
pub(super) fn plain_text(path: &Path, renamings: &[Renaming]) -> Result<Option<String>> {
    let (file, Format::Text) = open(path, renamings)? else { return Ok(None) };
    let failed = Error::io("read", path);
    if file.metadata().map_err(&failed)?.len() > MAX_ROW_BYTES as u64 {
        let problem =
            format!("is over the limit of {} MiB for plain text; split it into several files", MAX_ROW_BYTES >> 20);
        return Err(Error::file(path, problem));
    }
    Ok(Some(with_line_feeds(&io::read_to_string(decoded(file)).map_err(&failed)?)))
}

fn open(path: &Path, renamings: &[Renaming]) -> Result<(File, Format)> {
    let failed = Error::io("read", path);
    // A dataset may be read twice, which a pipe would not allow.
    if !fs::metadata(path).map_err(&failed)?.is_file() {
        return Err(Error::file(path, "is not a file; save the rows to one first"));
    }
    let mut file = File::open(path).map_err(&failed)?;
    let format = Format::of(path, &mut file, renamings)?;
    Ok((file, format))
}
