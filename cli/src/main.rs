//! The `lanefuse` command.

mod commands;
mod global;
mod log;
mod output;

use std::process::ExitCode;

use clap::Parser;

/// Fine-tunes and runs language models on AMD GPUs.
#[derive(Parser)]
#[command(name = "lanefuse", version)]
struct Arguments {
    #[command(subcommand)]
    command: commands::Command,
    #[command(flatten)]
    global: global::Global,
}

fn main() -> ExitCode {
    let Arguments { command, global } = Arguments::parse();
    log::to_standard_error();
    match command.run(&global) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
