//! The user's table: where it lives, and how it is read and added to.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, process};

use super::TableRow;
use super::table::{Row, Table, VERSION};
use crate::{Error, Result};

/// Where the user's table for such a GPU lives. Cards that share a gfx name differ in size, so that is in the name too.
pub(crate) fn user_table_path(target: &str, compute_units: usize) -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let configuration = || match cfg!(windows) {
        true => variable("APPDATA"),
        false => variable("XDG_CONFIG_HOME").or_else(|| Some(env::home_dir()?.join(".config"))),
    };
    let folder = variable("LANEFUSE_DISPATCH").or_else(|| Some(configuration()?.join("lanefuse").join("dispatch")))?;
    Some(folder.join(format!("{target}-{compute_units}cu.toml")))
}

pub(crate) struct UserTable {
    path: PathBuf,
    written: bool,
}

impl UserTable {
    pub fn new(path: PathBuf) -> Self {
        Self { path, written: false }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its rows and the inherited ones; none if there is no file.
    pub fn rows(&self) -> Result<Vec<TableRow>> {
        self.read()?.flatten(&self.path.display().to_string()).map_err(|reason| self.damaged(&reason))
    }

    /// Puts `row` first, in place of any for the same problems. The file changes whole or not at all, and a damaged one
    /// stays as it is. Comments do not survive, so the first change keeps the earlier file as `*.toml.bak`.
    pub fn insert(&mut self, row: Row) -> Result<()> {
        let mut table = self.read()?;
        table.rows.retain(|earlier| !earlier.covers_the_same(&row));
        table.rows.insert(0, row);
        let failed = |reason: String| Error::Table { path: self.path.clone(), reason };
        let text = toml::to_string(&table).map_err(|error| failed(error.to_string()))?;
        self.replace(&text)
            .map_err(|error| failed(format!("cannot write it: {error}. LANEFUSE_DISPATCH names another folder")))?;
        self.written = true;
        Ok(())
    }

    fn read(&self) -> Result<Table> {
        match fs::read_to_string(&self.path) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                Ok(Table { version: VERSION, inherits: None, rows: Vec::new() })
            }
            Err(error) => Err(self.damaged(&error.to_string())),
            Ok(text) => Table::parse(&text).map_err(|reason| self.damaged(&reason)),
        }
    }

    fn damaged(&self, reason: &str) -> Error {
        Error::Table { path: self.path.clone(), reason: format!("{}\nMend the file or delete it.", reason.trim_end()) }
    }

    fn replace(&self, text: &str) -> io::Result<()> {
        self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
        if !self.written && self.path.exists() {
            fs::copy(&self.path, self.path.with_extension("toml.bak"))?;
        }
        let partial = self.path.with_extension(format!("partial-{}", process::id()));
        File::create(&partial)
            .and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()))
            .and_then(|()| fs::rename(&partial, &self.path))
            .inspect_err(|_| drop(fs::remove_file(&partial)))
    }
}
