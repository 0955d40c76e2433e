//! One module for each command.

mod export;
mod generate;
pub mod train;

use anyhow::Result;
use clap::Subcommand;

use crate::global::Global;

#[derive(Subcommand)]
pub enum Command {
    /// Fine-tune a model, in full or with LoRA
    Train(Box<train::Train>),
    /// Continue a prompt, or answer it
    Generate(generate::Generate),
    /// Write a model, with its adapter merged in, as a GGUF file for llama.cpp
    Export(export::Export),
}

impl Command {
    pub fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::Train(command) => command.run(global),
            Self::Generate(command) => command.run(global),
            Self::Export(command) => command.run(global),
        }
    }
}
