//! The members of a request that other servers take, and that would change the reply but are not built.

use serde_json::{Value, json};

use crate::server::body::Body;
use crate::server::error::{ApiError, Result};

/// Refuses the first of them that is set. Clients send many with a value that is off.
pub fn refuse_unsupported(body: &Body, is_chat: bool) -> Result<()> {
    let of_openai = json!({
        "best_of": 1, "suffix": "", "functions": [], "function_call": "none", "audio": null,
        "modalities": ["text"], "web_search_options": null, "verbosity": "medium",
    });
    let of_llama_server = json!({
        "grammar": "", "mirostat": 0, "typical_p": 1, "dry_multiplier": 0, "xtc_probability": 0,
        "dynatemp_range": 0, "top_n_sigma": -1, "adaptive_target": -1, "min_keep": 0, "post_sampling_probs": false,
        "preserved_tokens": [], "grammar_triggers": [],
        "reasoning_budget_message": "", "image_data": [], "tfs_z": 1,
    });
    let of_vllm = json!({
        "min_tokens": 0, "stop_token_ids": [], "bad_words": [], "allowed_token_ids": null, "guided_json": null,
        "guided_regex": null, "guided_choice": null, "guided_grammar": null, "structured_outputs": null,
        "include_stop_str_in_output": false, "use_beam_search": false, "truncate_prompt_tokens": null,
        "chat_template": null, "documents": [], "top_a": 0, "skip_special_tokens": true,
        "add_special_tokens": !is_chat, "prompt_logprobs": null, "logprob_token_ids": [], "prompt_embeds": null,
        "logits_processors": [], "structural_tag": null, "guided_whitespace_pattern": null, "include_reasoning": true,
        "return_token_ids": false, "return_tokens_as_token_ids": false, "repetition_detection": null, "vllm_xargs": {},
    });
    [of_openai, of_llama_server, of_vllm].iter().try_for_each(|members| refuse_set(body, members))
}

/// For the Messages and Responses APIs: refuses all of those too, and the members that only chat completions read.
pub fn refuse_chat_only(body: &Body) -> Result<()> {
    let of_chat = json!({
        "n": 1, "n_cmpl": 1, "echo": false, "logprobs": false, "top_logprobs": 0, "n_probs": 0,
        "continue_final_message": null, "add_generation_prompt": true, "response_fields": [],
    });
    refuse_set(body, &of_chat)?;
    refuse_unsupported(body, true)
}

/// Refuses what other protocols call this one's members. Each of `members` is its own name, and then the others.
pub fn refuse_other_names(body: &Body, members: &[(&str, &[&str])]) -> Result<()> {
    for (own, others) in members {
        if let Some(other) = others.iter().find(|other| body.value(other).is_some()) {
            return Err(ApiError::invalid(format!("`{other}` is not a field of this API; use `{own}`")));
        }
    }
    Ok(())
}

/// Refuses the first of `members` that has another value in `body`. A name such as `text.verbosity` is a nested member's.
pub fn refuse_set(body: &Body, members: &Value) -> Result<()> {
    for (name, off) in members.as_object().into_iter().flatten() {
        let is_off = |value: &Value| match (name.as_str(), value.as_f64()) {
            ("top_n_sigma", Some(number)) => number <= 0.0,
            ("adaptive_target", Some(number)) => number < 0.0,
            // One token is always kept.
            ("min_keep", Some(number)) => number <= 1.0,
            ("function_call", _) => value == off || value == "auto",
            (_, Some(number)) => Some(number) == off.as_f64(),
            (_, None) => value == off,
        };
        let given = match name.split_once('.') {
            Some((outer, inner)) => body.value(outer).map(|outer| &outer[inner]).filter(|given| !given.is_null()),
            None => body.value(name),
        };
        if !given.is_none_or(is_off) {
            return Err(ApiError::invalid(format!("`{name}` is not supported; leave it out, or set it to {off}")));
        }
    }
    Ok(())
}
