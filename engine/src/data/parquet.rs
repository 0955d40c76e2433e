//! Streams rows out of a Parquet file.

use std::cell::Cell;
use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Once;

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::Value;

use super::row::COLUMNS;
use super::source::{MAX_ROW_BYTES, Position, Record, too_long};
use crate::{Error, Result};

pub(super) fn read(path: &Path, file: File, visit: &mut dyn FnMut(Record) -> Result<()>) -> Result<()> {
    let mut rows = guarded(|| open(file)).map_err(|problem| Error::file(path, problem))?;
    for row in 1.. {
        let position = Position { row, line: None };
        let refuse = |problem| position.error(path, problem);
        let Some(fields) = guarded(|| rows.next().transpose()).map_err(refuse)? else { break };
        let mut bytes = 0;
        let value = object(&fields, &mut bytes).map_err(refuse)?;
        if bytes > MAX_ROW_BYTES {
            return Err(refuse(too_long()));
        }
        visit(Record { position, value, bytes })?;
    }
    Ok(())
}

/// Reads only the columns that a layout uses, or all of them if it has none, so that the refusal can list them.
fn open(file: File) -> Result<RowIter<'static>, ParquetError> {
    let reader = SerializedFileReader::new(file)?;
    let schema = reader.metadata().file_metadata().schema();
    let used = Vec::from_iter(schema.get_fields().iter().filter(|column| COLUMNS.contains(&column.name())).cloned());
    let projection = (!used.is_empty()).then(|| Type::group_type_builder(schema.name()).with_fields(used).build());
    RowIter::from_file_into(Box::new(reader)).project(projection.transpose()?)
}

/// The record reader asserts what a damaged file can make false.
fn guarded<T>(step: impl FnOnce() -> Result<T, ParquetError>) -> Result<T, String> {
    let cause = match catch_silently(step) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(cause)) => cause.to_string(),
        Err(_) => "its contents contradict its schema".into(),
    };
    Err(format!("cannot be read as Parquet ({cause}); save it again, with snappy, zstd, gzip or no compression"))
}

/// A panic prints its message before it is caught, unless the process's hook holds it back. Others print as before.
fn catch_silently<T>(step: impl FnOnce() -> T) -> std::thread::Result<T> {
    thread_local!(static SILENT: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !SILENT.get() {
                earlier(panic);
            }
        }));
    });
    SILENT.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(step));
    SILENT.set(false);
    result
}

/// Every row of a column has the members that any row has, with nulls for those it lacked. They are taken out again.
fn object(row: &Row, bytes: &mut usize) -> Result<Value, String> {
    let members = row.get_column_iter().filter(|(_, field)| **field != Field::Null);
    members.map(|(name, field)| Ok((name.clone(), value(field, bytes)?))).collect()
}

fn value(field: &Field, bytes: &mut usize) -> Result<Value, String> {
    let text = match field {
        Field::Group(row) => return object(row, bytes),
        Field::ListInternal(list) => return list.elements().iter().map(|item| value(item, bytes)).collect(),
        Field::Str(text) => text,
        // Some writers do not mark their strings as text.
        Field::Bytes(data) => str::from_utf8(data.data()).map_err(|_| "a column holds bytes that are not UTF-8")?,
        other => return Ok(other.to_json_value()),
    };
    *bytes += text.len();
    Ok(text.into())
}
