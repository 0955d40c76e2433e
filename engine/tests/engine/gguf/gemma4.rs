//! Gemma 4's experts, its inputs for each layer and its shared keys give the same, whichever way they are computed.

use lanefuse::internal::Random;
use lanefuse::{CacheType, DType, Device, QuantType, Tensor};
use lanefuse_engine::data::Example;
use lanefuse_engine::formats::Floats;
use lanefuse_engine::model::{Blueprint, Cache, CacheSize, Gradients, Mode, Model, Run, Source, Split};

use super::quantised::{assert_close, blueprint, logits};
use super::*;
use crate::config::read;
use crate::tiny_model::write_weights;

fn gemma4(changes: Value) -> Value {
    let shape = json!({
        "model_type": "gemma4_text", "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1,
        "head_dim": 32, "global_head_dim": 64, "sliding_window": 5, "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention", "full_attention"], "initializer_range": 0.1,
    });
    with(shape, changes)
}

pub fn with_experts() -> Value {
    gemma4(json!({"enable_moe_block": true, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}))
}

/// The last two layers attend to the keys and values of layers 1 and 2.
pub fn sharing() -> Value {
    let kinds = ["sliding", "sliding", "full", "sliding", "full"].map(|kind| format!("{kind}_attention"));
    gemma4(json!({
        "num_hidden_layers": 5, "layer_types": kinds, "num_kv_shared_layers": 2, "use_double_wide_mlp": true,
        "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 288,
    }))
}

fn random_model(changes: Value) -> (TempDir, ModelFolder) {
    let (folder, mut random) = (numbered_model(changes, 0.0), Random::new(0));
    let files = write_weights(folder.path(), |_, _| random.uniform() as f32 - 0.5);
    (folder, files)
}

#[test]
fn decoding_in_few_launches_equals_the_separate_ops_with_experts_on_the_host() {
    let config = read(with_experts()).unwrap().in_quant_type(QuantType::Q8_0);
    let device = Device::open("sim:gfx1031").unwrap();
    let [whole, offloaded] = [0, 2].map(|host_expert_layers| {
        let split = Split { host_layers: 0, host_expert_layers };
        let (model, mut random) =
            (Model::split(&device, blueprint(&config, Source::Random(1)), split).unwrap(), Random::new(2));
        // With norms and scales of 1, one could stand in for another.
        for vector in model.trained_weights().iter().map(|weight| &weight.value).filter(|of| of.shape().len() == 1) {
            let values = Vec::from_iter((0..vector.len()).map(|_| 0.5 + random.uniform() as f32));
            vector.write_bytes(&DType::F32.encode(&values)).unwrap();
        }
        model
    });
    // With one token the first launch does the post norm too, and nine are too many for the few launches.
    for tokens in [1, 2, 9] {
        assert_close(&logits(&whole, tokens), &logits(&offloaded, tokens), 1e-4);
    }
}

#[test]
fn layers_that_share_keys_stay_on_one_device() {
    let ((_folder, files), device) = (random_model(sharing()), Device::open("sim:gfx1031").unwrap());
    let weights = files.weights().unwrap();
    let model = |host_layers| {
        Model::split(
            &device,
            blueprint(files.config(), Source::Saved(&weights)),
            Split { host_layers, host_expert_layers: 0 },
        )
    };
    let [on_gpu, split, on_host] = [0, 1, 5].map(|host_layers| logits(&model(host_layers).unwrap(), 9));
    assert_close(&split, &on_gpu, 1e-3);
    assert_close(&on_host, &on_gpu, 1e-3);
    for host_layers in 2..5 {
        assert_refused(model(host_layers), &["share keys and values", "n_gpu_layers", "to 0, or to 4 or more"]);
    }
}

#[test]
fn tokens_that_stop_before_the_sharing_layers_change_no_logit() {
    let (_folder, files) = random_model(sharing());
    let model =
        Model::new(&Device::cpu(), blueprint(files.config(), Source::Saved(&files.weights().unwrap()))).unwrap();
    let size = CacheSize { slots: 3, tokens: 96, context: 32, longest_run: 32, types: [CacheType::F32; 2] };
    let (cache, tokens) = (Cache::new(&model, size).unwrap(), Vec::from_iter(1..=30));
    let pages = [[0], [1], [2]];
    let runs = [0, 1, 2].map(|slot| Run {
        adapters: &[],
        slot,
        pages: &pages[slot],
        cached: 0,
        tokens: &tokens[10 * slot..][..10],
        draft_tokens: 0,
    });
    let of = |wanted: &[u32]| model.infer(&cache, &runs, wanted).unwrap().to_vec::<f32>().unwrap();
    assert!(of(&[]).is_empty());
    let all = of(&Vec::from_iter(0..30));
    for wanted in [&[9][..], &[9, 19, 29], &[28, 3, 26, 3]] {
        let expected = Vec::from_iter(wanted.iter().flat_map(|&row| &all[288 * row as usize..][..288]).copied());
        assert_close(&of(wanted), &expected, 1e-5);
    }
}

#[test]
fn a_fused_backward_pass_gets_each_gradient_and_then_needs_the_weight_no_more() {
    let row = Example { tokens: (1..13).collect(), labelled: (0..12).map(|at| at > 0).collect() };
    for changes in [with_experts(), sharing()] {
        let config = read(changes).unwrap();
        let [whole, fused] = [Gradients::Whole, Gradients::OneLayer].map(|gradients| {
            let blueprint = Blueprint { gradients, ..blueprint(&config, Source::Random(3)) };
            let (model, mut found) = (Model::new(&Device::cpu(), blueprint).unwrap(), Vec::new());
            let forward = model.forward(&[&row], Mode::Training { noise: None, checkpointing: true }.into()).unwrap();
            let take = |group| {
                for weight in model.trained_weights().iter().filter(|weight| weight.group == group) {
                    found.extend(weight.gradient.as_ref().unwrap().to_vec::<f32>()?);
                    if gradients == Gradients::OneLayer {
                        weight.clear_gradient()?;
                        weight.value.fill_with_zeros()?;
                    }
                }
                Ok(())
            };
            forward.backward(&[1.0; 11], &Tensor::empty(model.device(), DType::F32, &[11]).unwrap(), take).unwrap();
            found
        });
        assert_close(&fused, &whole, 1e-7);
    }
}

#[test]
fn a_plan_gives_the_narrow_experts_downs_a_type_as_small_as_a_released_files() {
    use QuantType::*;
    let model = ModelFolder::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/shapes/gemma-4-26b-a4b")).unwrap();
    for kinds in [[Q6_K, Q8_0], [Q5_K, Q5_1], [Q4_K, Q5_0], [Q3_K, IQ4_NL], [IQ2_XXS, IQ4_NL], [Q8_0, Q8_0]] {
        let planned = model.config().in_quant_type(kinds[0]).quantised;
        assert_eq!(["gate_up", "down"].map(|name| planned[&format!("model.layers.0.experts.{name}_proj")]), kinds);
    }
}

#[test]
fn sharing_that_cannot_be_is_refused() {
    for count in [3, 5, 6] {
        assert_refused(read(with(sharing(), json!({"num_kv_shared_layers": count}))), &["num_kv_shared_layers"]);
    }
    let other_heads = json!({"per_layer_config": {"3": {"head_dim": 16}}});
    assert_refused(read(with(sharing(), other_heads)), &["num_kv_shared_layers", "layer 3"]);
    // transformers finds the global layer before the sliding one, and llama.cpp would not.
    let (folder, _) = random_model(with(sharing(), json!({"num_kv_shared_layers": 1})));
    assert_refused(exported(&folder, None, "f32").map(drop), &["cannot be exported", "shared keys and values"]);
}
