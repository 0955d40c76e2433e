//! One module for each command.

mod export;

use anyhow::Result;
use clap::Subcommand;

use crate::global::Global;

#[derive(Subcommand)]
pub enum Command {
    /// Write a model, with its adapter merged in, as a GGUF file for llama.cpp
    Export(export::Export),
}

impl Command {
    pub fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::Export(command) => command.run(global),
        }
    }
}
