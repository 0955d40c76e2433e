//! A tiny tokenizer, small templates in the styles of the real ones, and helpers around them.

use std::fs;
use std::path::Path;

use lanefuse_engine::Result;
use lanefuse_engine::data::{DataFiles, Dataset};
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::text::Tokenizer;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const CHATML: &str = r"{% for m in messages %}
<|im_start|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}";

pub const LLAMA: &str = r"{{ bos_token }}{% for m in messages + [{'role': 'assistant'}] * (add_generation_prompt | int) -%}
{{ '<|start_header_id|>' ~ m.role ~ '<|end_header_id|>\n\n' }}
{%- if m.content is defined %}{{ m.content | trim }}<|eot_id|>{% endif %}
{% endfor %}";

/// Folds the system prompt into the first turn, and renames the assistant.
pub const GEMMA: &str = r"{% set system = messages | selectattr('role', 'eq', 'system') | list %}
{{ bos_token }}{% for m in messages if m.role != 'system' %}
<start_of_turn>{{ {'assistant': 'model'}.get(m.role, m.role) }}
{{ system[0].content ~ '\n\n' if loop.first and system else '' }}{{ m.content.strip() }}<end_of_turn>
{% endfor %}
{{ '<start_of_turn>model\n' if add_generation_prompt else '' }}";

/// Like Qwen3, writes a think block in the last turn only, even an empty one.
pub const THINKING: &str = r"{% for m in messages %}
<|im_start|>{{ m.role }}
{% if loop.last and m.role == 'assistant' %}
{{ '<think>\n' ~ m.get('reasoning_content', '') ~ '\n</think>\n\n' }}
{%- endif %}
{{ m.content }}<|im_end|>
{% endfor %}
{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}";

const ADDED_TOKENS: [&str; 12] = [
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
    "<start_of_turn>",
    "<end_of_turn>",
    "<think>",
    "</think>",
    "<|eom_id|>",
];

/// A Llama with 4 query heads and 2 KV heads of size 4.
pub fn config() -> Value {
    json!({
        "model_type": "llama", "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "intermediate_size": 32, "vocab_size": 288, "torch_dtype": "float32",
    })
}

/// `object` with the members of `changes`.
pub fn with(mut object: Value, changes: Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object
}

pub fn write_json(path: impl AsRef<Path>, value: &Value) {
    fs::write(path, value.to_string()).unwrap();
}

/// Byte-level BPE in which a byte's id is its value. Its merges make " R" and "ed".
fn tokenizer_json() -> Value {
    let mut unprintable = 256..;
    let symbols = (0..256).map(|byte| match byte {
        33..=126 | 161..=172 | 174.. => byte,
        _ => unprintable.next().unwrap(),
    });
    let symbols = symbols.map(|code| char::from_u32(code).unwrap().to_string());
    let vocab: Value = symbols.chain(["ĠR".into(), "ed".into()]).zip(0..).collect();
    let added = ADDED_TOKENS.iter().zip(258..).map(|(text, id)| {
        json!({"id": id, "content": text, "special": !text.contains("think"), "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    json!({
        "added_tokens": Value::from_iter(added), "pre_tokenizer": bytes, "post_processor": bytes, "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": ["Ġ R", "e d"]},
        // Left over from some earlier use, and to be ignored.
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
    })
}

/// A model folder without weights. `settings` go into `tokenizer_config.json`.
pub fn model_folder(settings: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    write_json(folder.path().join("config.json"), &config());
    write_json(folder.path().join("tokenizer.json"), &tokenizer_json());
    let tokens = json!({"bos_token": "<s>", "eos_token": {"content": "</s>"}});
    write_json(folder.path().join("tokenizer_config.json"), &with(tokens, settings));
    folder
}

pub fn tokenizer_with(settings: Value) -> Tokenizer {
    ModelFolder::open(model_folder(settings).path()).unwrap().tokenizer().unwrap()
}

pub fn tokenizer(template: &str) -> Tokenizer {
    tokenizer_with(json!({"chat_template": template}))
}

/// A row of `messages`, from pairs of role and content.
pub fn chat(turns: &[(&str, &str)]) -> Value {
    json!({"messages": Value::from_iter(turns.iter().map(|(role, content)| json!({"role": role, "content": content})))})
}

pub fn load_bytes(tokenizer: &Tokenizer, bytes: impl AsRef<[u8]>, max_length: usize) -> Result<Dataset> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("rows"), bytes).unwrap();
    Dataset::load(&DataFiles::find(&[folder.path().join("rows")], &[])?, tokenizer, max_length)
}

pub fn load(tokenizer: &Tokenizer, rows: &[Value]) -> Result<Dataset> {
    load_bytes(tokenizer, json!(rows).to_string(), 10_000)
}

/// The text of each labelled stretch of each row.
pub fn learnt(tokenizer: &Tokenizer, dataset: &Dataset) -> Vec<String> {
    let mut stretches = Vec::new();
    for example in &dataset.examples {
        let pairs = Vec::from_iter(example.tokens.iter().zip(&example.labelled));
        for run in pairs.chunk_by(|a, b| a.1 == b.1).filter(|run| *run[0].1) {
            stretches.push(tokenizer.decode(&Vec::from_iter(run.iter().map(|pair| *pair.0))).unwrap());
        }
    }
    stretches
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, parts: &[&str]) {
    let Err(error) = result else { panic!("expected an error that says {parts:?}") };
    let message = error.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} does not say all of {parts:?}");
}
