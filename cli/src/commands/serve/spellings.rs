//! llama-server's other ways to give a flag: short forms of several letters, underscores, and environment variables.

use std::env;
use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::{Arg, Command, ValueEnum};

use crate::global::Path;

/// Every command takes these. clap would read `-hf` as `-h -f`, and print its help.
const HUB_FORMS: &str =
    "-hf hf-repo, -hfr hf-repo, -hff hf-file, -hft hf-token, -hfd hf-repo-draft, -hfrd hf-repo-draft";

const SHORT_FORMS: &str = "-ag agent, -bs backend-sampling, -C cpu-mask, -cb cont-batching, -Cb cpu-mask-batch, \
    -Cbd cpu-mask-batch-draft, -Cd cpu-mask-draft, -cl cache-list, -cmoe cpu-moe, -cmoed cpu-moe-draft, \
    -cms checkpoint-min-step, -cpent checkpoint-every-n-tokens, -Cr cpu-range, -cram cache-ram, -Crb cpu-range-batch, \
    -Crd cpu-range-draft, -ctk cache-type-k, -ctkd cache-type-k-draft, -ctv cache-type-v, -ctvd cache-type-v-draft, \
    -ctxcp ctx-checkpoints, -dev device, -devd device-draft, -dr docker-repo, -dt defrag-thold, -e escape, \
    -fa flash-attn, -fit fit, -fitc fit-ctx, -fitt fit-target, -j json-schema, -jf json-schema-file, -kvo kv-offload, \
    -kvu kv-unified, -l logit-bias, -lcd lookup-cache-dynamic, -lcs lookup-cache-static, -lm load-mode, \
    -lv log-verbosity, -lzm lazy-mode, -md model-draft, -mg main-gpu, -mm mmproj, -mmdev mmproj-device, \
    -mmu mmproj-url, -mu model-url, -ncffn n-cpu-ffn, -ncmoe n-cpu-moe, -ncmoed n-cpu-moe-draft, -ngl n-gpu-layers, \
    -ngld n-gpu-layers-draft, -nkvo no-kv-offload, -no-ag no-agent, -no-kvu no-kv-unified, -nocb no-cont-batching, \
    -np parallel, -nr no-repack, -ot override-tensor, -otd override-tensor-draft, -r reverse-prompt, -rea reasoning, \
    -sm split-mode, -sp special, -sps slot-prompt-similarity, -tb threads-batch, -tbd threads-batch-draft, \
    -td threads-draft, -to timeout, -ts tensor-split, -ub ubatch-size, -v verbose, --usage help";

/// The variables that are not `LLAMA_ARG_` and then a flag's name, without that start.
const VARIABLES: &str = "BATCH batch-size, CHECKPOINT_MIN_SPACING_NT checkpoint-min-step, \
    CHECKPOINT_EVERY_NT checkpoint-every-n-tokens, CTX_SIZE_DRAFT ctx-size-draft, ENDPOINT_METRICS metrics, \
    ENDPOINT_PROPS props, ENDPOINT_SLOTS slots, N_PARALLEL parallel, ROPE_SCALING_TYPE rope-scaling, \
    SPEC_DRAFT_CACHE_TYPE_K cache-type-k-draft, SPEC_DRAFT_CACHE_TYPE_V cache-type-v-draft, \
    SPEC_DRAFT_HF_REPO hf-repo-draft, THINK reasoning-format, THINK_BUDGET reasoning-budget, \
    THINK_BUDGET_MESSAGE reasoning-budget-message, UBATCH ubatch-size";

const NO_FILES: &str = "the server has its own chat page, and serves no files";

fn look_up(table: &'static str, key: &str) -> Option<&'static str> {
    table.split(", ").filter_map(|entry| entry.split_once(' ')).find(|(known, _)| *known == key).map(|(_, flag)| flag)
}

fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    let has_name =
        |flag: &&Arg| flag.get_long() == Some(name) || flag.get_all_aliases().is_some_and(|all| all.contains(&name));
    command.get_arguments().find(has_name)
}

/// Turns such forms among the flags of `command` into long ones. clap would read `-ngl` as `-n gl`.
pub fn spell_out(words: &mut [OsString], command: &Command, is_serving: bool) -> Result<()> {
    if is_serving {
        refuse_static_path(words)?;
    }
    let mut is_text = false;
    for word in words {
        let given = word.to_string_lossy().into_owned();
        if std::mem::take(&mut is_text) {
            continue;
        }
        let dashed =
            given.strip_prefix("--").map(|name| name.replace('_', "-")).filter(|name| find(command, name).is_some());
        let of_server = look_up(SHORT_FORMS, &given).or(dashed.as_deref()).filter(|_| is_serving);
        match look_up(HUB_FORMS, &given).or(of_server) {
            Some(long) => *word = format!("--{long}").into(),
            None if given.len() > 2 && given.starts_with("-h") => bail!("there is no flag {given}; --help lists them"),
            None => {}
        }
        // Such a flag's value may start with a dash, as a prompt may.
        let is_called = |flag: &Arg| flag.get_short().is_some_and(|short| given == format!("-{short}"));
        let flag =
            dashed.and_then(|name| find(command, &name)).or(command.get_arguments().find(|flag| is_called(flag)));
        is_text = flag.is_some_and(Arg::is_allow_hyphen_values_set);
    }
    Ok(())
}

/// llama-server's `--path` names a folder of files to serve, and lanefuse's a kind of kernel.
fn refuse_static_path(words: &[OsString]) -> Result<()> {
    let apart = words.windows(2).filter(|pair| pair[0] == "--path").filter_map(|pair| pair[1].to_str());
    let joined = words.iter().filter_map(|word| word.to_str()?.strip_prefix("--path="));
    match apart.chain(joined).find(|value| Path::from_str(value, false).is_err()) {
        Some(value) => {
            bail!("--path {value} is not supported: {NO_FILES}. Here --path chooses the kernels: auto, mma or tile")
        }
        None => Ok(()),
    }
}

/// The flags that `LLAMA_API_KEY` and the variables `LLAMA_ARG_*` stand for.
pub fn from_environment(command: &Command) -> Result<Vec<OsString>> {
    let mut variables =
        Vec::from_iter(env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value))));
    // A negation comes last, so that it counts.
    variables.sort_by_key(|(name, _)| (name.starts_with("LLAMA_ARG_NO_"), name.clone()));
    let mut words = Vec::new();
    for (variable, value) in variables {
        let name = match variable.strip_prefix("LLAMA_ARG_") {
            Some("STATIC_PATH") if value.is_empty() => continue,
            Some("STATIC_PATH") => bail!("{variable} is not supported: {NO_FILES}"),
            Some(rest) => flag_name(rest),
            None if variable == "LLAMA_API_KEY" => "api-key".into(),
            None => continue,
        };
        let Some(flag) = find(command, &name) else {
            tracing::warn!("{variable} is ignored: llama-server has no such variable");
            continue;
        };
        if flag.get_num_args().is_some_and(|count| count.takes_values()) {
            tracing::info!("{variable} stands for --{name}");
            words.push([format!("--{name}=").into(), value].into_iter().collect());
            continue;
        }
        let switch = match value.to_str().unwrap_or_default() {
            // Whatever its value, such a variable turns a switch off.
            _ if name.strip_prefix("no-").is_some_and(|switch| switch != "host") => name,
            "1" | "true" | "on" | "enabled" => name,
            "0" | "false" | "off" | "disabled" => format!("no-{name}"),
            _ => bail!("{variable} is {value:?}, but must be 1, true, on, enabled, 0, false, off or disabled"),
        };
        if find(command, &switch).is_some() {
            tracing::info!("{variable} stands for --{switch}");
            words.push(format!("--{switch}").into());
        }
    }
    Ok(words)
}

fn flag_name(variable: &str) -> String {
    let (negation, rest) = variable.strip_prefix("NO_").map_or(("", variable), |rest| ("no-", rest));
    negation.to_string() + &look_up(VARIABLES, rest).map_or_else(|| rest.to_lowercase().replace('_', "-"), String::from)
}
