//! `--config`: a TOML file whose keys are flags.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::Command;
use clap::error::ContextKind;
use lanefuse_engine::formats::read_text;
use toml::{Table, Value};

const VERSION: i64 = 1;

/// The file's settings as arguments of `train`, which is given with its global flags.
pub fn arguments(path: &Path, train: &Command) -> Result<Vec<OsString>> {
    let text = read_text(path)?;
    let read = || {
        let mut table: Table = text.parse()?;
        let version = table.remove("version").unwrap_or(VERSION.into());
        ensure!(version.is_integer(), "`version` is {version}, but must be a number without quotes");
        ensure!(version == VERSION.into(), "it has format version {version}, and this release reads version {VERSION}");
        ensure!(!table.is_empty(), "it holds no settings");
        let mut flags: Vec<_> = table.keys().map(|key| key.replace('_', "-")).collect();
        flags.sort_unstable();
        if let Some([flag, _]) = flags.array_windows().find(|[first, second]| first == second) {
            bail!("`{flag}` is there twice, with dashes and with underscores");
        }
        // Steps outrank epochs, but not the command line's.
        if std::env::args_os().any(|word| word.to_string_lossy().split('=').next() == Some("--num-train-epochs")) {
            table.retain(|key, _| key.replace('_', "-") != "max-steps");
        }
        table.iter().filter_map(|(key, value)| argument(key, value, train).transpose()).collect::<Result<_>>()
    };
    read().with_context(|| path.display().to_string())
}

fn argument(key: &str, value: &Value, train: &Command) -> Result<Option<OsString>> {
    let flag = key.replace('_', "-");
    let find = |flag: &str| train.get_arguments().find(|argument| argument.get_long() == Some(flag));
    let Some(known) = find(&flag).filter(|_| !["config", "help"].contains(&&*flag)) else {
        let unknown = train.clone().try_get_matches_from(["train", &format!("--{flag}")]).err();
        if let Some(similar) = unknown.as_ref().and_then(|error| error.get(ContextKind::SuggestedArg)) {
            bail!("`{key}` is not a setting; did you mean `{}`?", similar.to_string().trim_start_matches('-'));
        }
        bail!("`{key}` is not a setting; `lanefuse train --help` lists them");
    };
    let scalar = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(_) | Value::Float(_) => Ok(value.to_string()),
        _ => bail!("`{key}` cannot be {value}"),
    };
    let needs_value = known.get_num_args().is_some_and(|count| count.min_values() > 0);
    let text = match value {
        Value::Boolean(true) if !needs_value => format!("--{flag}"),
        Value::Boolean(false) if !needs_value => {
            return Ok(find(&format!("no-{flag}")).map(|_| format!("--no-{flag}").into()));
        }
        Value::Array(items) => format!("--{flag}={}", items.iter().map(scalar).collect::<Result<Vec<_>>>()?.join(",")),
        _ => format!("--{flag}={}", scalar(value)?),
    };
    // Parsed alone, so that a wrong value's message names this file.
    if let Err(error) = train.clone().try_get_matches_from(["train", &text]) {
        bail!("{}", error.to_string().trim_start_matches("error: ").split("\n\n").next().unwrap_or_default());
    }
    Ok(Some(text.into()))
}
