//! A whole model folder, small enough to train in a test. The command's tests use this file too.

use std::fs;
use std::path::Path;

use lanefuse::DType;
use lanefuse::internal::Random;
use lanefuse_engine::files::{Adapter, LoraConfig, ModelFolder};
use lanefuse_engine::formats::{Floats, SHARD_BYTES, TensorSpec, write_model_weights, write_safetensors};
use serde_json::{Value, json};

/// A character's id is its ASCII code, and the template's three tokens follow.
pub const VOCABULARY: usize = 136;
const TEMPLATE: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}\
                        {% if add_generation_prompt %}<assistant>{% endif %}";

/// Writes all but the weights, of a Qwen3 whose config has `changes`.
pub fn write_shape(folder: &Path, changes: Value) {
    let mut config = json!({
        "model_type": "qwen3", "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16,
        "num_key_value_heads": 1, "intermediate_size": 64, "vocab_size": VOCABULARY, "tie_word_embeddings": false,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let characters: Value = (0..128u8).map(|code| (char::from(code).to_string(), code)).collect();
    let added = ["<user>", "<assistant>", "<end>"].iter().zip(128..).map(|(text, id)| {
        json!({"id": id, "content": text, "special": true, "normalized": false, "single_word": false,
               "lstrip": false, "rstrip": false})
    });
    let tokenizer = json!({
        "added_tokens": Value::from_iter(added), "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": characters, "merges": []},
    });
    let settings = json!({"eos_token": "<end>", "chat_template": TEMPLATE});
    fs::create_dir_all(folder).unwrap();
    for (name, value) in [("config.json", config), ("tokenizer.json", tokenizer), ("tokenizer_config.json", settings)] {
        fs::write(folder.join(name), value.to_string()).unwrap();
    }
}

/// Writes f32 weights, each of which `value` gives from its tensor's name and its index.
pub fn write_weights(folder: &Path, mut value: impl FnMut(&str, usize) -> f32) -> ModelFolder {
    let model = ModelFolder::open(folder).unwrap();
    let spec = |(name, shape)| TensorSpec { name, dtype: DType::F32, shape };
    let mut specs = Vec::from_iter(model.config().tensors().into_iter().map(spec));
    specs.sort_by(|a, b| a.name.cmp(&b.name));
    let data = |index: usize| {
        let TensorSpec { name, shape, .. } = &specs[index];
        Ok(DType::F32.encode(&Vec::from_iter((0..shape.iter().product()).map(|at| value(name, at)))))
    };
    write_model_weights(folder, &specs, SHARD_BYTES, data).unwrap();
    model
}

/// A model with random weights, which are the same on every machine.
pub fn write_model(folder: &Path, changes: Value, seed: u64) -> ModelFolder {
    write_shape(folder, changes);
    let mut random = Random::new(seed);
    write_weights(folder, |name, _| f32::from(name.contains("norm")) + (random.uniform() as f32 - 0.5) / 2.0)
}

/// Writes a peft adapter with random weights for the model in `base`, which is strong enough to change its replies.
pub fn write_adapter(folder: &Path, base: &ModelFolder, rank: usize, targets: &[&str], seed: u64) {
    let (config, mut specs) = (LoraConfig::new(rank, 8.0, 0.0, targets).unwrap(), Vec::new());
    for of in base.config().all_projections().filter(|of| config.rank_and_scale(&of.module).is_some()) {
        let shapes = Adapter::tensor_names(&of.module).into_iter().zip([[rank, of.inputs], [of.outputs, rank]]);
        specs.extend(shapes.map(|(name, shape)| TensorSpec { name, dtype: DType::F32, shape: shape.into() }));
    }
    fs::create_dir_all(folder).unwrap();
    config.write(folder, base.name()).unwrap();
    let mut random = Random::new(seed);
    let data = |index: usize| {
        let values = (0..specs[index].shape.iter().product::<usize>()).map(|_| (random.uniform() as f32 - 0.5) / 2.0);
        Ok(DType::F32.encode(&Vec::from_iter(values)))
    };
    write_safetensors(&folder.join(Adapter::WEIGHTS_FILE), &specs, data).unwrap();
}
