//! llama-server's flags that have no counterpart here. Each is accepted with a line that says why, or refused by name.

use anyhow::{Result, bail};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use self::Takes::{Nothing, OptionalValue, TwoValues, Value};
use self::Verdict::{NoEffect, Refused, RefusedUnless};

#[derive(Clone, Copy)]
enum Takes {
    Nothing,
    Value,
    OptionalValue,
    TwoValues,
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

const BESIDE_ITS_LAYER: &str = "a layer's cache is always where the layer is";
const THREADS: &str = "--threads sets the only pool, whose threads the system places";
const ONE_LOG: &str = "the log has one level and one format";
const LOADING: &str = "experts on the host stay mapped, and all else is copied";
const PLAIN_PAGE: &str = "the chat page has no configuration, and connects to nothing but this server";
const NO_TOOLS: &str = "the server runs no tools of its own";
const TEXT_ONLY: &str = "models take text only";
const ONE_MODEL: &str = "the server has the one model that --model names";
const NO_SAMPLER: &str = "there is no such sampler";
const ORDER: &str = "the samplers have llama.cpp's default order";
const PER_REQUEST: &str = "a request can set this, but the server has no default for it";
const DRAFT_TOKENS: &str = "draft tokens never change a reply, and their number follows how many were accepted";
const NGRAMS: &str =
    "n-grams come from the context alone, and their lengths follow how many draft tokens were accepted";
const CORS: &str = "the origins that are allowed may use any method and header";

/// A row's flags have spaces between them. The list is that of llama.cpp f5e6915, and a few that earlier ones had.
const FLAGS: &[(&str, Takes, Verdict)] = &[
    // Computing
    ("flash-attn", OptionalValue, NoEffect("attention is always fused")),
    ("cont-batching no-cont-batching", Nothing, NoEffect("batching is always continuous")),
    ("warmup no-warmup", Nothing, NoEffect("there is no warm-up")),
    ("backend-sampling", Nothing, NoEffect("tokens are always drawn on the device")),
    (
        "threads-batch threads-http cpu-mask cpu-range cpu-strict prio poll numa cpu-mask-batch cpu-range-batch \
         cpu-strict-batch prio-batch poll-batch threads-draft threads-batch-draft cpu-mask-draft cpu-range-draft \
         cpu-strict-draft prio-draft poll-draft cpu-mask-batch-draft cpu-strict-batch-draft prio-batch-draft \
         poll-batch-draft spec-draft-threads spec-draft-threads-batch spec-draft-cpu-mask spec-draft-cpu-range \
         spec-draft-cpu-strict spec-draft-prio spec-draft-poll spec-draft-cpu-mask-batch spec-draft-cpu-strict-batch \
         spec-draft-prio-batch spec-draft-poll-batch",
        Value,
        NoEffect(THREADS),
    ),
    // Loading and placing
    ("mmap no-mmap mlock repack no-repack no-host op-offload no-op-offload", Nothing, NoEffect(LOADING)),
    ("load-mode lazy-mode moe-cache-mib moe-cache-cpu-share", Value, NoEffect(LOADING)),
    ("check-tensors", Nothing, NoEffect("a model's output is always checked for values that are not finite")),
    ("fit", OptionalValue, NoEffect("the split is chosen unless --n-gpu-layers or --n-cpu-moe sets it")),
    ("fit-target fit-ctx", Value, NoEffect("--memory caps what is taken, and the context is never cut to fit")),
    ("main-gpu", Value, RefusedUnless(&["0"], "--device chooses the GPUs")),
    ("rpc", Value, Refused("a model runs on the devices of one machine")),
    ("n-cpu-ffn", Value, RefusedUnless(&["0"], "only whole layers and routed experts can go to the CPU")),
    ("sleep-idle-seconds", Value, RefusedUnless(&["-1"], "the model stays loaded")),
    // The model
    ("model-url docker-repo", Value, Refused("--model takes a file, a folder or a hub id")),
    ("ple shard", Value, Refused("a split model's parts are found by their names")),
    ("cache-list", Nothing, Refused("downloads are in the cache of transformers")),
    ("override-kv", Value, Refused("a model's settings are as its file has them")),
    ("control-vector control-vector-scaled", Value, Refused("there are no control vectors")),
    ("control-vector-layer-range", TwoValues, Refused("there are no control vectors")),
    ("models-dir models-preset", Value, Refused(ONE_MODEL)),
    ("models-max models-memory-margin tags", Value, NoEffect(ONE_MODEL)),
    ("models-autoload no-models-autoload", Nothing, NoEffect(ONE_MODEL)),
    (
        "embd-gemma-default fim-qwen-1.5b-default fim-qwen-3b-default fim-qwen-7b-default fim-qwen-7b-spec \
         fim-qwen-14b-spec fim-qwen-30b-default gpt-oss-20b-default gpt-oss-120b-default vision-gemma-4b-default \
         vision-gemma-12b-default",
        Nothing,
        Refused(ONE_MODEL),
    ),
    // Other inputs and outputs than text
    ("mmproj mmproj-url media-path tts-lang tts-voice", Value, Refused(TEXT_ONLY)),
    (
        "mmproj-auto no-mmproj no-mmproj-auto mmproj-offload no-mmproj-offload media-allow-private-urls",
        Nothing,
        NoEffect(TEXT_ONLY),
    ),
    (
        "mmproj-device image-min-tokens image-max-tokens mtmd-batch-max-tokens video-fps video-timestamp-interval \
         video-ffmpeg-dir",
        Value,
        NoEffect(TEXT_ONLY),
    ),
    ("rerank reranking", Nothing, Refused("there is no route for reranking")),
    // The cache
    ("kv-offload", Nothing, NoEffect(BESIDE_ITS_LAYER)),
    ("no-kv-offload", Nothing, Refused(BESIDE_ITS_LAYER)),
    ("kv-unified-per-slot", Value, Refused("a slot may use the whole context, or with --no-kv-unified its part")),
    ("keep", Value, NoEffect("a full context ends the reply, and is never shifted")),
    ("no-context-shift", Nothing, NoEffect("a full context is never shifted")),
    ("context-shift", Nothing, Refused("a full context ends the reply; raise --ctx-size")),
    ("cache-idle-slots no-cache-idle-slots", Nothing, NoEffect("--cache-ram alone sets what moves to the host")),
    (
        "cache-reuse defrag-thold slot-prompt-similarity",
        Value,
        NoEffect("the cache is paged, and reuses whole prefixes"),
    ),
    ("cache-prompt", Nothing, NoEffect("prompts are cached unless a request says otherwise")),
    ("no-cache-prompt", Nothing, Refused(PER_REQUEST)),
    ("swa-full", Nothing, NoEffect("sliding layers go back by snapshots")),
    ("slot-save-path", Value, Refused("there is no route that saves a slot")),
    // Sampling
    ("samplers", Value, RefusedUnless(&["penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"], ORDER)),
    ("sampler-seq sampling-seq", Value, RefusedUnless(&["edskypmxt"], ORDER)),
    ("mirostat xtc-probability dry-multiplier dynatemp-range", Value, RefusedUnless(&["0"], NO_SAMPLER)),
    ("top-nsigma top-n-sigma", Value, RefusedUnless(&["-1", "0"], NO_SAMPLER)),
    ("adaptive-target", Value, RefusedUnless(&["-1"], NO_SAMPLER)),
    ("typical typical-p", Value, RefusedUnless(&["1"], NO_SAMPLER)),
    (
        "mirostat-lr mirostat-ent xtc-threshold dry-base dry-allowed-length dry-penalty-last-n dry-sequence-breaker \
         adaptive-decay dynatemp-exp",
        Value,
        NoEffect("the sampler that it belongs to is off"),
    ),
    ("ignore-eos", Nothing, Refused(PER_REQUEST)),
    ("logit-bias json-schema json-schema-file reverse-prompt", Value, Refused(PER_REQUEST)),
    ("grammar grammar-file", Value, Refused("there are no GBNF grammars; a request can give a JSON schema")),
    ("special", Nothing, Refused("control tokens are never shown")),
    ("escape no-escape", Nothing, NoEffect("no flag's value has escapes")),
    // Speculative decoding
    (
        "draft-p-min spec-draft-p-min draft-p-split spec-draft-p-split spec-draft-sampling spec-draft-n-ubatch \
         ctx-size-draft",
        Value,
        NoEffect(DRAFT_TOKENS),
    ),
    ("spec-draft-backend-sampling no-spec-draft-backend-sampling", Nothing, NoEffect(DRAFT_TOKENS)),
    (
        "cache-type-k-draft cache-type-v-draft spec-draft-type-k spec-draft-type-v",
        Value,
        NoEffect("the draft's cache has the type to compute in"),
    ),
    (
        "override-tensor-draft spec-draft-override-tensor n-cpu-moe-draft spec-draft-n-cpu-moe spec-draft-ncmoe \
         device-draft spec-draft-device",
        Value,
        Refused("only --n-gpu-layers-draft places the draft model"),
    ),
    ("cpu-moe-draft spec-draft-cpu-moe", Nothing, Refused("only --n-gpu-layers-draft places the draft model")),
    (
        "lookup-cache-static lookup-cache-dynamic spec-ngram-mod-n-min spec-ngram-mod-n-max spec-ngram-mod-n-match \
         spec-ngram-simple-size-n spec-ngram-simple-size-m spec-ngram-simple-min-hits spec-ngram-map-k-size-n \
         spec-ngram-map-k-size-m spec-ngram-map-k-min-hits spec-ngram-map-k4v-size-n spec-ngram-map-k4v-size-m \
         spec-ngram-map-k4v-min-hits spec-ngram-size-n spec-ngram-size-m spec-ngram-min-hits",
        Value,
        NoEffect(NGRAMS),
    ),
    ("spec-synth-len spec-synth-rates", Value, Refused("a draft token is accepted only if it is the model's own")),
    // Chat
    ("jinja", Nothing, NoEffect("chat templates are always Jinja")),
    ("no-jinja", Nothing, Refused("chat templates are always Jinja")),
    ("chat-template", Value, Refused("there are no built-in templates; use --chat-template-file")),
    ("reasoning-budget-message", Value, Refused("thoughts that reach their budget are ended without a message")),
    ("no-skip-chat-parsing prefill-assistant", Nothing, NoEffect("that is the default")),
    ("skip-chat-parsing", Nothing, Refused("calls are always parsed; --reasoning-format none leaves thoughts in")),
    ("no-prefill-assistant", Nothing, Refused(PER_REQUEST)),
    // HTTP
    ("metrics slots no-slots", Nothing, NoEffect("the route is always there, and holds no text of any request")),
    ("props", Nothing, Refused("no route changes the server's settings")),
    ("ssl-key-file ssl-cert-file", Value, Refused("there is no TLS; put a proxy in front")),
    ("api-prefix", Value, RefusedUnless(&["", "/"], "the routes have no prefix")),
    ("reuse-port", Nothing, Refused("a port has one server")),
    ("cors-methods cors-headers", Value, NoEffect(CORS)),
    ("cors-credentials no-cors-credentials", Nothing, NoEffect("the server uses no cookies")),
    ("no-ui-mcp-proxy no-webui-mcp-proxy", Nothing, NoEffect(PLAIN_PAGE)),
    ("ui-config webui-config ui-config-file webui-config-file", Value, NoEffect(PLAIN_PAGE)),
    ("ui-mcp-proxy webui-mcp-proxy ui-mcp-proxy-allow-private-urls connect", Nothing, Refused(PLAIN_PAGE)),
    ("connect-code", Value, Refused(PLAIN_PAGE)),
    ("tools tools-runtime mcp-servers-config mcp-servers-json", Value, Refused(NO_TOOLS)),
    ("agent", Nothing, Refused(NO_TOOLS)),
    ("no-agent allow-unauthenticated-tools", Nothing, NoEffect(NO_TOOLS)),
    // The log
    ("log-verbosity verbosity", Value, NoEffect(ONE_LOG)),
    ("log-colors", OptionalValue, NoEffect(ONE_LOG)),
    (
        "verbose log-verbose log-disable log-prefix no-log-prefix log-timestamps no-log-timestamps no-log-jsonl perf \
         no-perf",
        Nothing,
        NoEffect(ONE_LOG),
    ),
    ("log-jsonl", Nothing, Refused(ONE_LOG)),
    ("log-prompts-dir", Value, Refused("prompts are never logged")),
    ("completion-bash", Nothing, Refused("`lanefuse completions bash` prints the script")),
];

fn flags() -> impl Iterator<Item = (&'static str, Takes, Verdict)> {
    FLAGS.iter().flat_map(|&(names, takes, verdict)| names.split(' ').map(move |name| (name, takes, verdict)))
}

/// The flags that `name` negates, in each of their spellings. Of a flag and its negation, the later counts.
fn negated_by(name: &str) -> Vec<&'static str> {
    let plain = |name: &str| name.replace("webui", "ui");
    let Some(negated) = name.strip_prefix("no-").map(plain) else { return Vec::new() };
    flags().map(|(other, ..)| other).filter(|other| plain(other) == negated).collect()
}

/// As text, or as numbers, so that `0.0` is `0`.
fn is_same(first: &str, second: &str) -> bool {
    first == second || first.parse::<f64>().is_ok_and(|number| second.parse() == Ok(number))
}

/// Those that were given, with their values.
pub struct ForeignFlags(Vec<(&'static str, String, Verdict)>);

impl ForeignFlags {
    /// Refuses the first that would change a result.
    pub fn refuse_unsupported(&self) -> Result<()> {
        for (name, value, verdict) in &self.0 {
            match verdict {
                RefusedUnless(harmless, _) if harmless.iter().any(|harmless| is_same(harmless, value)) => {}
                Refused(why) => bail!("--{name} is not supported: {why}"),
                RefusedUnless(_, why) => bail!("--{name} {value} is not supported: {why}"),
                NoEffect(_) => {}
            }
        }
        Ok(())
    }

    /// Says of each that it has no effect.
    pub fn explain(&self) {
        for (name, _, NoEffect(why) | Refused(why) | RefusedUnless(_, why)) in &self.0 {
            tracing::info!("--{name} has no effect: {why}");
        }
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
            let flag = flag.overrides_with_all(negated_by(name));
            match takes {
                Nothing => flag.num_args(0),
                Value => flag.allow_negative_numbers(true),
                OptionalValue => flag.num_args(0..=1),
                TwoValues => flag.num_args(2),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}
