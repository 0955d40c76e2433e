//! A run takes the memory that was planned, and the plans of real models are as small as promised.

use lanefuse::Device;
use lanefuse::internal::{Random, dry_twin, set_aside};
use lanefuse_engine::architecture::ModelConfig;
use lanefuse_engine::devices::Devices;
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::loader::Planner;
use lanefuse_engine::model::{Portion, Source};
use lanefuse_engine::train::*;
use lanefuse_engine::{Change, Error, Setting};
use serde_json::json;
use tempfile::TempDir;

use crate::tiny_model::{write_model, write_shape};
use crate::training::{dpo, full, fused, job, lora, random_row, random_rows, run};

fn qwen3(size: &str) -> ModelConfig {
    let (hidden, layers, heads, feed_forward, tied) = match size {
        "0.6B" => (1024, 28, 16, 3072, true),
        "4B" => (2560, 36, 32, 9728, true),
        _ => (5120, 64, 64, 25_600, false),
    };
    let folder = TempDir::new().unwrap();
    let shape = json!({
        "hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": 8,
        "head_dim": 128, "intermediate_size": feed_forward, "vocab_size": 151_936, "tie_word_embeddings": tied,
    });
    write_shape(folder.path(), shape);
    ModelFolder::open(folder.path()).unwrap().config().clone()
}

/// As the shipped recipes have them.
fn in_bf16(settings: Settings) -> Settings {
    let rows = if settings.fused_backward { 1 } else { 6 };
    Settings { dtype: Precision::Bf16, per_device_train_batch_size: rows, lora_r: 8 * settings.lora_r, ..settings }
}

fn plan(device: &Device, recipe: Recipe, cap: Option<usize>) -> MemoryPlan {
    let step_tokens = recipe.settings.sequences_per_step() * recipe.longest_row;
    let devices = Devices::one(device).assuming(Some(usize::MAX));
    Planner::of_recipe(&devices, cap, recipe, step_tokens).unwrap().plan(None).unwrap()
}

#[test]
fn a_run_takes_no_more_than_its_plan_and_its_cap() {
    let (folder, rows) =
        (TempDir::new().unwrap(), Rows::split(random_rows(70, 200).training, 0.1, &dpo(full())).unwrap());
    let model = write_model(folder.path(), json!({}), 1);
    let cases = [(full(), true), (in_bf16(lora()), false), (in_bf16(fused()), true), (dpo(full()), true)];
    for (index, (settings, checkpointing)) in cases.iter().enumerate() {
        let device = Device::cpu();
        let job =
            Job { checkpointing: *checkpointing, length: Length::Epochs(1.0), ..job(&device, &model, &rows, settings) };
        let least = Planner::new(&Devices::one(job.device), &job).unwrap().least().unwrap().total_bytes;
        let job = Job { memory: Some(least + index % 2 * least / 2), saving: Saving::Steps(30), ..job };
        let (cap, planned) = (
            job.memory.unwrap(),
            Planner::new(&Devices::one(job.device), &job).unwrap().plan(None).unwrap().total_bytes,
        );
        run(job, &folder.path().join(index.to_string()), None).unwrap();
        assert!(device.memory_use().peak <= planned && planned <= cap);
    }
}

/// A dry twin allocates as the GPU would, so real shapes cost no time.
#[test]
fn rows_of_ever_changing_lengths_stay_within_the_plan() {
    let (gpu, mut random) = (Device::open("sim:gfx1151").unwrap(), Random::new(1));
    let cases = [
        ("0.6B", lora(), true),
        ("0.6B", lora(), false),
        ("4B", full(), true),
        ("0.6B", full(), false),
        ("4B", fused(), true),
        ("4B", dpo(lora()), true),
    ];
    for (size, settings, checkpointing) in cases {
        let (mut config, settings) = (qwen3(size), in_bf16(settings));
        config.mixers.truncate(4);
        config.feed_forwards.truncate(4);
        for longest_row in [24, 300, 2048] {
            let recipe = Recipe { config: &config, adapter: None, settings: &settings, checkpointing, longest_row };
            let (plan, device) = (plan(&gpu, recipe, None), dry_twin(&gpu));
            set_aside(&device, plan.total_bytes).unwrap();
            let (alone, whole) = (Ranks::default(), [Portion::whole(&device)]);
            let mut learner = Learner::new(&alone, &whole, recipe, Source::Random(0), None, plan.pass_tokens).unwrap();
            for _ in 0..25 {
                let shortest = random.pick(&[2, longest_row * 3 / 4, longest_row]);
                let row = |_| random_row(random.range(shortest..longest_row + 1), &mut random);
                let rows = Vec::from_iter((0..settings.sequences_per_step()).map(row));
                learner.step(&Vec::from_iter(&rows), 0.0).unwrap();
                learner.evaluate(&rows[..settings.objective.sequences_per_row()]).unwrap();
            }
            assert_eq!(device.memory_use().peak, plan.total_bytes, "{size} {checkpointing} {longest_row} {settings:?}");
        }
    }
}

#[test]
fn the_recipes_are_planned_within_their_budgets() {
    let with = |optim, settings| Settings { optim, ..settings };
    let budgets = [
        ("0.6B", lora(), 2048, 2.8e9),
        ("4B", full(), 1024, 34e9),
        ("4B", with(Optim::AdamW8Bit, full()), 1024, 26e9),
        ("4B", with(Optim::Adafactor, full()), 1024, 18e9),
        ("4B", with(Optim::Adafactor, fused()), 1024, 10.5e9),
        ("32B", with(Optim::Adafactor, fused()), 1024, 72e9),
    ];
    let device = Device::open("sim:gfx1151").unwrap();
    for (size, settings, longest_row, budget) in budgets {
        let recipe = Recipe {
            config: &qwen3(size),
            adapter: None,
            settings: &in_bf16(settings),
            checkpointing: true,
            longest_row,
        };
        let plan = plan(&device, recipe, None);
        assert!(plan.total_bytes as f64 <= budget, "{size}: {plan:?}");
    }
}

#[test]
fn preference_training_with_lora_is_planned_within_115_percent_of_fine_tuning() {
    let (device, config) = (Device::open("sim:gfx1151").unwrap(), qwen3("4B"));
    for longest_row in [1024, 2048] {
        let [tuning, preferring] = [in_bf16(lora()), dpo(in_bf16(lora()))].map(|settings| {
            let recipe =
                Recipe { config: &config, adapter: None, settings: &settings, checkpointing: true, longest_row };
            plan(&device, recipe, None).total_bytes as f64
        });
        assert!(preferring <= 1.15 * tuning, "{preferring} against {tuning}");
    }
}

#[test]
fn memory_is_linear_in_the_length() {
    let (device, config, settings) = (Device::open("sim:gfx1151").unwrap(), qwen3("0.6B"), in_bf16(lora()));
    let [short, long] = [8192, 32_768].map(|longest_row| {
        let recipe = Recipe { config: &config, adapter: None, settings: &settings, checkpointing: true, longest_row };
        let plan = plan(&device, recipe, None);
        (plan.total_bytes - plan.lasting_bytes) / plan.pass_tokens
    });
    assert!(long <= short, "a token takes {short} bytes in a short row and {long} in a long one");
}

#[test]
fn a_model_too_large_to_train_in_full_is_offered_lora() {
    let (device, config, settings) = (Device::cpu(), qwen3("32B"), in_bf16(full()));
    let recipe = Recipe { config: &config, adapter: None, settings: &settings, checkpointing: true, longest_row: 1024 };
    let planner =
        |bytes| Planner::of_recipe(&Devices::one(&device).assuming(Some(bytes)), None, recipe, 6 * 1024).unwrap();
    let remedies = |available| match planner(available).plan(None) {
        Err(Error::Memory(shortage)) => Vec::from_iter(shortage.remedies.into_iter().map(|remedy| remedy.changes)),
        other => panic!("{other:?}"),
    };
    let lora = Change::Set(Setting("lora_r"), "16".into());
    assert_eq!(remedies(70_000_000_000), [[lora.clone()]]);
    assert_eq!(remedies(60_000_000_000), [[lora, Change::Set(Setting("quantize_base"), "q8_0".into())]]);
    assert!(remedies(10_000_000_000).is_empty());
}
