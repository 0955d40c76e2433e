//! Exported GGUF files, read back by a parser of the test's own.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use lanefuse::DType;
use lanefuse_engine::Result;
use lanefuse_engine::export::{export, export_adapter, export_random};
use lanefuse_engine::files::{Adapter, LoraConfig, ModelFolder};
use lanefuse_engine::formats::{Floats, TensorSpec, write_model_weights, write_safetensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::*;

#[derive(Clone)]
pub struct Gguf {
    pub metadata: Value,
    /// Each tensor's sizes, type and offset.
    pub tensors: HashMap<String, (Vec<usize>, usize, usize)>,
    pub data: Vec<u8>,
}

fn number(input: &mut &[u8], bytes: usize) -> usize {
    input.split_off(..bytes).unwrap().iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

fn string(input: &mut &[u8]) -> String {
    let length = number(input, 8);
    str::from_utf8(input.split_off(..length).unwrap()).unwrap().into()
}

fn value(input: &mut &[u8], kind: usize) -> Value {
    match kind {
        4 | 5 => json!(number(input, 4)),
        6 => json!(f32::from_bits(number(input, 4) as u32)),
        7 => json!(number(input, 1) == 1),
        8 => json!(string(input)),
        9 => {
            let kind = number(input, 4);
            (0..number(input, 8)).map(|_| value(input, kind)).collect()
        }
        _ => panic!("unknown type {kind}"),
    }
}

impl Gguf {
    pub fn read(path: &Path) -> Self {
        let file = fs::read(path).unwrap();
        let input = &mut file.strip_prefix(b"GGUF\x03\0\0\0").unwrap();
        let (tensors, keys) = (number(input, 8), number(input, 8));
        let metadata = Value::from_iter((0..keys).map(|_| {
            let (key, kind) = (string(input), number(input, 4));
            (key, value(input, kind))
        }));
        let tensors = HashMap::from_iter((0..tensors).map(|_| {
            let name = string(input);
            (name, ((0..number(input, 4)).map(|_| number(input, 8)).collect(), number(input, 4), number(input, 8)))
        }));
        Self { metadata, tensors, data: file[(file.len() - input.len()).next_multiple_of(32)..].into() }
    }

    /// The first element of each row of an f32 matrix, or all of a vector.
    pub fn first_column(&self, name: &str) -> Vec<f32> {
        let (sizes, kind, offset) = &self.tensors[name];
        assert_eq!(*kind, 0);
        let values = DType::F32.decode(&self.data[*offset..][..4 * sizes.iter().product::<usize>()]);
        values.into_iter().step_by(if sizes.len() == 2 { sizes[0] } else { 1 }).collect()
    }
}

/// A model in which each row holds `scale` times its index.
pub fn numbered_model(changes: Value, scale: f32) -> TempDir {
    let folder = model_folder(json!({"chat_template": CHATML}));
    write_json(folder.path().join("config.json"), &with(config(), changes));
    let tensors = ModelFolder::open(folder.path()).unwrap().config().tensors();
    let specs = Vec::from_iter(tensors.into_iter().map(|(name, shape)| TensorSpec { name, dtype: DType::F32, shape }));
    write_model_weights(folder.path(), &specs, usize::MAX, |index| {
        let (rows, columns) = (specs[index].shape[0], specs[index].shape[1..].iter().product());
        Ok(DType::F32.encode(&Vec::from_iter((0..rows).flat_map(|row| vec![scale * row as f32; columns]))))
    })
    .unwrap();
    folder
}

pub fn exported(folder: &TempDir, adapter: Option<&Path>, file_type: &str) -> Result<Gguf> {
    let output = folder.path().join("model.gguf");
    export(&ModelFolder::open(folder.path())?, adapter, &output, file_type.parse()?)?;
    Ok(Gguf::read(&output))
}

const IN_ORDER: [f32; 8] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0];
const INTERLEAVED: [f32; 8] = [0.0, 2.0, 1.0, 3.0, 4.0, 6.0, 5.0, 7.0];

#[test]
fn rows_of_q_and_k_are_interleaved_for_llama_only() {
    for (family, expected) in [("llama", INTERLEAVED), ("qwen2", IN_ORDER), ("qwen3", IN_ORDER)] {
        let changes = json!({"model_type": family, "head_dim": 4, "attention_bias": family == "llama"});
        let file = exported(&numbered_model(changes, 1.0), None, "f32").unwrap();
        assert_eq!(file.metadata["general.architecture"], family);
        assert_eq!(file.first_column("blk.1.attn_k.weight"), expected);
        assert_eq!(file.first_column("blk.1.attn_q.weight")[8..], expected.map(|row| row + 8.0));
        assert_eq!(file.first_column("blk.1.attn_v.weight"), IN_ORDER);
        if family != "qwen3" {
            assert_eq!(file.first_column("blk.1.attn_k.bias"), expected);
        }
    }
}

/// An adapter of rank 2 and alpha 6 on the first layer's keys, with a template. Row `r` of B is `[factor * r, 1]`.
fn key_adapter(folder: &TempDir, factor: f32) -> PathBuf {
    let (adapter, module) = (folder.path().join("adapter"), "model.layers.0.self_attn.k_proj");
    LoraConfig::new(2, 6.0, 0.0, &[module]).unwrap().write(&adapter, "base").unwrap();
    fs::write(adapter.join("chat_template.jinja"), LLAMA).unwrap();
    let specs = Adapter::tensor_names(module).into_iter().zip([[2, 16], [8, 2]]);
    let specs = Vec::from_iter(specs.map(|(name, shape)| TensorSpec { name, dtype: DType::F32, shape: shape.into() }));
    let matrices = [[[1.0; 16], [10.0; 16]].concat(), IN_ORDER.map(|row| [factor * row, 1.0]).concat()];
    write_safetensors(&adapter.join(Adapter::WEIGHTS_FILE), &specs, |i| Ok(DType::F32.encode(&matrices[i]))).unwrap();
    adapter
}

fn exported_alone(folder: &TempDir, adapter: &Path, file_type: &str) -> Result<Gguf> {
    let output = folder.path().join("adapter.gguf");
    export_adapter(&ModelFolder::open(folder.path())?, adapter, &output, file_type.parse()?)?;
    Ok(Gguf::read(&output))
}

#[test]
fn an_adapter_alone_has_the_row_order_of_its_base() {
    let folder = numbered_model(json!({}), 1.0);
    let adapter = key_adapter(&folder, 1.0);
    let file = exported_alone(&folder, &adapter, "f32").unwrap();
    let expected = json!({"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora",
                          "adapter.lora.alpha": 6.0});
    assert_eq!((&file.metadata, file.tensors.len()), (&expected, 2));
    assert_eq!(file.first_column("blk.0.attn_k.weight.lora_a"), [1.0, 10.0]);
    assert_eq!(file.first_column("blk.0.attn_k.weight.lora_b"), INTERLEAVED);
    for (name, id) in [("f16", 1), ("bf16", 30)] {
        assert!(exported_alone(&folder, &adapter, name).unwrap().tensors.values().all(|tensor| tensor.1 == id));
    }
}

#[test]
fn a_multimodal_mistral_and_its_adapter_have_the_architecture_that_llama_cpps_converter_gives() {
    let text = with(config(), json!({"model_type": "mistral", "sliding_window": null}));
    let folder = numbered_model(json!({"model_type": "mistral3", "text_config": text}), 1.0);
    let (base, adapter) = (exported(&folder, None, "f32").unwrap(), key_adapter(&folder, 1.0));
    for file in [&base, &exported_alone(&folder, &adapter, "f32").unwrap()] {
        assert_eq!(file.metadata["general.architecture"], "mistral3");
    }
    assert_eq!(base.first_column("blk.0.attn_k.weight"), INTERLEAVED);
}

#[test]
fn an_adapter_with_an_alpha_of_zero_still_adds_nothing() {
    let folder = numbered_model(json!({}), 1.0);
    let adapter = key_adapter(&folder, 1.0);
    LoraConfig::new(2, 0.0, 0.0, &["layers.0.self_attn.k_proj"]).unwrap().write(&adapter, "base").unwrap();
    let file = exported_alone(&folder, &adapter, "f32").unwrap();
    assert_eq!(file.first_column("blk.0.attn_k.weight.lora_b"), [0.0; 8]);
}

#[test]
fn an_adapter_that_cannot_be_stored_alone_is_refused() {
    let folder = numbered_model(json!({}), 1.0);
    assert_refused(exported_alone(&folder, &key_adapter(&folder, 1.0), "q8_0"), &["f32, f16 or bf16"]);
    assert_refused(exported_alone(&folder, &key_adapter(&folder, 1e5), "f16"), &["k_proj.lora_B", "too much for f16"]);
    assert_refused(exported_alone(&folder, &key_adapter(&folder, f32::NAN), "f32"), &["k_proj.lora_B", "NaN"]);

    let adapter = folder.path().join("adapter");
    LoraConfig::new(2, 6.0, 0.0, &["nothing"]).unwrap().write(&adapter, "base").unwrap();
    write_safetensors(&adapter.join(Adapter::WEIGHTS_FILE), &[], |_| Ok(Vec::new())).unwrap();
    assert_refused(exported_alone(&folder, &adapter, "f32"), &["adapts no projection"]);
    assert!(!folder.path().join("adapter.gguf").exists());
}

#[test]
fn an_adapter_is_merged_and_brings_its_template() {
    let folder = numbered_model(json!({}), 1.0);
    let adapter = key_adapter(&folder, 1.0);
    let file = exported(&folder, Some(&adapter), "f32").unwrap();
    assert_eq!(file.first_column("blk.0.attn_k.weight"), INTERLEAVED.map(|row| row + 3.0 * (row + 10.0)));
    assert_eq!(file.first_column("blk.1.attn_k.weight"), INTERLEAVED);
    assert_eq!(file.metadata["tokenizer.chat_template"], LLAMA);
}

#[test]
fn the_tokenizer_and_rope_are_described() {
    let scaling = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
                         "original_max_position_embeddings": 64});
    let file = exported(&numbered_model(json!({"rope_scaling": scaling}), 1.0), None, "f16").unwrap();
    assert_eq!(file.first_column("rope_freqs.weight"), [1.0, 8.0]);
    let setting = |key| &file.metadata[format!("tokenizer.ggml.{key}")];
    let found = json!(["pre", "merges", "eos_token_id", "eot_token_id", "add_bos_token"].map(setting));
    assert_eq!(found, json!(["gpt-2", ["Ġ R", "e d"], 259, 261, false]));
    let found = json!([65, 261, 267, 287].map(|id| [&setting("tokens")[id], &setting("token_type")[id]]));
    assert_eq!(found, json!([["A", 1], ["<|im_end|>", 3], ["<think>", 4], ["[PAD287]", 5]]));
}

#[test]
fn q4_k_m_mixes_types_and_falls_back() {
    let (f32, f16, q5_0, q8_0, q4_k, q6_k) = (0, 1, 6, 8, 12, 14);
    let names = ["token_embd", "output_norm", "blk.0.attn_v", "blk.1.attn_v", "blk.0.ffn_down", "blk.1.ffn_down"];
    let cases = [
        (256, 96, false, [q4_k, f32, q4_k, q6_k, q5_0, q8_0]),
        (256, 40, true, [q6_k, f32, q4_k, q6_k, f16, f16]),
        (64, 256, true, [q8_0, f32, q5_0, q8_0, q4_k, q6_k]),
    ];
    for (hidden, feed_forward, tied, expected) in cases {
        let folder = TempDir::new().unwrap();
        let sizes = json!({"hidden_size": hidden, "intermediate_size": feed_forward, "tie_word_embeddings": tied});
        write_json(folder.path().join("config.json"), &with(config(), sizes));
        let output = folder.path().join("random.gguf");
        export_random(&ModelFolder::open(folder.path()).unwrap(), &output, "q4_k_m".parse().unwrap()).unwrap();
        let file = Gguf::read(&output);
        assert_eq!(names.map(|name| file.tensors[&format!("{name}.weight")].1), expected);
        assert_eq!(file.tensors.get("output.weight").map(|tensor| tensor.1), (!tied).then_some(q6_k));
        assert_eq!(file.first_column("output_norm.weight"), vec![1.0; hidden]);
    }
}

#[test]
fn the_other_mixtures_have_their_types_and_numbers() {
    let (q5_1, q8_0, q5_k, q6_k, iq4_nl) = (7, 8, 13, 14, 20);
    let sizes = json!({"hidden_size": 256, "intermediate_size": 96, "tie_word_embeddings": false});
    let folder = numbered_model(sizes, 0.01);
    let names = ["output", "token_embd", "blk.0.attn_v", "blk.1.attn_v", "blk.0.ffn_down", "blk.1.ffn_down"];
    for (name, number, expected) in [
        ("q5_k_m", 17, [q6_k, q5_k, q5_k, q6_k, q5_1, q8_0]),
        ("q6_k", 18, [q6_k, q6_k, q6_k, q6_k, q8_0, q8_0]),
        ("iq4_nl", 25, [q6_k, iq4_nl, iq4_nl, iq4_nl, iq4_nl, iq4_nl]),
    ] {
        let file = exported(&folder, None, name).unwrap();
        assert_eq!(file.metadata["general.file_type"], number);
        assert_eq!(names.map(|name| file.tensors[&format!("{name}.weight")].1), expected, "{name}");
    }
}

#[test]
fn what_cannot_be_stored_is_refused_and_the_earlier_file_stays() {
    let folder = numbered_model(json!({}), 1e5);
    exported(&folder, None, "bf16").unwrap();
    assert_refused(exported(&folder, None, "f16"), &["embed_tokens", "export as bf16"]);
    assert_eq!(Gguf::read(&folder.path().join("model.gguf")).metadata["general.file_type"], 32);
    assert_refused(exported(&folder, None, "q2_k"), &["q2_k", "q4_k_m"]);
    assert_refused(exported(&numbered_model(json!({}), f32::NAN), None, "f32"), &["embed_tokens", "NaN"]);

    let path = folder.path().join("tokenizer.json");
    let tokenizer = fs::read_to_string(&path).unwrap().parse().unwrap();
    write_json(&path, &with(tokenizer, json!({"pre_tokenizer": {"type": "Whitespace"}})));
    assert_refused(exported(&folder, None, "f32"), &["tokenizer cannot be exported"]);
}

#[test]
fn a_fused_delta_projection_is_exported_part_by_part_and_read_in_either_layout() {
    let next = json!({
        "model_type": "qwen3_next", "head_dim": 8, "full_attention_interval": 2, "num_experts": 2, "num_experts_per_tok": 1,
        "moe_intermediate_size": 4, "shared_expert_intermediate_size": 4, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 1, "linear_value_head_dim": 1,
    });
    // The folder's rows are q k v v z z for each of the two key heads, and b b a a.
    let folder = numbered_model(next, 1.0);
    let mut file = exported(&folder, None, "f32").unwrap();
    assert_eq!(file.first_column("blk.0.attn_qkv.weight"), [0.0, 6.0, 1.0, 7.0, 2.0, 3.0, 8.0, 9.0]);
    assert_eq!(file.first_column("blk.0.attn_gate.weight"), [4.0, 5.0, 10.0, 11.0]);
    assert_eq!(file.first_column("blk.0.ssm_ba.weight"), IN_ORDER);

    // The first GGUF files had the folder's matrix as it is.
    file.tensors.remove("blk.0.attn_gate.weight");
    file.tensors.remove("blk.0.attn_qkv.weight");
    file.tensors.insert("blk.0.ssm_in.weight".into(), (vec![16, 12], 0, file.data.len()));
    file.data.extend(DType::F32.encode(&Vec::from_iter((0..12 * 16).map(|at| (at / 16) as f32))));
    let [found, expected] = [file.open().unwrap(), ModelFolder::open(folder.path()).unwrap()].map(|model| {
        model.weights().unwrap().get("model.layers.0.linear_attn.in_proj_qkvz.weight", &[12, 16]).unwrap().to_f32()
    });
    assert_eq!(found, expected);
}
