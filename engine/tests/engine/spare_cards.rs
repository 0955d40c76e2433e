//! A model stays on one card if it fits there, and otherwise takes other cards before the CPU.

use lanefuse::{CacheType, DType, Device};
use lanefuse_engine::devices::Devices;
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::loader::{CacheBudget, Models, Planner, ServingOptions};
use lanefuse_engine::model::Split;
use lanefuse_engine::train::Recipe;
use serde_json::json;
use tempfile::TempDir;

use crate::tiny_model::write_shape;

/// One card, and two more if they are needed.
fn three_cards() -> Devices {
    let open = |name| Device::open(name).unwrap();
    Devices::as_needed(&open("sim:gfx1201"), move || vec![open("sim:gfx1031"), open("sim:gfx942")])
}

/// Its weights take 0.8 GB in f32.
fn deep_model(folder: &TempDir) -> ModelFolder {
    write_shape(folder.path(), json!({"num_hidden_layers": 16, "hidden_size": 1024, "intermediate_size": 4096}));
    ModelFolder::open(folder.path()).unwrap()
}

#[test]
fn serving_takes_as_few_cards_as_it_needs() {
    let (folder, budget) = (TempDir::new().unwrap(), CacheBudget::once(32));
    for (megabytes, cards, fits) in [(1000, 1, true), (600, 2, true), (400, 3, true), (200, 3, false)] {
        let options = ServingOptions {
            dtype: DType::F32,
            cache_types: [CacheType::F32; 2],
            prompt_chunk: 32,
            split: None,
            draft_split: Split::default(),
            ngrams: false,
            draft_tokens: [0; 2],
            memory: None,
        };
        let devices = three_cards().assuming(Some(megabytes * 1_000_000));
        let models = Models {
            devices,
            folder: deep_model(&folder),
            adapter: None,
            switchable: Vec::new(),
            draft: None,
            options,
        };
        let (room, plan, _) = models.plan(budget).unwrap();
        assert_eq!((plan.devices.len(), room.holds(&plan.needs())), (cards, fits), "{plan:?}");
        assert_eq!((room.main().name(), plan.host.layers), ("sim:gfx1201", 0));
    }
}

#[test]
fn training_takes_as_few_cards_as_it_needs() {
    let (folder, settings) = (TempDir::new().unwrap(), crate::training::full());
    let model = deep_model(&folder);
    let recipe =
        Recipe { config: model.config(), adapter: None, settings: &settings, checkpointing: true, longest_row: 32 };
    // With gradients and two moments, the weights take 3.3 GB.
    for (megabytes, cards) in [(4000, 1), (2000, 2), (1400, 3)] {
        let devices = three_cards().assuming(Some(megabytes * 1_000_000));
        let plan = Planner::of_recipe(&devices, None, recipe, 128).unwrap().plan(None).unwrap();
        assert_eq!((plan.devices.len(), plan.fits(), plan.pass_tokens), (cards, true, 128), "{plan}");
    }
}
