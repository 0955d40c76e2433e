//! Reads columns under other names than their files give them.

use std::str::FromStr;

use serde_json::Value;

use super::row::COLUMNS;
use crate::Setting;

/// The columns of preference data, beside `prompt`.
const PAIR: [&str; 2] = ["chosen", "rejected"];

/// Every member of a row that some layout reads.
pub(super) fn layout_columns() -> impl Iterator<Item = &'static str> {
    COLUMNS.into_iter().chain(PAIR)
}

/// A column's name in a layout and in the files. It is written `prompt=Question`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Renaming {
    pub(super) name: &'static str,
    pub(super) in_file: String,
}

impl FromStr for Renaming {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let sides = text.split_once('=').map(|(name, in_file)| (name.trim(), in_file.trim()));
        let (name, in_file) = sides
            .filter(|(_, in_file)| !in_file.is_empty())
            .ok_or("it must have the form NAME=COLUMN, such as prompt=Question")?;
        match layout_columns().find(|known| *known == name) {
            Some(name) => Ok(Self { name, in_file: in_file.into() }),
            None => Err(format!(
                "the file's column goes after the `=`, and before it one of {}",
                Vec::from_iter(layout_columns()).join(", ")
            )),
        }
    }
}

/// Renames all at once, so two columns may swap their names. It sets `found` for each renaming whose column `row` has.
pub(super) fn rename(row: &mut Value, renamings: &[Renaming], found: &mut [bool]) {
    let Some(row) = row.as_object_mut() else { return };
    let values = Vec::from_iter(renamings.iter().map(|renaming| row.get(&renaming.in_file).cloned()));
    for renaming in renamings {
        row.shift_remove(&renaming.in_file);
    }
    for ((renaming, value), found) in renamings.iter().zip(values).zip(found) {
        *found |= value.is_some();
        // The report then lists the column that had the name among those that were ignored.
        if let Some(replaced) = value.and_then(|value| row.insert(renaming.name.into(), value)) {
            row.insert(format!("{} (replaced)", renaming.name), replaced);
        }
    }
}

/// A file must have all of the renamed columns, or else none and not be the only file.
pub(super) fn check_found(renamings: &[Renaming], found: &[bool], is_only_file: bool) -> Result<(), String> {
    match found.iter().position(|found| !found).filter(|_| is_only_file || found.contains(&true)) {
        Some(index) => Err(format!("has no column {:?}, which {} names", renamings[index].in_file, Setting("columns"))),
        None => Ok(()),
    }
}
