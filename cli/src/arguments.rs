//! The command line, and the flags that a recipe or llama-server's environment variables add to it.

use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches, CommandFactory, Parser};

use crate::commands::{Command, serve, train};
use crate::global::Global;

/// The flags that name one input. The last of several counts for most flags, but here that would drop an input unseen.
const SINGLE_INPUTS: [&str; 8] = [
    "model",
    "hf_file",
    "adapter",
    "model_draft",
    "config",
    "resume_from_checkpoint",
    "chat_template_file",
    "chat_template_kwargs",
];

/// Fine-tunes and runs language models on AMD GPUs.
#[derive(Parser)]
#[command(name = "lanefuse", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

impl Arguments {
    /// The command line outranks the other sources.
    pub fn gather() -> Result<Self> {
        let mut words = Vec::from_iter(std::env::args_os());
        let Some(at) = command_name(&words) else { return Ok(Self::parse_from(words)) };
        // Global flags may stand before the command's name. They move behind it, where the other sources' flags go too.
        words[1..=at].rotate_right(1);
        if let Some(flag) = words.iter().position(|word| word == "--train").filter(|_| words[1] == "fit") {
            words.remove(flag);
            words[1] = "fit-training".into();
        }
        let mut definition = Self::command();
        definition.build();
        let Some(command) = definition.find_subcommand(&words[1]) else { return Ok(Self::parse_from(words)) };
        let is_serving = ["serve", "fit"].contains(&command.get_name());
        serve::spell_out(&mut words[2..], command, is_serving)?;

        let Some(given) = every_occurrence(command, &words[1..]) else { return Ok(Self::parse_from(words)) };
        refuse_repeated_inputs(&given)?;
        let is_given =
            |id: &str| given.try_contains_id(id).is_ok() && given.value_source(id) == Some(ValueSource::CommandLine);
        let added = match given.try_get_one::<std::path::PathBuf>("config") {
            Ok(Some(path)) => train::config::arguments(path, command, &is_given)?,
            _ if is_serving && !is_given("list_devices") => serve::from_environment(command)?,
            _ => Vec::new(),
        };
        words.splice(2..2, added);
        Ok(Self::parse_from(words))
    }
}

/// Where it stands: it is the first word that is neither a global flag nor the value of one.
fn command_name(words: &[OsString]) -> Option<usize> {
    let is_name = |pair: &[OsString]| {
        !pair[1].as_encoded_bytes().starts_with(b"-") && pair[0] != "--device" && pair[0] != "--path"
    };
    words.windows(2).position(is_name).map(|before| before + 1)
}

/// What the command line says, with all values of each single input. `None` if it has a mistake, or asks for help.
fn every_occurrence(command: &clap::Command, words: &[OsString]) -> Option<ArgMatches> {
    // A built command cannot be changed.
    let whole = Arguments::command().mut_subcommand(command.get_name(), |command| {
        command.mut_args(|flag| match SINGLE_INPUTS.contains(&flag.get_id().as_str()) {
            true => flag.action(ArgAction::Append).required(false),
            false => flag,
        })
    });
    let words = [OsString::new()].into_iter().chain(words.iter().cloned());
    Some(whole.try_get_matches_from(words).ok()?.remove_subcommand()?.1)
}

fn refuse_repeated_inputs(given: &ArgMatches) -> Result<()> {
    for id in SINGLE_INPUTS {
        let mut values = given.try_get_raw(id).ok().flatten().into_iter().flatten();
        if let Some(first) = values.next()
            && let Some(second) = values.find(|value| *value != first)
        {
            bail!("--{} is given twice, as {first:?} and as {second:?}; give one of them", id.replace('_', "-"));
        }
    }
    Ok(())
}
