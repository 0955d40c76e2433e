//! The `lanefuse` command.

mod arguments;
mod child;
mod commands;
mod data;
mod global;
mod gpus;
mod interrupt;
mod log;
mod output;
mod sampling;
mod server;
mod size;
mod threads;
mod values;
#[cfg(windows)]
mod windows;

use std::process::ExitCode;

use lanefuse_engine::Setting;

use crate::arguments::Arguments;
use crate::interrupt::Interrupted;

fn main() -> ExitCode {
    #[cfg(windows)]
    windows::prepare_process();
    log::to_standard_error();
    Setting::spell_with(|name| format!("--{}", name.replace('_', "-")));
    match Arguments::gather().and_then(|Arguments { command, global }| command.run(&global)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<Interrupted>() => {
            tracing::info!("{error}");
            interrupt::EXIT_CODE.into()
        }
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
