//! What an objective may ask of the model: log-probabilities, a weight for each token, and the base without its adapters.

use approx::assert_abs_diff_eq;
use lanefuse::internal::Random;
use lanefuse::{DType, Device, Tensor};
use lanefuse_engine::data::Example;
use lanefuse_engine::files::LoraConfig;
use lanefuse_engine::model::{Blueprint, Gradients, Lora, Mode, Model, PassOptions, Source, Split};
use serde_json::json;
use tempfile::TempDir;

use crate::fixtures::assert_refused;
use crate::gguf::quantised;
use crate::tiny_model::write_model;
use crate::training::random_row;

const TRAINING: Mode = Mode::Training { noise: None, checkpointing: false };

fn with_blueprint(test: impl FnOnce(Blueprint)) {
    let folder = TempDir::new().unwrap();
    let model = write_model(folder.path(), json!({}), 1);
    let (config, source) = (model.config(), Source::Saved(&model.weights().unwrap()));
    test(Blueprint { gradients: Gradients::Whole, ..quantised::blueprint(config, source) });
}

fn output_for(model: &Model, row: &Example) -> Tensor {
    Tensor::empty(model.device(), DType::F32, &[row.labelled_tokens()]).unwrap()
}

fn negative_log_probs(model: &Model, row: &Example, uses_adapters: bool) -> Vec<f32> {
    let (out, options) = (output_for(model, row), PassOptions { mode: Mode::Inference, uses_adapters });
    model.forward(&[row], options).unwrap().negative_log_probs(&out).unwrap();
    out.to_vec().unwrap()
}

#[test]
fn the_gradient_is_that_of_the_weighted_sum_of_the_log_probabilities() {
    with_blueprint(|blueprint| {
        let model = Model::new(&Device::cpu(), blueprint).unwrap();
        let row = Example { labelled: (0..9).map(|at| at > 2).collect(), ..random_row(9, &mut Random::new(1)) };
        let (weights, out) = ([0.5, 0.5, -1.0, 0.0, 2.0, 2.0], output_for(&model, &row));
        let forward = model.forward(&[&row], TRAINING.into()).unwrap();
        forward.negative_log_probs(&out).unwrap();
        let before = out.to_vec::<f32>().unwrap();
        forward.backward(&weights, &out, |_| Ok(())).unwrap();
        assert_eq!(out.to_vec::<f32>().unwrap(), before);

        let norm =
            model.trained_weights().iter().find(|weight| weight.name.ends_with("0.input_layernorm.weight")).unwrap();
        let (values, gradient) =
            (norm.value.to_vec::<f32>().unwrap(), norm.gradient.as_ref().unwrap().to_vec::<f32>().unwrap());
        let objective = |step: f32| {
            let moved = Vec::from_iter(values.iter().zip(&gradient).map(|(value, slope)| value + step * slope));
            norm.value.copy_from(&Tensor::from_slice(model.device(), &[moved.len()], &moved).unwrap()).unwrap();
            negative_log_probs(&model, &row, true).iter().zip(weights).map(|(loss, weight)| loss * weight).sum::<f32>()
        };
        let squared_length = gradient.iter().map(|slope| slope * slope).sum::<f32>();
        let step = 0.01 / squared_length.sqrt();
        assert_abs_diff_eq!((objective(step) - objective(-step)) / (2.0 * step * squared_length), 1.0, epsilon = 0.01);
    });
}

#[test]
fn without_its_adapters_a_model_is_its_base() {
    with_blueprint(|blueprint| {
        let (config, row) =
            (LoraConfig::new(2, 4.0, 0.0, &["all-linear"]).unwrap(), random_row(12, &mut Random::new(2)));
        let model = Model::new(&Device::cpu(), Blueprint { lora: Some(Lora::Fresh(&config, 1)), ..blueprint }).unwrap();
        for weight in model.trained_weights() {
            let values = Tensor::from_slice(model.device(), weight.value.shape(), &vec![0.1f32; weight.value.len()]);
            weight.value.copy_from(&values.unwrap()).unwrap();
        }
        let base = negative_log_probs(&Model::new(&Device::cpu(), blueprint).unwrap(), &row, true);
        assert_eq!(negative_log_probs(&model, &row, false), base);
        assert_ne!(negative_log_probs(&model, &row, true), base);
    });
}

#[test]
fn a_model_with_a_part_on_the_host_is_not_trained() {
    with_blueprint(|blueprint| {
        let (device, split) = (Device::open("sim:gfx1151").unwrap(), Split { host_layers: 1, host_expert_layers: 0 });
        assert_refused(Model::split(&device, blueprint, split), &["on the host cannot be trained"]);
    });
}
