//! One module for each command.

mod autotune;
mod bench;
mod chat;
mod completions;
mod doctor;
mod eval;
mod export;
mod fit;
mod generate;
mod kernels;
mod selftest;
pub mod serve;
pub mod train;

use anyhow::Result;
use clap::Subcommand;

use crate::global::Global;

#[derive(Subcommand)]
pub enum Command {
    /// Fine-tune a model, in full or with LoRA
    Train(Box<train::Train>),
    /// Measure a model's loss and perplexity on some data, and how many of its answers are right
    Eval(Box<eval::Eval>),
    /// Continue a prompt, or answer it or a file of them
    Generate(generate::Generate),
    /// Talk with a model
    Chat(chat::Chat),
    /// Serve a model over HTTP, in llama-server's place
    Serve(Box<serve::Serve>),
    /// Say whether a model fits in memory, for serving or with --train for training, and which settings would
    Fit(Box<fit::Fit>),
    /// What `fit --train` is read as, since it has other flags
    #[command(hide = true)]
    FitTraining(Box<fit::FitTraining>),
    /// Write a model, with its adapter merged in, as a GGUF file for llama.cpp
    Export(export::Export),
    /// Find what keeps the GPU from working, or explain a log, and say how to mend it
    Doctor(doctor::Doctor),
    /// Measure the speed of an operation
    Bench(bench::Bench),
    /// Show what each kernel takes of a GPU, and which the dispatch table picks
    Kernels(kernels::Kernels),
    /// Check every kernel against its reference on this device
    Selftest(selftest::Selftest),
    /// Find the fastest variants on this GPU, and write its dispatch table
    Autotune(autotune::Autotune),
    /// Print the script with which a shell completes commands and flags
    Completions(completions::Completions),
}

impl Command {
    pub fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::Train(command) => command.run(global),
            Self::Eval(command) => command.run(global),
            Self::Generate(command) => command.run(global),
            Self::Chat(command) => command.run(global),
            Self::Serve(command) => command.run(global),
            Self::Fit(command) => command.run(global),
            Self::FitTraining(command) => command.run(global),
            Self::Export(command) => command.run(global),
            Self::Doctor(command) => command.run(global),
            Self::Bench(command) => command.run(global),
            Self::Kernels(command) => command.run(global),
            Self::Selftest(command) => command.run(global),
            Self::Autotune(command) => command.run(global),
            Self::Completions(command) => command.run(global),
        }
    }
}
