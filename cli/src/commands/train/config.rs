//! `--config`: a TOML file whose keys are flags.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::error::ContextKind;
use clap::{Arg, ArgAction, Command};
use lanefuse_engine::formats::read_text;
use toml::{Table, Value};

const VERSION: i64 = 1;
/// A file's setting, and another flag for the same thing, which replaces it from the command line.
const OUTRANKED: [(&str, &str); 3] =
    [("max_steps", "num_train_epochs"), ("warmup_steps", "warmup_ratio"), ("warmup_ratio", "warmup_steps")];

/// The file's settings as arguments of `train`, which is given with its global flags. `is_given` says which of them,
/// by their ids, the command line has.
pub fn arguments(path: &Path, train: &Command, is_given: &dyn Fn(&str) -> bool) -> Result<Vec<OsString>> {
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
        let mut words = Vec::new();
        for (key, value) in &table {
            let (flag, arguments) = argument(key, value, train)?;
            let is_outranked = OUTRANKED.iter().any(|&(own, given)| flag.get_id() == own && is_given(given));
            if !is_given(flag.get_id().as_str()) && !is_outranked {
                words.extend(arguments.into_iter().map(OsString::from));
            }
        }
        Ok(words)
    };
    read().with_context(|| path.display().to_string())
}

/// The flag that `key` names, and the words that give it `value`.
fn argument<'a>(key: &str, value: &Value, train: &'a Command) -> Result<(&'a Arg, Vec<String>)> {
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
    let texts = |items: &[Value]| items.iter().map(scalar).collect::<Result<Vec<_>>>();
    let words = match value {
        Value::Boolean(true) if !needs_value => vec![format!("--{flag}")],
        Value::Boolean(false) if !needs_value => {
            Vec::from_iter(find(&format!("no-{flag}")).map(|_| format!("--no-{flag}")))
        }
        Value::Array(items) if matches!(known.get_action(), ArgAction::Append) && !items.is_empty() => {
            texts(items)?.iter().map(|text| format!("--{flag}={text}")).collect()
        }
        Value::Array(items) => vec![format!("--{flag}={}", texts(items)?.join(","))],
        _ => vec![format!("--{flag}={}", scalar(value)?)],
    };
    // Parsed alone, so that a wrong value's message names this file.
    if let Err(error) =
        train.clone().try_get_matches_from(["train"].into_iter().chain(words.iter().map(String::as_str)))
    {
        bail!("{}", error.to_string().trim_start_matches("error: ").split("\n\n").next().unwrap_or_default());
    }
    Ok((known, words))
}
