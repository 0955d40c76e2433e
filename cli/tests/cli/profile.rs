//! `bench model --profile` and `bench train --profile` on a simulated GPU, and the launches that they count.

use serde_json::Value;
use tempfile::TempDir;

use crate::{json, lanefuse, refused};

/// A folder with only a configuration. `layers` is a multiple of 2, since every other one of the mixture is a delta net.
fn model(has_experts: bool, layers: usize) -> TempDir {
    let config = serde_json::json!({
        "model_type": if has_experts { "qwen3_5_moe_text" } else { "qwen2" },
        "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": layers,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "max_position_embeddings": 128,
    });
    let mixture = serde_json::json!({
        "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
        "linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_conv_kernel_dim": 4,
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
    });
    let mut config = config.as_object().unwrap().clone();
    if has_experts {
        config.extend(mixture.as_object().unwrap().clone());
    }
    folder_of(&Value::Object(config))
}

/// As the 26B-A4B.
fn gemma4_with_experts(layers: usize) -> TempDir {
    folder_of(&serde_json::json!({
        "model_type": "gemma4_text", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64,
        "num_hidden_layers": layers, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
        "global_head_dim": 64, "hidden_size_per_layer_input": 0, "max_position_embeddings": 128,
        "enable_moe_block": true, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32,
    }))
}

fn folder_of(config: &Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

fn bench(flags: &str, model: &TempDir) -> String {
    format!("bench {flags} --profile --model {}", model.path().display())
}

fn kernels(report: &Value, phase: usize) -> &[Value] {
    report["profile"][phase]["kernels"].as_array().unwrap()
}

#[test]
fn a_decoded_token_takes_few_launches_a_layer() {
    let models: [fn(usize) -> TempDir; 3] =
        [|layers| model(false, layers), |layers| model(true, layers), gemma4_with_experts];
    for (model, expected) in models.into_iter().zip([6.0, 7.0, 9.0]) {
        let [fewer, more] = [2, 4].map(|layers| {
            let report = json(&bench("model -p 0 -n 2 --type q8_0 --device sim:gfx1151", &model(layers)));
            kernels(&report, 0).iter().map(|kernel| kernel["launches"].as_f64().unwrap()).sum::<f64>()
        });
        assert_eq!((more - fewer) / 2.0, expected);
    }
}

#[test]
fn a_prompt_multiplies_the_quantised_weights_as_they_are() {
    let report = json(&bench("model -p 20 -n 1 --type q8_0 --device sim:gfx1151", &model(false, 2)));
    assert_eq!([0, 1].map(|phase| &report["profile"][phase]["phase"]), ["prompt", "generated token"]);
    let product = kernels(&report, 0).iter().find(|kernel| kernel["name"] == "quant_matmul_mma_32_bf16_nt").unwrap();
    assert_eq!(product["launches"], 2.0 * 4.0);
    // Each layer's queries, keys and values; its output; its gates and ups; and its downs.
    assert_eq!(product["flops"], 2.0 * 2.0 * 20.0 * 64.0 * (256.0 + 128.0 + 128.0 + 64.0));
    assert!(product["seconds"].is_null() && product["share_of_ceiling"].is_null(), "{product}");
}

#[test]
fn a_models_ops_pass_over_one_anothers_variants_but_not_a_misspelt_one() {
    let (folder, flags) = (model(false, 2), "model -n 0 --type q8_0 --device sim:gfx1151 --iterations 1");
    let report = json(&bench(&format!("{flags} -p 65 --variant mma_16"), &folder));
    let names = Vec::from_iter(kernels(&report, 0).iter().map(|kernel| kernel["name"].as_str().unwrap()));
    assert!(["quant_matmul_mma_16_bf16_nt", "attention_forward_mma_bf16_64"].iter().all(|name| names.contains(name)));
    refused(&mut lanefuse(&bench(&format!("{flags} -p 20 --variant mma16"), &folder)), &["`mma16` cannot run"]);
}

#[test]
fn a_training_step_is_a_markdown_table() {
    let folder = model(false, 2);
    let flags = "train --lora-r 8 --max-length 8 --per-device-train-batch-size 1 --iterations 1 --device sim:gfx1201";
    let text = String::from_utf8(lanefuse(&bench(flags, &folder)).output().unwrap().stdout).unwrap();
    let table = Vec::from_iter(text.split_once("Kernels of one step:\n\n").expect(&text).1.trim_end().lines());
    assert!(table.iter().all(|line| line.matches('|').count() == 6), "{text}");
    for start in ["| Kernel ", "| attention_key_", "| adamw", "| All "] {
        assert!(table.iter().any(|line| line.starts_with(start)), "{start}: {text}");
    }
}

#[test]
fn the_cpu_has_no_kernels_to_list() {
    for command in ["model", "train"] {
        refused(&mut lanefuse(&bench(&format!("{command} --device cpu"), &model(false, 2))), &["the CPU has none"]);
    }
}
