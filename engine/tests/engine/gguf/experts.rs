//! A mixture of experts gives the same whether it is quantised or dense, and wherever its weights lie.

use approx::abs_diff_eq;
use lanefuse::internal::dry_twin;
use lanefuse::{DType, Device, QuantType, Tensor};
use lanefuse_engine::architecture::{FeedForward, ModelConfig};
use lanefuse_engine::data::Example;
use lanefuse_engine::files::LoraConfig;
use lanefuse_engine::model::{Blueprint, Gradients, Lora, Mode, Model, Noise, Source, Split};

use super::quantised::{assert_close, blueprint, logits, twins};
use super::*;

fn twins_with_experts(width: usize) -> (TempDir, [ModelFolder; 2]) {
    twins(json!({
        "model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width,
        "norm_topk_prob": true,
    }))
}

/// With a shared expert, and weights that do not add up to one.
fn with_shared_expert(config: &ModelConfig) -> ModelConfig {
    let mut config = config.clone();
    for feed_forward in &mut config.feed_forwards {
        let FeedForward::Experts(shape) = feed_forward else { panic!("every layer has experts") };
        (shape.shared_width, shape.normalise) = (Some(16), false);
    }
    config
}

const OFFLOADED: Split = Split { host_layers: 0, host_expert_layers: 2 };
/// The host computes so few tokens' experts, and streams them for so many.
const FEW: u32 = 2;
const MANY: u32 = 9;

/// Adds to the gradients, and gives the sum of the losses.
fn learn(model: &Model) -> f64 {
    let row = Example { tokens: (1..25).collect(), labelled: (0..24).map(|at| at > 0).collect() };
    let losses = Tensor::empty(model.device(), DType::F32, &[23]).unwrap();
    let noise = Noise { seed: 0, first_token: 0 };
    let forward = model.forward(&[&row], Mode::Training { noise: Some(noise), checkpointing: true }.into()).unwrap();
    forward.backward(&[1.0; 23], &losses, |_| Ok(())).unwrap();
    losses.to_vec::<f32>().unwrap().into_iter().map(f64::from).sum()
}

#[test]
fn a_files_experts_give_the_same_logits_on_the_host() {
    let ((_folder, models), device) = (twins_with_experts(32), Device::open("sim:gfx1031").unwrap());
    for files in models {
        let weights = files.weights().unwrap();
        let blueprint = blueprint(files.config(), Source::Saved(&weights));
        let [whole, split] =
            [Split::default(), OFFLOADED].map(|split| Model::split(&device, blueprint, split).unwrap());
        for tokens in [FEW, MANY] {
            assert_close(&logits(&split, tokens), &logits(&whole, tokens), 1e-4);
        }
    }
}

#[test]
fn experts_of_mixed_types_are_offloaded_in_the_memory_that_a_dry_twin_counts() {
    use QuantType::*;
    let (_folder, [file, _]) = twins_with_experts(256);
    let mut config = with_shared_expert(file.config());
    let names = ["0.mlp.experts.gate", "0.mlp.experts.up", "0.mlp.experts.down", "1.mlp.experts.gate"];
    config
        .quantised
        .extend(names.map(|name| format!("model.layers.{name}_proj")).into_iter().zip([IQ3_S, Q4_K, Q5_K, IQ4_NL]));
    // A float tensor among them keeps that layer on the host.
    config.quantised.remove("model.layers.1.mlp.experts.down_proj").unwrap();

    let device = Device::open("sim:gfx1031").unwrap();
    let model = |device, source, split| Model::split(device, blueprint(&config, source), split).unwrap();
    let (split, twin) = (model(&device, Source::Random(1), OFFLOADED), dry_twin(&device));
    let planned = model(&twin, Source::Blank, OFFLOADED);
    // Only the twin rounds each tensor up.
    assert!((0..16 << 10).contains(&(twin.memory_use().in_use - device.memory_use().in_use)));
    let whole = model(&device, Source::Random(1), Split::default());
    for tokens in [FEW, MANY] {
        assert_eq!(logits(&planned, tokens).len(), tokens as usize * config.vocabulary);
        assert_close(&logits(&split, tokens), &logits(&whole, tokens), 1e-4);
    }
}

#[test]
fn an_adapter_learns_the_same_through_quantised_experts() {
    let (_folder, models) = twins_with_experts(32);
    let lora = LoraConfig::new(4, 8.0, 0.0, &["v_proj"]).unwrap();
    let [found, expected] = models.map(|files| {
        let (weights, lora) = (files.weights().unwrap(), Some(Lora::Fresh(&lora, 1)));
        let base = blueprint(files.config(), Source::Saved(&weights));
        let model = Model::new(&Device::cpu(), Blueprint { lora, gradients: Gradients::Whole, ..base }).unwrap();
        learn(&model);
        let gradients = model.trained_weights().iter().map(|weight| weight.gradient.as_ref().unwrap());
        Vec::from_iter(gradients.flat_map(|gradient| gradient.to_vec::<f32>().unwrap()))
    });
    // The quantised experts' inputs are rounded to 8 bits.
    assert_close(&found, &expected, 0.03);
}

#[test]
fn each_gradient_is_the_slope_of_the_loss() {
    const CHANGE: f64 = 0.01;
    let (_folder, [_, dense]) = twins_with_experts(32);
    let config = with_shared_expert(dense.config());
    let blueprint = Blueprint { gradients: Gradients::Whole, ..blueprint(&config, Source::Random(2)) };
    let model = Model::new(&Device::cpu(), blueprint).unwrap();
    // The second norm's gradient sums up every way back to the input.
    let is_tested = |name: &str| ["layers.0.mlp", "layers.0.post_attention"].iter().any(|part| name.contains(part));
    let tested = Vec::from_iter(model.trained_weights().iter().filter(|weight| is_tested(&weight.name)));
    assert_eq!(tested.len(), 8);
    for weight in tested {
        model.clear_gradients().unwrap();
        learn(&model);
        let [values, gradient] =
            [&weight.value, weight.gradient.as_ref().unwrap()].map(|of| of.to_vec::<f32>().unwrap());
        let squares: f32 = gradient.iter().map(|slope| slope * slope).sum();
        let [up, down, _] = [CHANGE, -CHANGE, 0.0].map(|change| {
            let moved = values.iter().zip(&gradient).map(|(value, slope)| value + change as f32 * slope / squares);
            weight.value.write_bytes(&Vec::from_iter(moved.flat_map(f32::to_le_bytes))).unwrap();
            learn(&model)
        });
        assert!(abs_diff_eq!((up - down) / (2.0 * CHANGE), 1.0, epsilon = 0.01), "{}: {up} and {down}", weight.name);
    }
}
