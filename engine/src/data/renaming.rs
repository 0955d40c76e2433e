//! Reads columns under other names than their files give them.

use std::str::FromStr;

use serde_json::Value;

use super::row::COLUMNS;
use crate::Setting;

/// The columns of preference data, beside `prompt`.
pub(super) const PAIR: [&str; 2] = ["chosen", "rejected"];

/// The columns that give a row each layout.
const LAYOUTS: [&[&str]; 5] =
    [&["messages"], &["conversations"], &["prompt", "completion"], &["instruction", "output"], &["text"]];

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

impl Renaming {
    /// The columns that must give way for this one to be read: the one that has its name, those of the layouts that
    /// would outrank its own, and `rejected` if `chosen` is read as the reply to learn. `all` are the flag's renamings.
    fn displaced(&self, all: &[Self]) -> impl Iterator<Item = &'static str> {
        let rank = LAYOUTS.iter().position(|layout| layout.contains(&self.name)).unwrap_or(0);
        let is_in_use = move |layout: &[&str]| all.iter().any(|other| layout.contains(&other.name));
        let rivals = LAYOUTS.into_iter().take(rank).filter(move |layout| !is_in_use(layout)).flatten().copied();
        let ends_pair = self.in_file == "chosen" && !is_in_use(&PAIR);
        rivals.chain(ends_pair.then_some("rejected")).chain([self.name])
    }
}

/// Renames all at once, so two columns may swap their names. It sets `found` for each renaming whose column `row` has.
pub(super) fn rename(row: &mut Value, renamings: &[Renaming], found: &mut [bool]) {
    let Some(row) = row.as_object_mut() else { return };
    let values = Vec::from_iter(renamings.iter().map(|renaming| row.get(&renaming.in_file).cloned()));
    for renaming in renamings {
        row.shift_remove(&renaming.in_file);
    }
    let used = renamings.iter().zip(&values).filter(|(_, value)| value.is_some());
    for name in used.flat_map(|(renaming, _)| renaming.displaced(renamings)) {
        // The report then lists the column among those that were ignored.
        if let Some(replaced) = row.shift_remove(name) {
            row.insert(format!("{name} (replaced)"), replaced);
        }
    }
    for ((renaming, value), found) in renamings.iter().zip(values).zip(found) {
        *found |= value.is_some();
        row.extend(value.map(|value| (renaming.name.to_string(), value)));
    }
}

/// A file must have all of the renamed columns, or none unless they `are_required`.
pub(super) fn check_found(renamings: &[Renaming], found: &[bool], are_required: bool) -> Result<(), String> {
    match found.iter().position(|found| !found).filter(|_| are_required || found.contains(&true)) {
        Some(index) => Err(format!("has no column {:?}, which {} names", renamings[index].in_file, Setting("columns"))),
        None => Ok(()),
    }
}
