//! The cache changes no token.

use lanefuse::internal::Random;
use lanefuse::{DType, Device, PAGE_TOKENS, Tensor};
use lanefuse_engine::data::Example;
use lanefuse_engine::generate::{Generator, Sampler};
use lanefuse_engine::model::{Blueprint, Gradients, Mode, Model, Source};
use serde_json::json;
use tempfile::TempDir;

use crate::tiny_model::{VOCABULARY, write_model};
use crate::training::random_row;

const CONTEXT: usize = 600;

fn model() -> Model {
    let folder = TempDir::new().unwrap();
    let saved = write_model(folder.path(), json!({}), 1);
    let (config, source) = (saved.config(), Source::Saved(&saved.weights().unwrap()));
    let blueprint = Blueprint {
        config,
        dtype: DType::F32,
        positions: CONTEXT,
        source,
        lora: None,
        switchable: &[],
        gradients: Gradients::None,
    };
    Model::new(&Device::cpu(), blueprint).unwrap()
}

#[test]
fn cached_generation_equals_recomputing_from_scratch() {
    let (model, mut random) = (model(), Random::new(1));
    let mut generator = Generator::new(&model, CONTEXT).unwrap();
    let text = random_row(CONTEXT, &mut random).tokens;
    // The prompts share their start, and end around a page's edge and a chunk's.
    for length in [1, PAGE_TOKENS - 2, 590, 510, 2 * PAGE_TOKENS] {
        let mut tokens = text[..length].to_vec();
        for _ in 0..5 {
            let cached = generator.next(&tokens, &Sampler::greedy()).unwrap();
            assert_eq!(cached, Generator::new(&model, CONTEXT).unwrap().next(&tokens, &Sampler::greedy()).unwrap());
            tokens.push(cached);
        }
    }
}

/// Training's forward pass has no cache, no pages and no chunks.
#[test]
fn the_greedy_token_is_the_one_of_least_training_loss() {
    let (model, mut random) = (model(), Random::new(2));
    let loss = Tensor::empty(model.device(), DType::F32, &[1]).unwrap();
    for length in [PAGE_TOKENS + 1, 520] {
        let prompt = random_row(length, &mut random).tokens;
        let losses = Vec::from_iter((0..VOCABULARY as u32).map(|next| {
            let labelled = (0..=length).map(|at| at == length).collect();
            let row = Example { tokens: [&prompt[..], &[next]].concat(), labelled };
            model.forward(&[&row], Mode::Inference.into()).unwrap().negative_log_probs(&loss).unwrap();
            loss.to_vec::<f32>().unwrap()[0]
        }));
        let token = Generator::new(&model, CONTEXT).unwrap().next(&prompt, &Sampler::greedy()).unwrap();
        assert!(losses.iter().all(|&loss| loss >= losses[token as usize]));
    }
}
