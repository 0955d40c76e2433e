//! A model that is split by layers gives what it gives on one device.

use lanefuse::{DType, Device, Tensor};
use lanefuse_engine::data::Example;
use lanefuse_engine::model::{Blueprint, Gradients, Mode, Model, Portion, Source, Split};

use super::gemma4::{sharing, with_experts};
use super::quantised::{assert_close, blueprint, logits};
use super::*;
use crate::config::read;

/// Each call of `Device::cpu` makes a device whose tensors mix with no other's.
fn cpus(shares: &[f64]) -> Vec<Portion> {
    shares.iter().map(|&share| Portion { device: Device::cpu(), share }).collect()
}

/// Shapes, shares, and the layers that each device then has.
fn cases() -> [(Value, Vec<f64>, Vec<usize>); 6] {
    let wide = |shape| with(json!({"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}), shape);
    let deep = || wide(json!({"num_hidden_layers": 5, "tie_word_embeddings": true}));
    [
        (deep(), vec![3.0, 1.0], vec![4, 1]),
        (deep(), vec![2.0, 0.01, 1.0, 2.0], vec![2, 0, 1, 2]),
        (with_experts(), vec![1.0, 1.0], vec![1, 1]),
        (wide(crate::states::recurrent()), vec![1.0, 1.0], vec![1, 1]),
        // The last four of these five layers share keys and values.
        (sharing(), vec![2.0, 3.0], vec![1, 4]),
        (sharing(), vec![4.0, 1.0], vec![5, 0]),
    ]
}

#[test]
fn layers_follow_the_shares_and_change_no_logit() {
    for (shape, shares, layers) in cases() {
        let (config, portions) = (read(shape).unwrap(), cpus(&shares));
        let blueprint = blueprint(&config, Source::Random(1));
        let split = Model::over(&portions, blueprint, Split::default()).unwrap();
        assert_eq!(Vec::from_iter(portions.iter().map(|portion| split.layers_on(&portion.device))), layers);
        let bytes = portions.iter().map(|portion| split.weight_bytes_on(&portion.device));
        assert_eq!(bytes.sum::<usize>(), split.weight_bytes().device);
        assert_close(&logits(&split, 9), &logits(&Model::new(&Device::cpu(), blueprint).unwrap(), 9), 1e-6);
    }
}

#[test]
fn a_split_changes_no_gradient() {
    let row = Example { tokens: (1..13).collect(), labelled: (0..12).map(|at| at > 0).collect() };
    for (shape, shares, _) in cases() {
        let config = read(shape).unwrap();
        let gradients_on = |portions: &[Portion], gradients, checkpointing| {
            let blueprint = Blueprint { gradients, ..blueprint(&config, Source::Random(3)) };
            let (model, mut found) = (Model::over(portions, blueprint, Split::default()).unwrap(), Vec::new());
            let forward = model.forward(&[&row], Mode::Training { noise: None, checkpointing }.into()).unwrap();
            let take = |group| {
                for weight in model.trained_weights().iter().filter(|weight| weight.group == group) {
                    found.extend(weight.gradient.as_ref().unwrap().to_vec::<f32>()?);
                    weight.clear_gradient()?;
                }
                Ok(())
            };
            forward.backward(&[1.0; 11], &Tensor::empty(model.device(), DType::F32, &[11]).unwrap(), take).unwrap();
            found
        };
        let expected = gradients_on(&cpus(&[1.0]), Gradients::Whole, true);
        for (gradients, checkpointing) in [(Gradients::Whole, false), (Gradients::OneLayer, true)] {
            assert_close(&gradients_on(&cpus(&shares), gradients, checkpointing), &expected, 1e-6);
        }
    }
}
