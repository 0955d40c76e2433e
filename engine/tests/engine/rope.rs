//! Stretching RoPE: from a config, through GGUF, and by a user's overrides.

use approx::assert_relative_eq;
use lanefuse_engine::architecture::{ModelConfig, RopeOverrides, RopeScaling, RopeScalingKind};
use lanefuse_engine::files::ModelFolder;
use serde_json::{Value, json};

use crate::config::{attention, read};
use crate::export::{exported, numbered_model};
use crate::fixtures::*;

/// In 1,024 positions the four pairs make 163, 16, 1.6 and 0.16 turns, so the blend runs from pair 0 to pair 3.
fn yarn(changes: Value) -> Value {
    let scaling = json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024});
    json!({"head_dim": 8, "max_position_embeddings": 1024, "rope_scaling": with(scaling, changes)})
}

fn assert_same_rope(found: &ModelConfig, expected: &ModelConfig) {
    assert_eq!(found.max_positions, expected.max_positions);
    let [found, expected] = [found, expected].map(|config| &attention(config).rope);
    assert_relative_eq!(found.frequencies()[..], expected.frequencies()[..], max_relative = 1e-6);
    assert_relative_eq!(found.magnitude(), expected.magnitude(), max_relative = 1e-6);
}

fn overridden(changes: Value, overrides: RopeOverrides) -> lanefuse_engine::Result<ModelConfig> {
    Ok(ModelFolder::open(numbered_model(changes, 1.0).path())?.with_rope(&overrides)?.config().clone())
}

#[test]
fn yarn_blends_the_frequencies_and_lengthens_the_context() {
    let config = read(yarn(json!({}))).unwrap();
    assert_eq!(config.max_positions, 4096);
    assert_relative_eq!(
        attention(&config).rope.frequencies()[..],
        [1.0, 0.075, 0.005, 0.000_25][..],
        max_relative = 1e-6
    );
    // Without rounding, the blend runs from 0.707 to 2.212.
    let exact = attention(&read(yarn(json!({"truncate": false}))).unwrap()).rope.frequencies();
    assert_relative_eq!(exact[..], [1.0, 0.0854, 0.003_557, 0.000_25][..], max_relative = 1e-3);
    for (changes, magnitude) in [
        (json!({}), 1.138_629),
        (json!({"attention_factor": 1.5}), 1.5),
        (json!({"mscale": 2}), 1.138_629),
        (json!({"mscale": 2, "mscale_all_dim": 1}), 1.277_259 / 1.138_629),
    ] {
        assert_relative_eq!(attention(&read(yarn(changes)).unwrap()).rope.magnitude(), magnitude, max_relative = 1e-5);
    }
}

#[test]
fn yarn_goes_through_gguf_unless_llama_cpp_would_ignore_a_setting() {
    for changes in [json!({}), json!({"attention_factor": 1.5}), json!({"mscale": 1, "mscale_all_dim": 1})] {
        let folder = numbered_model(yarn(changes), 1.0);
        let file = exported(&folder, None, "f32").unwrap().open().unwrap();
        assert_same_rope(file.config(), ModelFolder::open(folder.path()).unwrap().config());
    }
    for (key, value) in [("beta_fast", json!(8)), ("truncate", json!(false))] {
        assert_refused(exported(&numbered_model(yarn(json!({key: value})), 1.0), None, "f32"), &[key]);
    }
}

#[test]
fn an_export_ends_its_context_at_a_window_that_llama_cpp_ignores() {
    let sliding = json!({"model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 0,
                         "max_position_embeddings": 64, "rope_theta": 500});
    for (window, context) in [(9, 9), (100, 64)] {
        let folder = numbered_model(with(sliding.clone(), json!({"sliding_window": window})), 1.0);
        let file = exported(&folder, None, "f32").unwrap().open().unwrap();
        assert_eq!((file.config().max_positions, attention(file.config()).rope.theta), (context, 500.0));
    }
}

fn long_rope(family: &str, kind: &str, long: &[f32]) -> Value {
    json!({"model_type": family, "max_position_embeddings": 256, "original_max_position_embeddings": 16,
           "sliding_window": 1000, "rope_scaling": {"type": kind, "short_factor": [1, 2], "long_factor": long}})
}

#[test]
fn long_rope_picks_its_divisors_by_the_context_in_a_folder_and_in_gguf() {
    for kind in ["longrope", "su"] {
        let folder = numbered_model(long_rope("phi3", kind, &[2.0, 10.0]), 1.0);
        let mut file = exported(&folder, None, "f32").unwrap();
        for model in [ModelFolder::open(folder.path()).unwrap(), file.open().unwrap()] {
            let shape = attention(model.config());
            assert_relative_eq!(shape.rope.in_context(16).frequencies()[..], [1.0, 0.005][..], max_relative = 1e-6);
            assert_relative_eq!(shape.rope.in_context(17).frequencies()[..], [0.5, 0.001][..], max_relative = 1e-6);
            assert_relative_eq!(shape.rope.magnitude(), 2f32.sqrt(), max_relative = 1e-6);
            assert_eq!(shape.window, None);
        }
        file.tensors.remove("rope_factors_long.weight");
        assert_refused(file.open(), &["rope_factors_long", "missing"]);
    }
    assert_refused(read(long_rope("phi3", "longrope", &[2.0])), &["long_factor", "2 pairs"]);
    assert_refused(read(long_rope("phi3", "longrope", &[2.0, 0.0])), &["long_factor", "positive"]);
    assert_refused(
        exported(&numbered_model(long_rope("qwen2", "longrope", &[2.0, 3.0]), 1.0), None, "f32"),
        &["LongRoPE"],
    );
}

#[test]
fn overrides_give_what_a_config_would() {
    let plain = json!({"head_dim": 8, "max_position_embeddings": 1024});
    let linear =
        json!({"head_dim": 8, "max_position_embeddings": 4096, "rope_scaling": {"type": "linear", "factor": 4}});
    let (none, scaled) = (RopeOverrides::default(), RopeOverrides { scale: Some(4.0), ..Default::default() });
    for (model, overrides, expected) in [
        (&plain, RopeOverrides { scaling: Some(RopeScalingKind::Yarn), ..scaled }, yarn(json!({}))),
        (&plain, scaled, linear.clone()),
        (&plain, RopeOverrides { freq_base: Some(500.0), ..none }, with(plain.clone(), json!({"rope_theta": 500}))),
        (&yarn(json!({"factor": 2})), scaled, yarn(json!({}))),
        (&yarn(json!({})), RopeOverrides { beta_fast: Some(8.0), ..none }, yarn(json!({"beta_fast": 8}))),
        (&yarn(json!({})), RopeOverrides { ext_factor: Some(0.0), ..none }, linear.clone()),
        (
            &linear,
            RopeOverrides { scaling: Some(RopeScalingKind::None), ..none },
            with(plain.clone(), json!({"max_position_embeddings": 4096})),
        ),
    ] {
        assert_same_rope(&overridden(model.clone(), overrides).unwrap(), &read(expected).unwrap());
    }
    assert_refused(overridden(plain.clone(), RopeOverrides { scale: Some(0.0), ..none }), &["scale", "positive"]);
    assert_refused(overridden(plain, RopeOverrides { ext_factor: Some(f32::NAN), ..none }), &["from 0 to 1"]);
}

#[test]
fn yarn_that_cannot_tell_fast_pairs_from_slow_ones_is_refused_from_every_source() {
    let none = RopeOverrides::default();
    let swapped = RopeOverrides { beta_fast: Some(1.0), beta_slow: Some(32.0), ..none };
    for overrides in [swapped, RopeOverrides { beta_slow: Some(33.0), ..none }] {
        assert_refused(overridden(yarn(json!({})), overrides), &["beta_fast", "must not be below"]);
    }
    assert_refused(overridden(yarn(json!({})), RopeOverrides { freq_base: Some(1.0), ..none }), &["above 1"]);
    assert_refused(read(yarn(json!({"beta_slow": 33}))), &["`beta_fast` (32) must not be below"]);
    assert_refused(read(yarn(json!({"rope_theta": 1}))), &["`rope_theta`", "above 1"]);
    let mut file = exported(&numbered_model(yarn(json!({})), 1.0), None, "f32").unwrap();
    file.metadata["llama.rope.freq_base"] = json!(1.0);
    assert_refused(file.open(), &["llama.rope.freq_base", "above 1"]);
}

#[test]
fn sliding_layers_with_a_rope_of_their_own_keep_it() {
    let gemma = json!({"model_type": "gemma3_text", "head_dim": 8, "sliding_window_pattern": 2});
    let config = overridden(gemma, RopeOverrides { scale: Some(4.0), ..Default::default() }).unwrap();
    let scalings = Vec::from_iter(config.attentions().map(|shape| shape.rope.scaling));
    assert_eq!(scalings, [RopeScaling::None, RopeScaling::Linear { factor: 4.0 }]);
}
