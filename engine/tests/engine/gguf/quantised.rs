//! A quantised model against a dense one that holds the same values.

use lanefuse::internal::{Random, dry_twin};
use lanefuse::{CacheType, DType, Device, QuantMatrix, QuantType, Tensor};
use lanefuse_engine::architecture::ModelConfig;
use lanefuse_engine::data::Example;
use lanefuse_engine::export::export_random;
use lanefuse_engine::files::{Adapter, LoraConfig};
use lanefuse_engine::formats::{Floats, TensorSpec, write_model_weights};
use lanefuse_engine::model::{Blueprint, Cache, CacheSize, Gradients, Lora, Mode, Model, Noise, Run, Source};

use super::*;

/// A q4_k_m file, whose second layer has v in another type than q and k, and a folder of its dequantised weights.
pub fn twins(changes: Value) -> (TempDir, [ModelFolder; 2]) {
    let folder = model_folder(json!({"chat_template": CHATML}));
    let sizes = json!({"hidden_size": 256, "intermediate_size": 96, "head_dim": 64, "initializer_range": 0.06});
    write_json(folder.path().join("config.json"), &with(with(config(), sizes), changes));
    let (dense, path) = (ModelFolder::open(folder.path()).unwrap(), folder.path().join("model.gguf"));
    export_random(&dense, &path, "q4_k_m".parse().unwrap()).unwrap();
    let file = ModelFolder::open(&path).unwrap();
    let mut planned = dense.config().clone();
    // The file has the experts' gates and ups apart.
    planned.feed_forwards.clone_from(&file.config().feed_forwards);
    assert_eq!(file.config().quantised, planned.in_file_type("q4_k_m".parse().unwrap()).quantised);
    let kind = |name| file.config().quantised[&format!("model.layers.1.self_attn.{name}_proj.weight")];
    assert_eq!(["k", "v"].map(kind), [QuantType::Q4_K, QuantType::Q6_K]);

    let (weights, cpu) = (file.weights().unwrap(), Device::cpu());
    let floats = |name: &str, shape: &[usize]| -> lanefuse_engine::Result<Vec<u8>> {
        let Some(&kind) = file.config().quantised.get(name) else {
            return Ok(weights.get(name, shape)?.bytes().into());
        };
        let (&columns, rows) = shape.split_last().map(|(last, others)| (last, others.iter().product())).unwrap();
        let values = Tensor::empty(&cpu, DType::F32, &[rows, columns])?;
        QuantMatrix::new(&cpu, kind, rows, columns, weights.blocks(name, kind, shape)?.bytes())?
            .dequantise(0, &values)?;
        Ok(DType::F32.encode(&values.to_vec()?))
    };
    let tensors = dense.config().tensors().into_iter();
    let specs = Vec::from_iter(tensors.map(|(name, shape)| TensorSpec { name, dtype: DType::F32, shape }));
    write_model_weights(folder.path(), &specs, usize::MAX, |index| {
        let TensorSpec { name, shape, .. } = &specs[index];
        let Some(experts) = name.strip_suffix("gate_up_proj") else { return floats(name, shape) };
        let half = |of| floats(&format!("{experts}{of}_proj"), &[shape[0], shape[1] / 2, shape[2]]);
        let (gates, ups) = (half("gate")?, half("up")?);
        let each = gates.len() / shape[0];
        Ok(gates.chunks(each).zip(ups.chunks(each)).flat_map(|(gate, up)| [gate, up].concat()).collect())
    })
    .unwrap();
    (folder, [file, dense])
}

pub fn blueprint<'a>(config: &'a ModelConfig, source: Source<'a>) -> Blueprint<'a> {
    Blueprint {
        config,
        dtype: DType::F32,
        positions: 32,
        source,
        lora: None,
        switchable: &[],
        gradients: Gradients::None,
    }
}

pub fn logits(model: &Model, tokens: u32) -> Vec<f32> {
    let (cache, tokens) = (
        Cache::new(model, CacheSize { slots: 1, tokens: 32, context: 32, longest_run: 32, types: [CacheType::F32; 2] })
            .unwrap(),
        Vec::from_iter(1..=tokens),
    );
    let run = Run {
        slot: 0,
        draft_tokens: 0,
        pages: &Vec::from_iter(0..cache.pages() as u32),
        cached: 0,
        tokens: &tokens,
        adapters: &[],
    };
    model.infer(&cache, &[run], &Vec::from_iter(0..tokens.len() as u32)).unwrap().to_vec().unwrap()
}

#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], relative: f32) {
    let error: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    let error = (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
    assert!(found.len() == expected.len() && error < relative, "the relative error is {error}");
}

#[test]
fn quantised_weights_give_the_logits_of_their_values() {
    for changes in [json!({"tie_word_embeddings": true}), json!({"model_type": "qwen2"})] {
        let (_folder, models) = twins(changes);
        let [quantised, dense] = models.map(|model| {
            Model::new(&Device::cpu(), blueprint(model.config(), Source::Saved(&model.weights().unwrap()))).unwrap()
        });
        assert_close(&logits(&quantised, 20), &logits(&dense, 20), 1e-5);
        // For a few tokens, each product's input is rounded to 8 bits.
        assert_close(&logits(&quantised, 3), &logits(&dense, 3), 0.03);
        assert!(5 * quantised.device().memory_use().in_use < dense.device().memory_use().in_use);
    }
}

#[test]
fn an_adapter_learns_the_same_on_quantised_weights_and_loads_on_both() {
    let (folder, models) = twins(json!({}));
    let lora = LoraConfig::new(4, 8.0, 0.0, &["k_proj", "v_proj", "down_proj"]).unwrap();
    let row = Example { tokens: (1..25).collect(), labelled: (0..24).map(|at| at > 0).collect() };
    let [found, expected] = models.each_ref().map(|files| {
        let (weights, lora) = (files.weights().unwrap(), Some(Lora::Fresh(&lora, 1)));
        let base = Blueprint { gradients: Gradients::Whole, ..blueprint(files.config(), Source::Saved(&weights)) };
        if files.is_gguf() {
            assert_refused(Model::new(&Device::cpu(), base), &["quantised", "lora_r"]);
        }
        let model = Model::new(&Device::cpu(), Blueprint { lora, ..base }).unwrap();
        let (noise, losses) = (Noise { seed: 0, first_token: 0 }, Tensor::empty(model.device(), DType::F32, &[23]));
        let forward =
            model.forward(&[&row], Mode::Training { noise: Some(noise), checkpointing: true }.into()).unwrap();
        forward.backward(&[1.0; 23], &losses.unwrap(), |_| Ok(())).unwrap();
        model
    });
    for (found, expected) in found.trained_weights().iter().zip(expected.trained_weights()) {
        if found.name.contains("lora_B") {
            let [ours, theirs] = [found, expected].map(|weight| weight.gradient.as_ref().unwrap());
            assert_close(&ours.to_vec().unwrap(), &theirs.to_vec().unwrap(), 1e-4);
            found.value.copy_from(ours).unwrap();
        }
    }
    found.weights_changed().unwrap();
    found.save_adapters(&folder.path().join("adapter"), "base").unwrap();
    assert_refused(found.save_weights(folder.path()), &["quantised"]);
    for files in &models {
        let adapter = Adapter::open(&folder.path().join("adapter"), files.config()).unwrap();
        let (weights, lora) = (files.weights().unwrap(), Some(Lora::Saved(&adapter)));
        let model =
            Model::new(&Device::cpu(), Blueprint { lora, ..blueprint(files.config(), Source::Saved(&weights)) });
        assert_close(&logits(&model.unwrap(), 20), &logits(&found, 20), 1e-4);
    }
}

#[test]
fn random_weights_of_every_type_run_in_the_memory_that_a_dry_twin_counts() {
    let (_folder, [_, dense]) = twins(json!({}));
    for kind in QuantType::all() {
        let (config, device) = (dense.config().in_quant_type(kind), Device::cpu());
        let twin = dry_twin(&device);
        let _planned = Model::new(&twin, blueprint(&config, Source::Blank)).unwrap();
        let model = Model::new(&device, blueprint(&config, Source::Random(0))).unwrap();
        assert_eq!(twin.memory_use().in_use, device.memory_use().in_use, "{kind}");
        let logits = logits(&model, 2);
        assert!(logits.iter().all(|logit| logit.is_finite()) && logits[0] != logits[1], "{kind}");
    }
}

/// A random model's quantised matrices are filled in this way.
#[test]
fn repeated_rows_have_the_values_of_the_first() {
    let (cpu, columns, mut random) = (Device::cpu(), 256, Random::new(0));
    // The bits, since random blocks hold NaNs.
    let values = |matrix: &QuantMatrix| {
        let values = Tensor::empty(&cpu, DType::F32, &[matrix.rows(), columns]).unwrap();
        matrix.dequantise(0, &values).unwrap();
        Vec::from_iter(values.to_vec::<f32>().unwrap().into_iter().map(f32::to_bits))
    };
    for kind in QuantType::all() {
        for (period, rows) in [(3, 3), (3, 4), (3, 23), (1, 8)] {
            let bytes = period * columns / kind.block_elements() * kind.block_bytes();
            let blocks = Vec::from_iter((0..bytes).map(|_| random.bits() as u8));
            let first = values(&QuantMatrix::new(&cpu, kind, period, columns, &blocks).unwrap());
            let matrix = QuantMatrix::empty(&cpu, kind, rows, columns).unwrap();
            matrix.write_rows(0, &blocks).unwrap();
            matrix.repeat_rows(period).unwrap();
            assert!(values(&matrix) == first.repeat(rows)[..rows * columns], "{kind}, {period} of {rows} rows");
        }
    }
}
