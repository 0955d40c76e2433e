//! The families whose layers differ from a Llama's, as transformers saves them.

use std::fs;
use std::path::Path;

use lanefuse::{DType, QuantType};
use lanefuse_engine::architecture::ModelConfig;
use lanefuse_engine::files::{Adapter, LoraConfig, ModelFolder};
use lanefuse_engine::formats::{Floats, TensorSpec, write_model_weights, write_safetensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::config::read;
use crate::fixtures::*;

/// Changes to [`config`]: a sliding layer and a global one.
pub fn gemma4() -> Value {
    json!({
        "model_type": "gemma4_unified_text", "head_dim": 4, "global_head_dim": 16, "attention_k_eq_v": true,
        "num_global_key_value_heads": 1, "sliding_window": 5, "final_logit_softcapping": 7.0,
    })
}

pub fn qwen3moe() -> Value {
    json!({
        "model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8,
        "norm_topk_prob": true,
    })
}

/// A delta net of 2 key heads and 4 value heads, and then attention.
pub fn qwen35() -> Value {
    json!({
        "model_type": "qwen3_5_text", "head_dim": 8, "full_attention_interval": 2, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 2, "linear_value_head_dim": 2,
    })
}

pub fn qwen35moe() -> Value {
    with(with(qwen35(), qwen3moe()), json!({"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 24}))
}

fn real_shape(name: &str) -> ModelConfig {
    ModelConfig::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../ci/shapes").join(name).join("config.json"))
        .unwrap()
}

fn parameters(config: &ModelConfig) -> usize {
    config.tensors().iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
}

/// Each tensor holds its index.
fn save(folder: &Path, tensors: Vec<(String, Vec<usize>)>) {
    let specs = Vec::from_iter(tensors.into_iter().map(|(name, shape)| TensorSpec { name, dtype: DType::F32, shape }));
    write_model_weights(folder, &specs, 2000, |at| Ok(DType::F32.encode(&vec![at as f32; specs[at].bytes() / 4])))
        .unwrap();
}

#[test]
fn the_real_shapes_have_the_sizes_that_transformers_counts() {
    let (gemma, qwen) = (real_shape("gemma-4-12b"), real_shape("qwen3.5-35b-a3b"));
    assert_eq!([&gemma, &qwen].map(parameters), [11_907_350_320, 34_660_610_688]);

    assert_eq!(parameters(&real_shape("gemma-4-26b-a4b")), 25_233_141_790);

    let global = gemma.mixers[5].attention().unwrap();
    assert_eq!(gemma.attentions().filter(|shape| *shape == global).count(), 8);
    assert_eq!((global.head_dim, global.kv_heads, global.window, global.keys_are_values), (512, 1, None, true));
    let frequencies = global.rope.frequencies();
    assert_eq!((frequencies.len(), frequencies.iter().position(|&frequency| frequency == 0.0)), (256, Some(64)));
    assert_eq!(Vec::from_iter(qwen.attentions().map(|shape| shape.rope.frequencies().len())), [32; 10]);

    let unread = 40 * (256 - 8) * 3 * 512 * 2048 + (248_320 - 1) * 2048;
    assert_eq!(qwen.weight_bytes_per_token(DType::BF16), 2 * (parameters(&qwen) - unread));
    let quantised = qwen.in_quant_type(QuantType::IQ4_NL).quantised;
    let kinds = ["experts.down_proj", "gate.weight"].map(|name| quantised.get(&format!("model.layers.0.mlp.{name}")));
    assert_eq!(kinds, [Some(&QuantType::IQ4_NL), None]);
}

#[test]
fn both_spellings_of_a_setting_give_one_model() {
    let listed = json!({"per_layer_config": {"01": {"head_dim": 16, "num_key_value_heads": 1}}, "global_head_dim": 2,
                        "layer_types": ["sliding_attention", "sliding_attention"]});
    let plain = json!({"model_type": "gemma4_text", "hidden_size_per_layer_input": 0});
    let kinds = json!({"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 9,
                       "rope_parameters": {"mrope_section": [1, 0, 0], "mrope_interleaved": true}});
    let renamed = json!({"num_experts": 64, "num_local_experts": 3});
    for (base, changes) in [(gemma4(), listed), (gemma4(), plain), (qwen35(), kinds), (qwen3moe(), renamed)] {
        assert_eq!(read(with(base.clone(), changes)).unwrap(), read(base).unwrap());
    }
    for (changes, expected) in
        [(json!({"mlp_only_layers": [1]}), [true, false]), (json!({"decoder_sparse_step": 2}), [false, true])]
    {
        let config = read(with(qwen3moe(), changes)).unwrap();
        assert_eq!([0, 1].map(|layer| config.feed_forwards[layer].experts().is_some()), expected);
    }
}

#[test]
fn what_is_not_built_is_refused_by_name() {
    for (base, key, value) in [
        (gemma4(), "hidden_size_per_layer_input", json!(256)),
        (gemma4(), "num_kv_shared_layers", json!(1)),
        (gemma4(), "enable_moe_block", json!(true)),
        (gemma4(), "use_bidirectional_attention", json!("all")),
        (gemma4(), "hidden_activation", json!("gelu")),
        (gemma4(), "per_layer_config", json!({"0": {"intermediate_size": 8}})),
        (gemma4(), "rope_parameters", json!({"rope_theta": 1e4})),
        (gemma4(), "final_logit_softcapping", json!(0)),
        (gemma4(), "layer_types", json!(["full_attention"])),
        (qwen3moe(), "num_experts_per_tok", json!(4)),
        (qwen3moe(), "decoder_sparse_step", json!(0)),
        (qwen35(), "layer_types", json!(["linear_attention", "sliding_attention"])),
        (qwen35(), "linear_num_value_heads", json!(3)),
        (qwen35(), "partial_rotary_factor", json!(0.4)),
        (qwen35moe(), "per_layer_config", json!({"0": {"num_experts": 2}})),
    ] {
        assert_refused(read(with(base, json!({key: value}))), &["config.json", key]);
    }
    assert_refused(read(with(gemma4(), json!({"model_type": "gemma4_text"}))), &["vocab_size_per_layer_input"]);
    assert_refused(read(json!({"model_type": "qwen3_5"})), &["`text_config` is missing"]);
}

#[test]
fn of_a_multimodal_checkpoint_the_text_model_is_loaded_and_saved() {
    let (folder, saved) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let text = with(with(config(), qwen35()), json!({"eos_token_id": 7, "mtp_num_hidden_layers": 1}));
    let whole = json!({"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"],
                       "text_config": text, "tie_word_embeddings": true});
    write_json(folder.path().join("config.json"), &whole);
    let model = ModelFolder::open(folder.path()).unwrap();
    let tensors = model.config().tensors().into_iter();
    let nested = tensors.map(|(name, shape)| (name.replacen("model.", "model.language_model.", 1), shape));
    let others = ["model.visual.norm.weight", "mtp.layers.0.norm.weight"].map(|name| (name.into(), vec![3]));
    save(folder.path(), nested.chain(others).collect());
    let weights = model.weights().unwrap();
    assert_eq!(weights.names().count(), model.config().tensors().len());
    assert_eq!(weights.get("model.layers.0.input_layernorm.weight", &[16]).unwrap().to_f32(), [1.0; 16]);
    assert_eq!((model.config().tied, model.eos_tokens().unwrap()), (true, vec![7]));

    model.side_files(DType::F32, None).unwrap().write(saved.path()).unwrap();
    assert_eq!(ModelFolder::open(saved.path()).unwrap().config(), model.config());
    let written: Value = fs::read_to_string(saved.path().join("config.json")).unwrap().parse().unwrap();
    let found = json!(["model_type", "architectures", "mtp_num_hidden_layers"].map(|key| &written[key]));
    assert_eq!(found, json!(["qwen3_5_text", ["Qwen3_5ForCausalLM"], null]));
}

#[test]
fn experts_that_were_saved_one_by_one_are_fused() {
    let folder = TempDir::new().unwrap();
    write_json(folder.path().join("config.json"), &with(config(), with(qwen3moe(), json!({"num_hidden_layers": 1}))));
    let model = ModelFolder::open(folder.path()).unwrap();
    let mut tensors = Vec::new();
    for (projection, shape) in [("gate", [8, 16]), ("up", [8, 16]), ("down", [16, 8])] {
        tensors.extend(
            (0..3).map(|at| (format!("model.layers.0.mlp.experts.{at}.{projection}_proj.weight"), shape.into())),
        );
    }
    tensors.extend(model.config().tensors().into_iter().filter(|(name, _)| !name.contains("experts")));
    save(folder.path(), tensors.clone());
    let fused = |name, shape: [usize; 3]| {
        let mapped = model.weights().unwrap().mapped(&format!("model.layers.0.mlp.experts.{name}"), &shape).unwrap();
        Vec::from_iter(mapped.dtype().unwrap().decode(mapped.as_ref()).into_iter().step_by(8 * 16))
    };
    assert_eq!(fused("gate_up_proj", [3, 16, 16]), [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
    assert_eq!(fused("down_proj", [3, 16, 8]), [6.0, 7.0, 8.0]);

    tensors.remove(4);
    save(folder.path(), tensors);
    assert_refused(model.weights(), &["experts.1.up_proj.weight", "is missing"]);
}

#[test]
fn lora_targets_are_written_as_peft_reads_them() {
    let folder = TempDir::new().unwrap();
    let lora = |changes, target: &str| LoraConfig::for_model(&read(changes)?, 2, 4.0, 0.0, &[target.into()]);
    let written = |changes| {
        lora(changes, "all-linear").unwrap().write(folder.path(), "base").unwrap();
        let options: Value = fs::read_to_string(folder.path().join("adapter_config.json")).unwrap().parse().unwrap();
        serde_json::from_value::<Vec<String>>(options["target_modules"].clone()).unwrap().join(" ").replace("_proj", "")
    };
    assert_eq!(written(gemma4()), "q k v o gate up down");
    assert_eq!(written(qwen3moe()), "q k v o");
    assert_eq!(written(with(qwen3moe(), json!({"mlp_only_layers": [0]}))), "q k v o mlp.gate mlp.up mlp.down");
    assert_eq!(written(qwen35moe()), "in_qkv in_z in_b in_a out gate up down q k v o");
    let parameters = |changes, target| {
        lora(changes, target).unwrap().write(folder.path(), "base").unwrap();
        let options: Value = fs::read_to_string(folder.path().join("adapter_config.json")).unwrap().parse().unwrap();
        json!([options["target_modules"], options["target_parameters"]])
    };
    assert_eq!(parameters(qwen3moe(), "down_proj"), json!([[], ["down_proj"]]));
    assert_eq!(parameters(qwen35moe(), "down_proj"), json!([["down_proj"], null]));
    assert_eq!(parameters(qwen35moe(), "experts"), json!([[], ["experts.down_proj", "experts.gate_up_proj"]]));
    assert_refused(lora(gemma4(), "experts"), &["no projection", "choose from q_proj"]);
    assert_refused(lora(qwen35moe(), "gate"), &["no projection"]);
}

#[test]
fn an_adapter_of_a_multimodal_model_fits_its_text_model() {
    let (folder, model) = (TempDir::new().unwrap(), read(qwen35moe()).unwrap());
    let options =
        json!({"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": r".*language_model.*\.o_proj"});
    write_json(folder.path().join("adapter_config.json"), &options);
    let open = |other| {
        let names = ["model.language_model.layers.1.self_attn.o_proj", other].map(Adapter::tensor_names).concat();
        let spec = |(name, shape): (String, [usize; 2])| TensorSpec { name, dtype: DType::F32, shape: shape.into() };
        let specs = Vec::from_iter(names.into_iter().zip([[2, 32], [16, 2]].repeat(2)).map(spec));
        write_safetensors(&folder.path().join(Adapter::WEIGHTS_FILE), &specs, |at| Ok(vec![0; specs[at].bytes()]))?;
        Adapter::open(folder.path(), &model)
    };
    let adapter = open("model.visual.blocks.0.attn.proj").unwrap();
    assert_eq!(
        adapter
            .get(&model.all_projections().find(|of| of.module == "model.layers.1.self_attn.o_proj").unwrap())
            .unwrap()
            .unwrap()
            .scale,
        3.0
    );
    assert_refused(open("model.language_model.layers.0.mlp.experts"), &["is not LoRA on"]);
    assert_refused(
        open("model.language_model.layers.0.mlp.experts.3.up_proj"),
        &["one routed expert", "save it again"],
    );
    write_json(folder.path().join("adapter_config.json"), &with(options, json!({"target_parameters": ["down_proj"]})));
    assert_refused(open("model.visual.blocks.0.attn.proj"), &["layers.0.mlp.experts.lora_A", "missing"]);
}
