//! The flags that say which rows `train` and `eval` read, and how.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use lanefuse_engine::data::{DataFiles, Purpose, Renaming};
use lanefuse_engine::files::ModelFolder;

#[derive(Args)]
pub struct DataFlags {
    /// A file of CSV, TSV, JSON, JSON Lines, Parquet or text, a folder, or a hub id: owner/name[:split]; it may repeat
    #[arg(long)]
    data: Vec<PathBuf>,
    /// Read columns under other names, such as prompt=Question,completion=Answer
    #[arg(long, value_delimiter = ',', value_name = "NAME=COLUMN")]
    columns: Vec<Renaming>,
    /// A Jinja chat template, in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
}

impl DataFlags {
    /// `--data` may come from a recipe, so the parser cannot require it.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.data.is_empty(), "--data is required: a file of rows, a folder, or a dataset's id on the hub");
        Ok(())
    }

    /// The files of `--data`, to train on.
    pub fn files(&self) -> Result<DataFiles> {
        Ok(DataFiles::find(&self.data, &self.columns)?)
    }

    /// The files of `--data`, to judge a model by.
    pub fn test_files(&self) -> Result<DataFiles> {
        Ok(DataFiles::find_for(Purpose::Test, &self.data, &self.columns)?)
    }

    /// The files of `--eval-data`, which are read in the same way.
    pub fn other_files(&self, sources: &[PathBuf]) -> Result<DataFiles> {
        Ok(DataFiles::find_for(Purpose::Validation, sources, &self.columns)?)
    }

    /// `model` with the template of `--chat-template-file`, if that is given.
    pub fn with_template(&self, model: ModelFolder) -> Result<ModelFolder> {
        match &self.chat_template_file {
            Some(path) => Ok(model.with_template_file(path)?),
            None => Ok(model),
        }
    }
}
