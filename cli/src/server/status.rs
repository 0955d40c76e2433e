//! What the server says about itself. None of it holds a request's text.

use lanefuse_engine::generate::Load;
use serde_json::{Value, json};

use super::{BUILD, Server};

pub fn models(server: &Server) -> Value {
    let Server { name, config, .. } = server;
    let parameters: usize = config.tensors().iter().map(|(_, shape)| shape.iter().product::<usize>()).sum();
    let meta = json!({
        "n_vocab": config.vocabulary, "n_ctx": server.budget.context(), "n_ctx_train": config.max_positions,
        "n_embd": config.hidden, "n_params": parameters,
    });
    let names = [name].into_iter().chain(server.adapters.names());
    let for_openai =
        |name| json!({"id": name, "object": "model", "created": server.started, "owned_by": "lanefuse", "meta": meta});
    let for_ollama = |name| json!({"name": name, "model": name, "type": "model", "capabilities": ["completion"]});
    json!({
        "object": "list",
        "data": Value::from_iter(names.clone().map(for_openai)),
        "models": Value::from_iter(names.map(for_ollama)),
    })
}

pub fn props(server: &Server) -> Value {
    let token = |name| server.tokenizer.decode(server.tokenizer.special_token(name).as_slice()).ok();
    let mut params = json!(server.sampling);
    params["n_predict"] = json!(server.n_predict);
    json!({
        "default_generation_settings": {"params": params, "n_ctx": server.budget.context()},
        "total_slots": server.budget.slots,
        "model_alias": server.name,
        "model_path": server.path,
        "modalities": {"vision": false, "audio": false},
        "endpoint_slots": true,
        "endpoint_metrics": true,
        "chat_template": server.template.as_ref().map_or("", |template| template.source()),
        "bos_token": token("bos_token"),
        "eos_token": token("eos_token"),
        "build_info": BUILD,
        "is_sleeping": false,
    })
}

pub fn slots(server: &Server) -> Value {
    let slots = server.load().slots.into_iter().enumerate().map(|(id, slot)| {
        let mut about = json!({
            "id": id, "n_ctx": server.budget.context(), "speculative": server.speculates,
            "is_processing": slot.request.is_some(), "n_past": slot.held,
        });
        if let Some((request, decoded)) = slot.request {
            about["id_task"] = json!(request.0);
            about["next_token"] = json!([{"has_next_token": true, "n_decoded": decoded}]);
        }
        about
    });
    slots.collect()
}

/// In Prometheus's text format, under llama-server's names. They have no labels.
pub fn metrics(server: &Server) -> String {
    let Load { slots, waiting, totals, passes, requests_in_passes, longest, prompt_cache_bytes, peak_bytes } =
        server.load();
    let busy = slots.iter().filter(|slot| slot.request.is_some()).count();
    let rate = |tokens: usize, seconds: f64| if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 };
    let (prompt_seconds, predicted_seconds) = (totals.prompt_time.as_secs_f64(), totals.predicted_time.as_secs_f64());
    let counters = [
        ("prompt_tokens_total", "Prompt tokens that were computed", totals.prompt as f64),
        ("prompt_seconds_total", "The time that they took", prompt_seconds),
        ("tokens_predicted_total", "Generated tokens", totals.predicted as f64),
        ("tokens_predicted_seconds_total", "The time that they took, summed over requests", predicted_seconds),
        ("n_decode_total", "Passes of the model", passes as f64),
        ("n_tokens_max", "The longest sequence", longest as f64),
    ];
    let gauges = [
        ("prompt_tokens_seconds", "Mean prompt tokens a second", rate(totals.prompt, prompt_seconds)),
        ("predicted_tokens_seconds", "Mean generated tokens a second", rate(totals.predicted, predicted_seconds)),
        ("requests_processing", "Requests in slots", busy as f64),
        ("requests_deferred", "Requests that wait for a slot", waiting as f64),
        ("n_busy_slots_per_decode", "Mean requests in a pass", requests_in_passes as f64 / passes.max(1) as f64),
        ("host_cache_bytes", "Conversations that wait in the host's memory", prompt_cache_bytes as f64),
        ("device_peak_bytes", "The most that has been taken of each device's memory, summed", peak_bytes as f64),
    ];
    let all = counters.iter().map(|metric| ("counter", metric)).chain(gauges.iter().map(|metric| ("gauge", metric)));
    all.map(|(kind, (name, help, value))| {
        format!("# HELP llamacpp:{name} {help}\n# TYPE llamacpp:{name} {kind}\nllamacpp:{name} {value}\n")
    })
    .collect()
}
