//! Models read from GGUF files, which are exported ones or those after some change.

mod damage;
mod experts;
mod families;
mod gemma4;
pub mod quantised;
mod split;
mod tokenizers;

use std::fs;
use std::path::Path;

use lanefuse_engine::Result;
use lanefuse_engine::export::export;
use lanefuse_engine::files::ModelFolder;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::config::attention;
use crate::export::{Gguf, exported, numbered_model};
use crate::fixtures::*;

fn put_number(out: &mut Vec<u8>, number: usize, bytes: usize) {
    out.extend(&number.to_le_bytes()[..bytes]);
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    put_number(out, text.len(), 8);
    out.extend(text.as_bytes());
}

fn kind(value: &Value) -> usize {
    match value {
        Value::Number(number) if number.is_u64() => 4,
        Value::Number(_) => 6,
        Value::Bool(_) => 7,
        Value::String(_) => 8,
        _ => 9,
    }
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Number(number) if number.is_u64() => put_number(out, number.as_u64().unwrap() as usize, 4),
        Value::Number(number) => out.extend((number.as_f64().unwrap() as f32).to_le_bytes()),
        Value::Bool(flag) => out.push(u8::from(*flag)),
        Value::String(text) => put_string(out, text),
        _ => {
            let items = value.as_array().unwrap();
            put_number(out, items.first().map_or(8, kind), 4);
            put_number(out, items.len(), 8);
            items.iter().for_each(|item| put_value(out, item));
        }
    }
}

impl Gguf {
    fn tiny() -> Self {
        exported(&numbered_model(json!({}), 1.0), None, "f32").unwrap()
    }

    /// A key that is changed to null is left out.
    fn with(&self, changes: Value) -> Self {
        let mut metadata = with(self.metadata.clone(), changes);
        metadata.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        Self { metadata, ..self.clone() }
    }

    fn header(&self) -> Vec<u8> {
        let (mut out, metadata) = (b"GGUF\x03\0\0\0".to_vec(), self.metadata.as_object().unwrap());
        put_number(&mut out, self.tensors.len(), 8);
        put_number(&mut out, metadata.len(), 8);
        for (key, value) in metadata {
            put_string(&mut out, key);
            put_number(&mut out, kind(value), 4);
            put_value(&mut out, value);
        }
        let mut tensors = Vec::from_iter(&self.tensors);
        tensors.sort();
        for (name, (sizes, kind, offset)) in tensors {
            put_string(&mut out, name);
            put_number(&mut out, sizes.len(), 4);
            sizes.iter().for_each(|&size| put_number(&mut out, size, 8));
            put_number(&mut out, *kind, 4);
            put_number(&mut out, *offset, 8);
        }
        out
    }

    fn bytes(&self) -> Vec<u8> {
        let mut out = self.header();
        out.resize(out.len().next_multiple_of(32), 0);
        [out, self.data.clone()].concat()
    }

    pub fn open(&self) -> Result<ModelFolder> {
        open_bytes(&self.bytes())
    }
}

fn open_bytes(bytes: &[u8]) -> Result<ModelFolder> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("tiny.gguf"), bytes).unwrap();
    ModelFolder::open(folder.path().join("tiny.gguf"))
}

#[track_caller]
fn assert_same_weights(file: &ModelFolder, folder: &ModelFolder) {
    assert_eq!(file.config().tensors(), folder.config().tensors());
    let [found, expected] = [file, folder].map(|model| model.weights().unwrap());
    for (name, shape) in folder.config().tensors() {
        assert_eq!(found.get(&name, &shape).unwrap().to_f32(), expected.get(&name, &shape).unwrap().to_f32(), "{name}");
    }
}

#[test]
fn an_exported_model_reads_back_as_it_was() {
    let llama3 = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
                        "original_max_position_embeddings": 64});
    for changes in [
        json!({"head_dim": 8, "attention_bias": true, "mlp_bias": true, "rope_scaling": llama3, "rope_theta": 500}),
        json!({"model_type": "qwen2", "tie_word_embeddings": true, "rope_scaling": {"type": "linear", "factor": 4}}),
        json!({"model_type": "qwen3", "head_dim": 8, "rms_norm_eps": 0.01}),
    ] {
        let folder = numbered_model(changes, 1.0);
        let original = ModelFolder::open(folder.path()).unwrap();
        for file_type in ["f32", "f16"] {
            let file = exported(&folder, None, file_type).unwrap().open().unwrap();
            assert_same_weights(&file, &original);
            let [found, expected] = [&file, &original].map(ModelFolder::config);
            assert_eq!((found.family, found.norm_eps), (expected.family, expected.norm_eps));
            assert_eq!(found.max_positions, expected.max_positions);
            let mut pairs = attention(found).rope.frequencies().into_iter().zip(attention(expected).rope.frequencies());
            assert!(pairs.all(|(found, expected)| (found / expected - 1.0).abs() < 1e-6));
        }
    }
}

#[test]
fn a_split_file_is_one_model() {
    let (whole, folder) = (Gguf::tiny(), TempDir::new().unwrap());
    let path = |number: usize| folder.path().join(format!("a model-{number:05}-of-00003.gguf"));
    // The first part has no tensors, and the others no metadata of the model.
    for index in 0..3 {
        let mut part = whole.clone();
        part.tensors.retain(|name, _| index == 1 + usize::from(name.starts_with("blk.1")));
        if index > 0 {
            part.metadata = json!({});
        }
        fs::write(path(index + 1), part.with(json!({"split.no": index, "split.count": 3})).bytes()).unwrap();
    }
    assert_same_weights(&ModelFolder::open(path(1)).unwrap(), &whole.open().unwrap());

    assert_refused(ModelFolder::open(path(2)), &["later part", "-00001-of-00003.gguf"]);
    assert_refused(open_bytes(&fs::read(path(1)).unwrap()), &["tiny.gguf", "name must end in"]);
    fs::copy(path(2), path(3)).unwrap();
    assert_refused(ModelFolder::open(path(1)), &["00003-of-00003.gguf: is not the part"]);
    fs::remove_file(path(3)).unwrap();
    assert_refused(ModelFolder::open(path(1)), &["00003-of-00003.gguf is missing"]);
    assert_refused(ModelFolder::open(folder.path()), &["pass the GGUF file"]);
}

#[test]
fn a_header_is_enough_for_a_plan_but_not_for_weights() {
    let (file, folder) = (Gguf::tiny(), TempDir::new().unwrap());
    let path = folder.path().join("header.gguf");
    fs::write(&path, file.header()).unwrap();
    let model = ModelFolder::open_header(&path).unwrap();
    assert_eq!(model.config(), file.open().unwrap().config());
    assert_refused(model.weights(), &["header.gguf", "past the end"]);
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let file = Gguf::tiny();
    for (key, value, part) in [
        ("general.architecture", json!("mamba"), "\"mamba\""),
        ("general.type", json!("adapter"), "\"adapter\""),
        ("prism.hadamard.version", json!(1), "prism.hadamard.version"),
        ("llama.rope.scaling.alpha", json!(1000), "llama.rope.scaling.alpha"),
        ("llama.expert_count", json!(8), "llama.expert_count"),
        ("llama.rope.scaling.type", json!("dynamic"), "\"dynamic\""),
        ("llama.rope.dimension_count", json!(2), "llama.rope.dimension_count"),
        ("llama.attention.causal", json!(false), "causal"),
        ("llama.attention.head_count_kv", json!([2, 4, 4]), "3 values"),
        ("llama.attention.key_length", json!([4, 8]), "several values"),
    ] {
        assert_refused(file.with(json!({key: value})).open(), &["tiny.gguf", part]);
    }
    assert_eq!(
        attention(file.with(json!({"llama.attention.head_count_kv": [2, 2]})).open().unwrap().config()).kv_heads,
        2
    );
    let again = export(&file.open().unwrap(), None, Path::new("unused.gguf"), "f16".parse().unwrap());
    assert_refused(again, &["GGUF file already"]);
    assert_refused(ModelFolder::open("models/absent.gguf"), &["no such file"]);
}

#[test]
fn a_file_in_ollamas_layout_is_named_as_such() {
    let mut file = Gguf::tiny();
    let entry = file.tensors.remove("output.weight").unwrap();
    file.tensors.insert("v.blk.0.attn_q.weight".into(), entry);
    let message = file.open().err().unwrap().to_string();
    assert!(message.contains("Ollama") && message.contains("v.blk.0") && !message.contains("again"), "{message}");
}

#[test]
fn an_adapter_names_the_model_that_a_file_was_made_from() {
    let url = |id: &str| format!("https://huggingface.co/{id}");
    let name = |changes| Gguf::tiny().with(changes).open().unwrap().peft_name().to_string();
    assert_eq!(name(json!({"general.base_model.0.repo_url": url("a/B-1.5"), "general.name": "b 1.5"})), "a/B-1.5");
    assert_eq!(
        name(json!({"general.base_model.0.repo_url": url("a/b"), "general.source.repo_url": url("a/c")})),
        "a/c"
    );
    // These name the model that was fine-tuned into the file's.
    for changes in [
        json!({"general.base_model.0.repo_url": url("a/B-Base"), "general.name": "B"}),
        json!({"general.base_model.0.repo_url": url("a/B"), "general.finetune": "Instruct"}),
        json!({"general.base_model.0.repo_url": url("a/B"), "general.name": "Nano"}),
    ] {
        assert!(name(changes).ends_with("tiny.gguf"));
    }
}
