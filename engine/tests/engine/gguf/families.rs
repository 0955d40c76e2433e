//! What GGUF does its own way for Gemma 4, experts and delta nets.

use lanefuse::internal::Random;
use lanefuse::{DType, QuantType};
use lanefuse_engine::export::export_random;
use lanefuse_engine::formats::Floats;

use super::*;
use crate::families::{gemma4, qwen3moe, qwen35, qwen35moe};
use crate::tiny_model::write_weights;

fn file(changes: Value) -> Gguf {
    exported(&numbered_model(changes, 0.25), None, "f32").unwrap()
}

impl Gguf {
    fn overwrite(&mut self, name: &str, values: &[f32]) {
        self.data[self.tensors[name].2..][..4 * values.len()].copy_from_slice(&DType::F32.encode(values));
    }

    /// Adds a tensor of zeros in f32.
    fn append(&mut self, name: &str, sizes: &[usize]) {
        self.tensors.insert(name.into(), (sizes.into(), 0, self.data.len()));
        self.data.extend(vec![0; (4 * sizes.iter().product::<usize>()).next_multiple_of(32)]);
    }
}

#[test]
fn each_family_reads_back_as_it_was() {
    let uncapped = with(gemma4(), json!({"final_logit_softcapping": null, "attention_k_eq_v": false}));
    let three_to_a_key = with(qwen35(), json!({"linear_num_value_heads": 6}));
    for changes in [gemma4(), uncapped, qwen3moe(), three_to_a_key, qwen35moe()] {
        let (folder, mut random) = (numbered_model(changes, 0.0), Random::new(0));
        let original = write_weights(folder.path(), |_, _| random.uniform() as f32 - 0.5);
        let file = exported(&folder, None, "f32").unwrap().open().unwrap();
        let [found, expected] = [&file, &original].map(ModelFolder::config);
        let [found_traits, expected_traits] = [found, expected].map(|config| {
            let attentions =
                config.attentions().map(|shape| (shape.window, shape.scale, shape.value_norm, shape.rope.width));
            let routers =
                config.feed_forwards.iter().map(|half| half.experts().map(|shape| (shape.chosen, shape.normalise)));
            (
                Vec::from_iter(attentions),
                Vec::from_iter(routers),
                config.logit_cap,
                config.embedding_scale,
                config.norm_offset,
            )
        });
        assert_eq!(found_traits, expected_traits);
        for (found, expected) in found.attentions().zip(expected.attentions()) {
            assert_all_near(&found.rope.frequencies(), &expected.rope.frequencies(), "frequencies");
        }

        let [found_weights, expected_weights] = [&file, &original].map(|model| model.weights().unwrap());
        let get = |name: &str| found_weights.get(name, found_weights.shape(name).unwrap()).unwrap().to_f32();
        for (name, shape) in expected.tensors() {
            let values = if name.ends_with("gate_up_proj") {
                let ([gates, ups], half) = (["gate", "up"].map(|half| get(&name.replace("gate_up", half))), 8 * 16);
                gates.chunks(half).zip(ups.chunks(half)).flat_map(|(gate, up)| [gate, up].concat()).collect()
            } else if name.ends_with("out_proj.weight") {
                let (net, stored) = (found.mixers[0].delta_net().unwrap(), get(&name));
                assert!(net.tiled_output);
                let group = net.value_heads / net.key_heads;
                let tiled = |head: usize| head % group * net.key_heads + head / group;
                let head = |row, head| &stored[row * shape[1] + 2 * tiled(head)..][..2];
                (0..shape[0]).flat_map(|row| (0..net.value_heads).flat_map(move |at| head(row, at))).copied().collect()
            } else {
                get(&name)
            };
            assert_all_near(&values, &expected_weights.get(&name, &shape).unwrap().to_f32(), &name);
        }
    }
}

#[track_caller]
fn assert_all_near(found: &[f32], expected: &[f32], name: &str) {
    let near = found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 2e-7);
    assert!(near, "{name}: {found:?} is not {expected:?}");
}

#[test]
fn value_heads_take_the_key_heads_in_turn_and_ssm_a_is_a_rate() {
    let mut file = file(qwen35());
    // Row `head` holds `head / 4`, and in transformers that head uses the key head `head / 2`.
    let key_heads = file.first_column("blk.0.ssm_alpha.weight").into_iter().map(|value| (4.0 * value) as usize / 2);
    assert_eq!(Vec::from_iter(key_heads), [0, 1, 0, 1]);
    assert_eq!(file.first_column("blk.0.attn_norm.weight")[..2], [1.0, 1.25]);
    assert_eq!(file.first_column("blk.0.ssm_norm.weight"), [0.0, 0.25]);

    file.overwrite("blk.0.ssm_a", &[-0.04, -1.0, -0.04, -1.0]);
    let weights = file.open().unwrap().weights().unwrap();
    let logs = weights.get("model.layers.0.linear_attn.A_log", &[4]).unwrap().to_f32();
    // With zero input, softplus gives ln 2.
    let decays = logs.into_iter().map(|log| format!("{:.4}", (-log.exp() * 2f32.ln()).exp()));
    assert_eq!(Vec::from_iter(decays), ["0.9727", "0.9727", "0.5000", "0.5000"]);
    file.overwrite("blk.0.ssm_a", &[0.04]);
    assert_refused(file.open(), &["blk.0.ssm_a", "negative"]);
}

#[test]
fn a_prediction_block_is_skipped_and_fused_experts_are_taken() {
    let plain = file(qwen35moe());
    let mut file = plain.with(json!({
        "qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1, "qwen35moe.attention.head_count_kv": [0, 2, 2],
        "qwen35moe.attention.recurrent_layers": [true, false, false], "qwen35moe.full_attention_interval": null,
    }));
    file.append("blk.2.nextn.enorm.weight", &[16]);
    assert_eq!(file.open().unwrap().config(), plain.open().unwrap().config());

    file.tensors.retain(|name, _| !["blk.1.ffn_gate_exps.weight", "blk.1.ffn_up_exps.weight"].contains(&name.as_str()));
    file.append("blk.1.ffn_gate_up_exps.weight", &[16, 16, 3]);
    let model = file.open().unwrap();
    assert_eq!([0, 1].map(|layer| model.config().feed_forwards[layer].experts().unwrap().fused), [false, true]);
    let mapped = model.weights().unwrap().mapped("model.layers.1.mlp.experts.gate_up_proj", &[3, 16, 16]).unwrap();
    drop(model);
    assert_eq!(mapped.as_ref(), [0; 4 * 3 * 16 * 16]);
    file.append("blk.3.attn_norm.weight", &[16]);
    assert_refused(file.open(), &["blk.3.attn_norm.weight", "has no place"]);
}

#[test]
fn what_is_not_built_is_refused_by_name() {
    for (changes, key, value) in [
        (gemma4(), "gemma4.embedding_length_per_layer_input", json!(1 << 20)),
        (gemma4(), "gemma4.attention.shared_kv_layers", json!(1)),
        (gemma4(), "gemma4.expert_count", json!(128)),
        (gemma4(), "gemma4.attention.sliding_window_pattern", json!([true, true, false])),
        (gemma4(), "gemma4.attention.sliding_window_pattern", json!(null)),
        (qwen3moe(), "qwen3moe.expert_used_count", json!(4)),
        (qwen3moe(), "qwen3moe.expert_weights_scale", json!(2.5)),
        (qwen35(), "qwen35.ssm.inner_size", json!(16)),
        (qwen35(), "qwen35.nextn_predict_layers", json!(2)),
        (qwen35(), "qwen35.full_attention_interval", json!(0)),
    ] {
        assert_refused(file(changes).with(json!({key: value})).open(), &["tiny.gguf", key]);
    }
    let mut hidden = file(qwen35moe());
    hidden.tensors.get_mut("blk.1.ffn_down_exps.weight").unwrap().1 = 99;
    assert_refused(hidden.open(), &["blk.1.ffn_down_exps.weight", "type 99"]);
}

#[test]
fn what_llama_cpp_would_run_differently_is_not_exported() {
    for (changes, key, value) in [
        (gemma4(), "attention_bias", json!(true)),
        (qwen3moe(), "norm_topk_prob", json!(false)),
        (qwen3moe(), "mlp_only_layers", json!([1])),
        (qwen35(), "layer_types", json!(["full_attention", "linear_attention"])),
        (qwen35(), "linear_value_head_dim", json!(4)),
    ] {
        let folder = numbered_model(with(changes, json!({key: value})), 0.0);
        assert_refused(exported(&folder, None, "f32"), &["cannot be exported", key]);
    }
}

#[test]
fn random_weights_come_in_every_type_that_is_read() {
    let folder = model_folder(json!({}));
    let sizes = json!({"hidden_size": 256, "moe_intermediate_size": 32});
    write_json(folder.path().join("config.json"), &with(with(config(), qwen35moe()), sizes));
    let (model, path) = (ModelFolder::open(folder.path()).unwrap(), folder.path().join("random.gguf"));
    for kind in QuantType::all() {
        export_random(&model, &path, kind.to_string().parse().unwrap()).unwrap();
        let file = ModelFolder::open(&path).unwrap();
        assert_eq!(file.config().quantised, file.config().in_quant_type(kind).quantised);
        assert!(file.has_tokenizer().unwrap());
        let (weights, layer) = (file.weights().unwrap(), "model.layers.0");
        let ups = weights.blocks(&format!("{layer}.mlp.experts.up_proj"), kind, &[3, 32, 256]).unwrap();
        let experts = Vec::from_iter(ups.bytes().chunks(ups.bytes().len() / 3));
        assert!(experts[0] != experts[1] && experts[1] != experts[2], "{kind}");
        assert_eq!(weights.get(&format!("{layer}.input_layernorm.weight"), &[256]).unwrap().to_f32(), [0.0; 256]);
    }
}

#[test]
fn tensors_that_the_converter_fuses_load_as_their_parts_do() {
    let qwen2 = json!({"model_type": "qwen2"});
    for (changes, fused) in [
        (
            qwen35(),
            &[
                ("blk.0.attn_qkv_gate.weight", "qkv_gate", &["qkv", "gate"][..]),
                ("blk.0.ssm_beta_alpha.weight", "beta_alpha", &["beta", "alpha"]),
            ],
        ),
        (
            qwen2,
            &[("blk.1.attn_qkv.weight", "qkv", &["q", "k", "v"]), ("blk.1.attn_qkv.bias", "qkv", &["q", "k", "v"])],
        ),
    ] {
        let apart = file(changes);
        let mut joined = apart.clone();
        for (name, whole, parts) in fused {
            let (mut values, mut shape, mut rows) = (Vec::new(), Vec::new(), 0);
            for (sizes, _, offset) in
                parts.iter().map(|part| joined.tensors.remove(&name.replace(whole, part)).unwrap())
            {
                values.extend(DType::F32.decode(&apart.data[offset..][..4 * sizes.iter().product::<usize>()]));
                shape = sizes;
                rows += shape.pop().unwrap();
            }
            joined.append(name, &[&shape[..], &[rows]].concat());
            joined.overwrite(name, &values);
        }
        assert_same_weights(&joined.open().unwrap(), &apart.open().unwrap());
    }
}
