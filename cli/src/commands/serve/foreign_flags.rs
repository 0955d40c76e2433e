//! llama-server's flags that have no counterpart here, and its short forms of several letters.

use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use self::Takes::{Nothing, OptionalValue, Value};
use self::Verdict::{NoEffect, Refused, RefusedUnless};

const SHORT_FORMS: [(&str, &str); 32] = [
    ("-cb", "--cont-batching"),
    ("-cmoe", "--cpu-moe"),
    ("-cpent", "--checkpoint-every-n-tokens"),
    ("-cram", "--cache-ram"),
    ("-ctk", "--cache-type-k"),
    ("-ctkd", "--cache-type-k-draft"),
    ("-ctv", "--cache-type-v"),
    ("-ctvd", "--cache-type-v-draft"),
    ("-ctxcp", "--ctx-checkpoints"),
    ("-dev", "--device"),
    ("-dt", "--defrag-thold"),
    ("-fa", "--flash-attn"),
    ("-fit", "--fit"),
    ("-hf", "--hf-repo"),
    ("-kvo", "--kv-offload"),
    ("-kvu", "--kv-unified"),
    ("-lv", "--log-verbosity"),
    ("-md", "--model-draft"),
    ("-mg", "--main-gpu"),
    ("-ncmoe", "--n-cpu-moe"),
    ("-ngl", "--n-gpu-layers"),
    ("-ngld", "--n-gpu-layers-draft"),
    ("-nkvo", "--no-kv-offload"),
    ("-no-kvu", "--no-kv-unified"),
    ("-np", "--parallel"),
    ("-ot", "--override-tensor"),
    ("-rea", "--reasoning"),
    ("-sm", "--split-mode"),
    ("-tb", "--threads-batch"),
    ("-ts", "--tensor-split"),
    ("-ub", "--ubatch-size"),
    ("-v", "--verbose"),
];

/// A command line, with the long forms of `serve`'s flags. clap would read `-ngl` as `-n gl`.
pub fn spell_out(mut words: Vec<OsString>) -> Vec<OsString> {
    let is_name = |pair: &[OsString]| {
        !pair[1].as_encoded_bytes().starts_with(b"-") && pair[0] != "--device" && pair[0] != "--path"
    };
    let name = words.windows(2).position(is_name).map(|before| before + 1).filter(|&at| words[at] == "serve");
    for word in words.iter_mut().skip(name.unwrap_or(usize::MAX)) {
        if let Some((_, long)) = SHORT_FORMS.iter().find(|(short, _)| word == short) {
            *word = long.into();
        }
    }
    words
}

#[derive(Clone, Copy)]
enum Takes {
    Nothing,
    Value,
    OptionalValue,
}

#[derive(Clone, Copy)]
enum Verdict {
    /// It cannot change a result, for this reason.
    NoEffect(&'static str),
    /// It would, and is not built.
    Refused(&'static str),
    /// Only these values ask for what happens anyway.
    RefusedUnless(&'static [&'static str], &'static str),
}

const ONE_DEVICE: &str = "the whole model and its cache are on the one device that --device names";

const FLAGS: &[(&[&str], Takes, Verdict)] = &[
    (&["flash-attn"], OptionalValue, NoEffect("attention is always fused")),
    (&["jinja"], Nothing, NoEffect("chat templates are always Jinja")),
    (&["embd-normalize"], Value, NoEffect("there is no route for embeddings")),
    (&["cont-batching"], Nothing, NoEffect("batching is always continuous")),
    (&["metrics", "slots"], Nothing, NoEffect("the route is always there")),
    (&["no-webui", "no-ui"], Nothing, NoEffect("there is no web page")),
    (&["kv-offload"], Nothing, NoEffect(ONE_DEVICE)),
    (&["threads-batch", "threads-draft", "threads-http"], Value, NoEffect("--threads sets the only pool")),
    (&["log-verbosity", "verbosity"], Value, NoEffect("the log has one level")),
    (&["verbose"], Nothing, NoEffect("the log has one level")),
    (&["keep"], Value, NoEffect("a full context ends the reply, and is never shifted")),
    (&["no-context-shift"], Nothing, NoEffect("a full context is never shifted")),
    (&["cache-ram"], Value, NoEffect("idle slots stay in the device's cache")),
    (&["cache-idle-slots", "no-cache-idle-slots"], Nothing, NoEffect("idle slots stay in the device's cache")),
    (&["cache-reuse", "defrag-thold"], Value, NoEffect("the cache is paged, and reuses whole prefixes")),
    (
        &["ctx-checkpoints", "swa-checkpoints", "checkpoint-min-step", "checkpoint-every-n-tokens"],
        Value,
        NoEffect("the cache can go back to any token"),
    ),
    (&["swa-full"], Nothing, NoEffect("the cache can go back to any token")),
    (&["mmap", "no-mmap", "mlock"], Nothing, NoEffect("the weights are always copied to the device")),
    (&["warmup", "no-warmup"], Nothing, NoEffect("there is no warm-up")),
    (&["fit"], OptionalValue, NoEffect("no setting is changed to fit the memory")),
    (&["draft-p-min", "spec-draft-p-min"], Value, NoEffect("the number of guesses follows how many were right")),
    (&["cache-type-k-draft", "cache-type-v-draft"], Value, NoEffect("the draft's cache has the type to compute in")),
    (&["n-cpu-moe", "main-gpu"], Value, RefusedUnless(&["0"], ONE_DEVICE)),
    (&["split-mode"], Value, RefusedUnless(&["none"], ONE_DEVICE)),
    (&["override-tensor", "tensor-split"], Value, Refused(ONE_DEVICE)),
    (&["cpu-moe", "no-kv-offload"], Nothing, Refused(ONE_DEVICE)),
    (&["context-shift"], Nothing, Refused("a full context ends the reply; raise --ctx-size")),
    (&["reasoning-budget"], Value, RefusedUnless(&["-1"], "thoughts have no limit; --reasoning off asks for none")),
    (&["no-jinja"], Nothing, Refused("chat templates are always Jinja")),
    (&["chat-template"], Value, Refused("there are no built-in templates; use --chat-template-file")),
    (&["lora"], Value, Refused("--adapter takes a peft adapter's folder")),
    (&["hf-repo"], Value, Refused("download the file, and pass it as --model")),
    (&["mmproj"], Value, Refused("models take text only")),
    (&["embedding", "embeddings", "reranking"], Nothing, Refused("models only generate text")),
];

fn flags() -> impl Iterator<Item = (&'static str, Takes, Verdict)> {
    FLAGS.iter().flat_map(|&(names, takes, verdict)| names.iter().map(move |&name| (name, takes, verdict)))
}

/// Those that were given, with their values.
pub struct ForeignFlags(Vec<(&'static str, String, Verdict)>);

impl ForeignFlags {
    /// Refuses the first that would change a result, or says of each that it has no effect.
    pub fn check(&self) -> Result<()> {
        for (name, value, verdict) in &self.0 {
            match verdict {
                RefusedUnless(harmless, _) if harmless.contains(&value.as_str()) => {}
                Refused(why) => bail!("--{name} is not supported: {why}"),
                RefusedUnless(_, why) => bail!("--{name} {value} is not supported: {why}"),
                NoEffect(_) => {}
            }
        }
        for (name, _, NoEffect(why) | Refused(why) | RefusedUnless(_, why)) in &self.0 {
            tracing::info!("--{name} has no effect: {why}");
        }
        Ok(())
    }
}

impl FromArgMatches for ForeignFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = flags().filter_map(|(name, _, verdict)| Some((name, matches.get_one(name).cloned()?, verdict)));
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}

impl Args for ForeignFlags {
    fn augment_args(command: Command) -> Command {
        command.args(flags().map(|(name, takes, _)| {
            let flag = Arg::new(name).long(name).hide(true).action(ArgAction::Set).default_missing_value("");
            match takes {
                Nothing => flag.num_args(0),
                Value => flag.allow_negative_numbers(true),
                OptionalValue => flag.num_args(0..=1),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}
