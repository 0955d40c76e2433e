//! Streams rows out of a Parquet file.

use std::cell::Cell;
use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Once;

use parquet::basic::ConvertedType;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::Value;

use super::columns::MEANINGFUL;
use super::renaming::Renaming;
use super::row::COLUMNS;
use super::source::{MAX_ROW_BYTES, Record, too_long};
use crate::error::Position;
use crate::{Error, Result};

pub(super) fn read(
    path: &Path,
    file: File,
    renamings: &[Renaming],
    visit: &mut dyn FnMut(Record) -> Result<()>,
) -> Result<()> {
    let (mut rows, layout) = guarded(|| open(file, renamings)).map_err(|problem| Error::file(path, problem))?;
    for row in 1.. {
        let position = Position { row, line: None };
        let refuse = |problem| position.error(path, problem);
        let Some(fields) = guarded(|| rows.next().transpose()).map_err(refuse)? else { break };
        let mut bytes = 0;
        let mut value = layout.object(&fields, &mut Vec::new(), &mut bytes).map_err(refuse)?;
        // Their names are all that the report, or a refusal, needs.
        layout.skipped.iter().for_each(|name| value[name] = true.into());
        if bytes > MAX_ROW_BYTES {
            return Err(refuse(too_long()));
        }
        visit(Record { position, value, bytes })?;
    }
    Ok(())
}

/// What a file's schema says that its rows do not.
struct Layout {
    /// The columns that are not read, since they cannot matter.
    skipped: Vec<String>,
    /// The members that hold JSON as text, each by the names that lead to it. `datasets` stores a value so if its
    /// structure differs from row to row.
    json: Vec<Vec<String>>,
}

fn open(file: File, renamings: &[Renaming]) -> Result<(RowIter<'static>, Layout), ParquetError> {
    let reader = SerializedFileReader::new(file)?;
    let metadata = reader.metadata().file_metadata();
    let matters = |name: &str| {
        COLUMNS.contains(&name)
            || MEANINGFUL.iter().any(|(known, _)| *known == name)
            || renamings.iter().any(|renaming| renaming.in_file == name)
    };
    let (used, skipped): (Vec<_>, Vec<_>) =
        metadata.schema().get_fields().iter().cloned().partition(|column| matters(column.name()));
    let mut layout = Layout { skipped: skipped.iter().map(|column| column.name().into()).collect(), json: Vec::new() };
    used.iter().for_each(|column| find_json(column, vec![column.name().into()], &mut layout.json));
    // Rows cannot be counted without a column.
    let used = if used.is_empty() { skipped.into_iter().take(1).collect() } else { used };
    let projection = Type::group_type_builder(metadata.schema().name()).with_fields(used).build()?;
    Ok((RowIter::from_file_into(Box::new(reader)).project(Some(projection))?, layout))
}

fn find_json(kind: &Type, path: Vec<String>, found: &mut Vec<Vec<String>>) {
    match (kind.get_basic_info().converted_type(), kind) {
        (ConvertedType::JSON, _) => found.push(path),
        // A list is a repeated group around its item, and neither has a name in a row.
        (ConvertedType::LIST, Type::GroupType { fields, .. }) if fields.len() == 1 => match &*fields[0] {
            Type::GroupType { fields, .. } if fields.len() == 1 => find_json(&fields[0], path, found),
            item => find_json(item, path, found),
        },
        (_, Type::GroupType { fields, .. }) => {
            fields.iter().for_each(|field| find_json(field, [&path[..], &[field.name().into()]].concat(), found));
        }
        (_, Type::PrimitiveType { .. }) => {}
    }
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

impl Layout {
    /// Every row of a column has the members that any row has, with nulls for those it lacked. They are taken out again.
    fn object<'a>(&self, row: &'a Row, path: &mut Vec<&'a str>, bytes: &mut usize) -> Result<Value, String> {
        let members = row.get_column_iter().filter(|(_, field)| **field != Field::Null);
        let member = |(name, field): (&'a String, _)| {
            path.push(name);
            let value = self.value(field, path, bytes)?;
            path.pop();
            Ok((name.clone(), value))
        };
        members.map(member).collect()
    }

    fn value<'a>(&self, field: &'a Field, path: &mut Vec<&'a str>, bytes: &mut usize) -> Result<Value, String> {
        let text = match field {
            Field::Group(row) => return self.object(row, path, bytes),
            Field::ListInternal(list) => {
                return list.elements().iter().map(|item| self.value(item, path, bytes)).collect();
            }
            Field::Str(text) => text,
            // Some writers do not mark their strings as text.
            Field::Bytes(data) => str::from_utf8(data.data())
                .map_err(|_| format!("the column `{}` holds bytes that are not UTF-8 text", path[0]))?,
            other => return Ok(other.to_json_value()),
        };
        *bytes += text.len();
        if self.json.iter().any(|marked| marked == path) {
            return text.parse().map_err(|cause| format!("the column `{}` holds faulty JSON: {cause}", path[0]));
        }
        Ok(text.into())
    }
}
