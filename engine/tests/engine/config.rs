//! `config.json`, and finding a model.

use approx::abs_diff_eq;
use lanefuse_engine::Result;
use lanefuse_engine::architecture::{AttentionShape, ModelConfig};
use lanefuse_engine::files::ModelFolder;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::*;

pub fn read(changes: Value) -> Result<ModelConfig> {
    let folder = TempDir::new().unwrap();
    write_json(folder.path().join("config.json"), &with(config(), changes));
    Ok(ModelFolder::open(folder.path())?.config().clone())
}

pub fn attention(config: &ModelConfig) -> &AttentionShape {
    config.attentions().next().unwrap()
}

#[test]
fn each_family_has_its_biases_and_norms() {
    let traits = |changes| {
        let c = read(changes).unwrap();
        let (a, dense) = (attention(&c), c.feed_forwards[0].dense().unwrap());
        (c.family.name, a.head_dim, [a.qkv_bias, a.output_bias, dense.bias, a.qk_norm], c.tensors().len())
    };
    assert_eq!(traits(json!({})), ("llama", 4, [false; 4], 21));
    let biased = json!({"attention_bias": true, "mlp_bias": true, "tie_word_embeddings": true});
    assert_eq!(traits(biased), ("llama", 4, [true, true, true, false], 34));
    let qwen2 = json!({"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": false});
    assert_eq!(traits(qwen2), ("qwen2", 4, [true, false, false, false], 27));
    assert_eq!(traits(json!({"model_type": "qwen3"})), ("qwen3", 128, [false, false, false, true], 25));
}

#[test]
fn rope_frequencies_in_both_spellings() {
    let llama3 = json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                        "original_max_position_embeddings": 1024});
    let cases = [
        (json!({"rope_type": "default"}), [1.0, 0.1, 0.01, 0.001]),
        (json!({"type": "linear", "factor": 2}), [0.5, 0.05, 0.005, 0.0005]),
        // The third makes 1.6297 turns in 1,024 positions, so 21% of it is kept and the rest is slowed.
        (llama3, [1.0, 0.1, 0.003_086_761, 0.000_125]),
    ];
    for (scaling, expected) in cases {
        let older = read(json!({"head_dim": 8, "rope_theta": 10_000, "rope_scaling": scaling})).unwrap();
        let newer = read(json!({"head_dim": 8, "rope_parameters": with(scaling, json!({"rope_theta": 1e4}))}));
        assert_eq!(older, newer.unwrap());
        assert_eq!(attention(&older).rope.frequencies().len(), 4);
        for (found, expected) in attention(&older).rope.frequencies().into_iter().zip(expected) {
            assert!(abs_diff_eq!(found / expected, 1.0, epsilon = 1e-6), "{found} is not {expected}");
        }
    }
    assert_eq!(attention(&read(json!({"rope_parameters": {"rope_theta": 5e5}})).unwrap()).rope.theta, 5e5);
}

#[test]
fn a_window_that_is_switched_on_covers_the_layers_that_transformers_gives_it() {
    let experts = json!({"model_type": "qwen3_moe", "num_experts": 2, "num_experts_per_tok": 1});
    for (changes, expected) in [
        (json!({"model_type": "qwen2", "max_window_layers": 1}), [None, Some(4096)]),
        (json!({"model_type": "qwen2", "max_window_layers": 0, "sliding_window": null}), [None, None]),
        (json!({"model_type": "qwen3"}), [None, None]),
        (json!({"model_type": "qwen3", "layer_types": ["sliding_attention", "full_attention"]}), [Some(4096), None]),
        (with(experts, json!({"sliding_window": 8, "max_window_layers": 1})), [Some(8), Some(8)]),
    ] {
        let config = read(with(changes.clone(), json!({"use_sliding_window": true}))).unwrap();
        assert_eq!(Vec::from_iter(config.attentions().map(|shape| shape.window)), expected, "{changes}");
    }
}

#[test]
fn what_is_unsupported_or_absurd_is_refused_by_name() {
    let cases = [
        (json!({"model_type": "mamba"}), "mamba"),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "LlamaForSequenceClassification"),
        (json!({"hidden_act": "gelu"}), "gelu"),
        (json!({"use_sliding_window": true, "max_window_layers": 1}), "use_sliding_window"),
        (json!({"layer_types": ["full_attention", "sliding_attention"]}), "sliding_attention"),
        (json!({"model_type": "phi3", "resid_pdrop": 0.1}), "resid_pdrop"),
        (json!({"attention_dropout": 0.1}), "attention_dropout"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 4}}), "dynamic"),
        (json!({"rope_scaling": {"type": "yarn", "factor": 0}}), "factor"),
        (json!({"rope_scaling": {"type": "yarn", "factor": 4, "beta_slow": 40}}), "beta_slow"),
        (json!({"model_type": "qwen2", "layer_types": ["full_attention", "sliding_attention"]}), "use_sliding_window"),
        (json!({"model_type": "qwen2", "use_sliding_window": true, "sliding_window": 0}), "sliding_window"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"quantization_config": {"bits": 4}}), "quantization_config"),
        (json!({"hidden_size": null}), "`hidden_size` is missing"),
        (json!({"hidden_size": "16"}), "hidden_size"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"num_hidden_layers": 1u64 << 40}), "num_hidden_layers"),
        (json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        (json!({"head_dim": 5}), "head_dim"),
        (json!({"rms_norm_eps": -1}), "rms_norm_eps"),
        (json!({"rope_theta": 0}), "rope_theta"),
    ];
    for (changes, name) in cases {
        assert_refused(read(changes), &["config.json", name]);
    }
}

#[test]
fn missing_parts_are_named() {
    let folder = TempDir::new().unwrap();
    assert_refused(ModelFolder::open(folder.path().join("absent")), &["absent", "no such folder"]);
    assert_refused(ModelFolder::open(folder.path()), &["no config.json"]);
    write_json(folder.path().join("config.json"), &with(config(), json!({"eos_token_id": 2})));
    assert_refused(
        ModelFolder::open(folder.path().join("config.json")),
        &["not a GGUF file", "folder that holds config.json"],
    );
    let model = ModelFolder::open(folder.path()).unwrap();
    assert!(!model.has_weights().unwrap());
    assert_refused(model.weights(), &["model.safetensors"]);
    assert_refused(model.tokenizer(), &["tokenizer.json is missing"]);
    assert_eq!(model.eos_tokens().unwrap(), [2]);
    write_json(folder.path().join("generation_config.json"), &json!({"eos_token_id": [5, 3]}));
    assert_eq!(model.eos_tokens().unwrap(), [5, 3]);
}
