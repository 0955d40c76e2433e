//! Tells which format a dataset's file has.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use super::renaming::Renaming;
use super::table::Header;
use crate::formats::json::decoded;
use crate::{Error, Result};

/// A table's header has to lie within this much of its start.
const SAMPLE_BYTES: u64 = 64 << 10;

const TABLE_ENDINGS: [&str; 3] = ["csv", "tsv", "tab"];
const OTHER_ROW_ENDINGS: [&str; 4] = ["json", "jsonl", "ndjson", "parquet"];
/// WikiText's files end in `.raw`.
const TEXT_ENDINGS: [&str; 2] = ["txt", "raw"];

pub(super) enum Format {
    Parquet,
    /// An array, or JSON Lines.
    Json,
    /// CSV or TSV.
    Table(Header),
    /// Plain text, without rows.
    Text,
}

impl Format {
    /// Parquet and JSON are known by their contents, whatever the file's name. The others need their ending.
    pub(super) fn of(path: &Path, file: &mut File, renamings: &[Renaming]) -> Result<Self> {
        let sample = sample(file).map_err(Error::io("read", path))?;
        let mut marks = sample.iter().filter(|byte| !byte.is_ascii_whitespace());
        let is_json = matches!((marks.next(), marks.next()), (Some(b'{'), Some(b'"')) | (Some(b'['), Some(b'{')));
        let refuse = |problem| Error::file(path, problem);
        if sample.starts_with(b"PAR1") {
            Ok(Self::Parquet)
        } else if sample.starts_with(b"PK\x03\x04") {
            Err(refuse("is a workbook or a zip archive; save the sheet as \"CSV UTF-8\", or unpack the archive".into()))
        } else if is_json {
            Ok(Self::Json)
        } else if has_ending(path, &TABLE_ENDINGS) {
            Header::find(&sample, renamings).map(Self::Table).map_err(refuse)
        } else if has_ending(path, &["txt"]) {
            // Excel gives its files with tabs this ending.
            match (Header::find(&sample, renamings), has_cells(&sample)) {
                (Ok(header), has_cells) if has_cells || header.is_unmistakable() => Ok(Self::Table(header)),
                (Err(problem), true) => Err(refuse(format!(
                    "has tabs as a table does (plain text with tabs needs the ending .raw), but {problem}"
                ))),
                _ => Ok(Self::Text),
            }
        } else if is_named_as_text(path) {
            Ok(Self::Text)
        } else {
            Ok(Self::Json)
        }
    }
}

/// The start of `file`, which is then back at its beginning.
fn sample(file: &mut File) -> io::Result<Vec<u8>> {
    let mut sample = Vec::new();
    decoded(&*file).take(SAMPLE_BYTES).read_to_end(&mut sample)?;
    file.rewind().map(|()| sample)
}

/// Whether the first line and a later one have a tab after some text.
fn has_cells(sample: &[u8]) -> bool {
    let lines = sample.split(|byte| b"\r\n".contains(byte)).map(<[u8]>::trim_ascii_start);
    let mut have_tabs = lines.filter(|line| !line.is_empty()).map(|line| line.contains(&b'\t'));
    have_tabs.next() == Some(true) && have_tabs.any(|has_tab| has_tab)
}

/// Whether its ending is that of a format with rows.
pub(super) fn is_named_as_rows(path: &Path) -> bool {
    has_ending(path, &TABLE_ENDINGS) || has_ending(path, &OTHER_ROW_ENDINGS)
}

pub(super) fn is_named_as_text(path: &Path) -> bool {
    has_ending(path, &TEXT_ENDINGS)
}

fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|own: &OsStr| endings.iter().any(|ending| own.eq_ignore_ascii_case(ending)))
}
