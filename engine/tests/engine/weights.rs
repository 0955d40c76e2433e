//! Safetensors, written and read back.

use std::fs;
use std::path::Path;

use lanefuse::DType;
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::formats::{Floats, TensorSpec, Weights, write_model_weights, write_safetensors};
use serde_json::{Value, json};

use crate::fixtures::*;

/// Values that every type holds exactly.
fn values(tensor: usize, shape: &[usize]) -> Vec<f32> {
    (0..shape.iter().product()).map(|i: usize| ((i + tensor) % 64) as f32 - 31.5).collect()
}

fn write_weights(folder: &Path, dtype: DType, shard_bytes: usize) -> ModelFolder {
    let model = ModelFolder::open(folder).unwrap();
    let specs =
        Vec::from_iter(model.config().tensors().into_iter().map(|(name, shape)| TensorSpec { name, dtype, shape }));
    write_model_weights(folder, &specs, shard_bytes, |i| Ok(dtype.encode(&values(i, &specs[i].shape)))).unwrap();
    model
}

#[test]
fn every_type_comes_back_whole_or_sharded() {
    let folder = model_folder(json!({}));
    for (dtype, shard_bytes) in [(DType::F32, usize::MAX), (DType::BF16, 5000), (DType::F16, usize::MAX)] {
        let model = write_weights(folder.path(), dtype, shard_bytes);
        let weights = model.weights().unwrap();
        // The second pass reads pages that the first released.
        for _ in 0..2 {
            for (index, (name, shape)) in model.config().tensors().iter().enumerate() {
                let tensor = weights.get(name, shape).unwrap();
                assert_eq!((tensor.dtype(), tensor.to_f32()), (dtype, values(index, shape)));
            }
        }
    }
    let file = fs::read(folder.path().join("model-00001-of-00004.safetensors")).unwrap();
    let (_, header) = safetensors::SafeTensors::read_metadata(&file).unwrap();
    assert_eq!(header.metadata().as_ref().unwrap()["format"], "pt");
}

#[test]
fn damage_is_named() {
    let folder = model_folder(json!({}));
    let model = write_weights(folder.path(), DType::F32, usize::MAX);
    let configs = [
        (
            json!({"intermediate_size": 48}),
            "down_proj.weight\" has the shape [16, 32], but the config implies [16, 48]",
        ),
        (json!({"tie_word_embeddings": true}), "lm_head.weight is not the embedding"),
        (json!({"num_hidden_layers": 3}), "model.layers.2.input_layernorm.weight\" is missing"),
        (json!({"num_hidden_layers": 1}), "no place for the tensor \"model.layers.1."),
    ];
    for (changes, problem) in configs {
        write_json(folder.path().join("config.json"), &with(config(), changes));
        assert_refused(ModelFolder::open(folder.path()).unwrap().weights(), &[problem]);
    }

    let path = folder.path().join("model.safetensors");
    let file = fs::read(&path).unwrap();
    let damaged = [
        (file[..file.len() - 1].to_vec(), "\"lm_head.weight\" runs past the end"),
        (file[..100].to_vec(), "cut short"),
        (Vec::new(), "not a safetensors file"),
        ([&file[..20], b"\"\"", &file[22..]].concat(), "damaged header"),
        (b"version https://git-lfs.example/spec/v1".to_vec(), "git lfs pull"),
    ];
    for (bytes, problem) in damaged {
        fs::write(&path, bytes).unwrap();
        assert_refused(Weights::open(&path), &["model.safetensors", problem]);
    }

    write_weights(folder.path(), DType::F32, 1);
    fs::remove_file(folder.path().join("model-00002-of-00012.safetensors")).unwrap();
    assert_refused(model.weights(), &["model-00002-of-00012.safetensors is missing"]);
    write_json(folder.path().join("model.safetensors.index.json"), &json!({"weight_map": {"a": "../b"}}));
    assert_refused(model.weights(), &["not a file beside it"]);
}

#[test]
fn data_of_the_wrong_length_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let spec = TensorSpec { name: "w".into(), dtype: DType::F32, shape: vec![2] };
    assert_refused(write_safetensors(&folder.path().join("w"), &[spec], |_| Ok(vec![0; 4])), &["\"w\"", "takes 8"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn side_files_name_the_type_and_the_end_of_a_turn() {
    let folder = model_folder(json!({"chat_template": CHATML}));
    let output = folder.path().join("output");
    ModelFolder::open(folder.path()).unwrap().side_files(DType::BF16, None).unwrap().write(&output).unwrap();
    let read = |name| fs::read_to_string(output.join(name)).unwrap();
    let saved: Value = read("config.json").parse().unwrap();
    assert_eq!(saved, with(config(), json!({"dtype": "bfloat16", "torch_dtype": "bfloat16"})));
    assert_eq!(ModelFolder::open(&output).unwrap().eos_tokens().unwrap(), [259, 261]);
    assert_eq!(read("chat_template.jinja"), CHATML);
}
