//! Streams rows out of CSV and TSV, as spreadsheets save them. Every cell is text, and an empty one is null.

mod header;
mod records;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

pub(super) use header::Header;
use serde_json::Value;

use self::records::Records;
use super::renaming::{Renaming, check_found};
use super::row::turns_in;
use super::source::{Record, too_long, with_line_feeds};
use crate::error::Position;
use crate::formats::json::{Object, decoded};
use crate::{Error, Result};

const NOT_UTF8: &str = "the text is not UTF-8; save the sheet as \"CSV UTF-8\"";
const QUOTING: &str = "put the whole cell in quotes, and write each quote inside it twice";

pub(super) fn read(
    path: &Path,
    file: File,
    header: &Header,
    renamings: &[Renaming],
    visit: &mut dyn FnMut(Record) -> Result<()>,
) -> Result<()> {
    let found = Vec::from_iter(renamings.iter().map(|renaming| header.names().any(|name| name == renaming.in_file)));
    check_found(renamings, &found, false).map_err(|problem| {
        if header.names().any(|name| name.contains(char::REPLACEMENT_CHARACTER)) {
            return Error::file(path, NOT_UTF8);
        }
        Error::file(path, format!("{problem}; its header has {:?}", Vec::from_iter(header.names().take(32))))
    })?;
    let (mut records, mut header_cells, mut rows) = (Records::new(decoded(file), header.delimiter), None, 0);
    loop {
        let advanced = records.advance();
        let position = Position { row: rows + 1, line: Some(records.line) };
        match advanced {
            Ok(true) => {}
            Ok(false) => return Ok(()),
            Err(cause) if cause.kind() == io::ErrorKind::FileTooLarge => {
                return Err(position.error(path, format!("{}, or close the quote that it opens", too_long())));
            }
            Err(cause) => return Err(Error::io("read", path)(cause)),
        }
        if records.line == header.line {
            header_cells = Some(records.cells.clone());
        }
        // Files that were joined have their header again.
        let is_row = header_cells.as_ref().is_some_and(|cells| *cells != records.cells);
        if is_row && let Some(row) = header.row(&records).map_err(|problem| position.error(path, problem))? {
            rows += 1;
            visit(Record { position, value: row.into(), bytes: records.cells.as_slice().len() })?;
        }
    }
}

impl Header {
    /// The latest of `records` as an object, unless all of its cells are empty.
    fn row(&self, records: &Records<impl Read>) -> Result<Option<Object>, String> {
        if let Some(index) = records.misquoted_cell() {
            return Err(format!("cell {} opens with a quote, but does not end with one; {QUOTING}", index + 1));
        }
        let mut row = Object::with_capacity(self.columns.len());
        for (index, cell) in records.cells.iter().enumerate() {
            let mut text = str::from_utf8(cell).map_err(|_| NOT_UTF8)?;
            if self.is_padded
                && let Some(unpadded) = text.strip_prefix(' ').filter(|_| index > 0)
            {
                if unpadded.starts_with('"') {
                    return Err(format!("a space stands before the quote that opens cell {}; delete it", index + 1));
                }
                text = unpadded;
            }
            let (name, value) = match self.columns.get(index) {
                None if text.trim().is_empty() => continue,
                None => {
                    let (cells, columns) = (records.cells.len(), self.columns.len());
                    return Err(format!(
                        "the row has {cells} cells, and the header {columns}. If a cell holds {:?}, {QUOTING}",
                        char::from(self.delimiter)
                    ));
                }
                Some(column) if text.trim().is_empty() => (column.name.clone(), Value::Null),
                Some(column) if column.is_read => (column.name.clone(), value(&column.name, text)?),
                // The report needs no more than the name.
                Some(column) if column.name.is_empty() => (format!("column {}", index + 1), true.into()),
                Some(column) => (column.name.clone(), true.into()),
            };
            row.insert(name, value);
        }
        Ok(row.values().any(|value| !value.is_null()).then_some(row))
    }
}

/// A cell's text or, since a prompt may be either, the list of turns that it holds as JSON.
fn value(column: &str, text: &str) -> Result<Value, String> {
    Ok(turns_in(column, text)?.unwrap_or_else(|| with_line_feeds(text).into()))
}
