//! Streams the rows of a dataset's file, whatever its format.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::Path;

use serde_json::Value;

use super::renaming::Renaming;
use super::row::Row;
use super::{json, parquet};
use crate::error::Position;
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

/// Calls `visit` with each row in turn, until the first error.
pub(super) fn read(path: &Path, renamings: &[Renaming], visit: &mut dyn FnMut(Record) -> Result<()>) -> Result<()> {
    let failed = Error::io("read", path);
    // A dataset may be read twice, which a pipe would not allow.
    if !fs::metadata(path).map_err(&failed)?.is_file() {
        return Err(Error::file(path, "is not a file; pass one file of JSON, JSON Lines or Parquet"));
    }
    let mut file = File::open(path).map_err(&failed)?;
    let mut magic = Vec::new();
    file.by_ref().take(4).read_to_end(&mut magic).and_then(|_| file.rewind()).map_err(&failed)?;
    if magic == b"PAR1" { parquet::read(path, file, renamings, visit) } else { json::read(path, file, visit) }
}
