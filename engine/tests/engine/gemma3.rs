//! Gemma 3's files as its releases have them. `ci/peers` compares its numbers with transformers' and llama.cpp's.

use std::fs;

use approx::assert_relative_eq;
use lanefuse_engine::architecture::{FileType, ModelConfig, RopeScaling};
use lanefuse_engine::export::export_random;
use lanefuse_engine::files::ModelFolder;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{assert_refused, with};
use crate::tiny_model::write_model;

fn read(config: Value) -> lanefuse_engine::Result<ModelConfig> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    ModelConfig::read(&folder.path().join("config.json"))
}

fn tiny() -> Value {
    json!({"model_type": "gemma3_text", "sliding_window": 4, "sliding_window_pattern": 2, "query_pre_attn_scalar": 16})
}

#[test]
fn the_4b_gets_the_rest_of_its_shape_from_the_defaults() {
    let text = json!({
        "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024,
    });
    let config = read(json!({"model_type": "gemma3", "text_config": text})).unwrap();
    let parameters: usize = config.tensors().iter().map(|(_, shape)| shape.iter().product::<usize>()).sum();
    assert_eq!(parameters, 3_880_263_168);
    for (layer, shape) in config.attentions().enumerate() {
        let expected = match layer % 6 {
            5 => (None, 1e6, RopeScaling::Linear { factor: 8.0 }),
            _ => (Some(1024), 1e4, RopeScaling::None),
        };
        assert_eq!((shape.window, shape.rope.theta, shape.rope.scaling), expected);
        assert_relative_eq!(shape.scale, 1.0 / 16.0);
    }
}

#[test]
fn what_is_not_built_is_refused_by_name() {
    for (key, value) in [
        ("use_bidirectional_attention", json!(true)),
        ("attn_logit_softcapping", json!(50.0)),
        ("hidden_activation", json!("relu")),
    ] {
        assert_refused(read(with(tiny(), json!({key: value}))), &[key]);
    }
}

#[test]
fn an_export_has_the_same_layers_or_is_refused() {
    let folder = TempDir::new().unwrap();
    let (path, file) = (folder.path().join("model"), folder.path().join("model.gguf"));
    let model = write_model(&path, with(tiny(), json!({"rope_local_base_freq": 500.0})), 1);
    fs::remove_file(path.join("tokenizer.json")).unwrap();
    export_random(&model, &file, FileType::F32).unwrap();
    assert_eq!(ModelFolder::open(&file).unwrap().config().mixers, model.config().mixers);

    let model = write_model(&path, with(tiny(), json!({"query_pre_attn_scalar": 20})), 1);
    fs::remove_file(path.join("tokenizer.json")).unwrap();
    assert_refused(export_random(&model, &file, FileType::F32), &["query_pre_attn_scalar"]);
}
