//! Requests for different adapters share passes, and each gets what a model with its adapter alone gives.

use std::path::PathBuf;

use lanefuse::internal::profile;
use lanefuse::{DType, Device, QuantType};
use lanefuse_engine::files::{Adapter, ModelFolder, SwitchableAdapter};
use lanefuse_engine::generate::*;
use lanefuse_engine::model::{Blueprint, Gradients, Lora, Model, Portion, Source, Split};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::families::qwen35moe;
use crate::fixtures::*;
use crate::scheduler::*;
use crate::states::{recurrent, sharing, sliding};
use crate::tiny_model::write_adapter;

/// Each adapter's rank and targets.
const ADAPTERS: [(usize, &[&str]); 4] =
    [(16, &["all-linear"]), (3, &["q_proj", "v_proj"]), (9, &["all-linear"]), (1, &["up_proj", "o_proj"])];

struct Files {
    folder: TempDir,
    base: ModelFolder,
}

impl Files {
    fn new(changes: Value) -> Self {
        let folder = model_folder(json!({}));
        let shape =
            json!({"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2});
        write_json(folder.path().join("config.json"), &with(with(config(), shape), changes));
        let files = Self { base: ModelFolder::open(folder.path()).unwrap(), folder };
        for (id, (rank, targets)) in ADAPTERS.into_iter().enumerate() {
            write_adapter(&files.adapter(id), &files.base, rank, targets, id as u64);
        }
        files
    }

    fn adapter(&self, id: usize) -> PathBuf {
        self.folder.path().join(id.to_string())
    }

    fn setup(&self, devices: &[Device], lora: Option<Lora>, switchable: &[SwitchableAdapter]) -> Setup {
        let (config, source, gradients) = (self.base.config(), Source::Random(1), Gradients::None);
        let blueprint =
            Blueprint { config, dtype: DType::F32, positions: CONTEXT, source, lora, switchable, gradients };
        let portions = Vec::from_iter(devices.iter().map(Portion::whole));
        Setup { model: Model::over(&portions, blueprint, Split::default()).unwrap(), ..setup() }
    }

    fn with_all(&self, devices: &[Device]) -> Setup {
        let open = |id| SwitchableAdapter::open(&self.adapter(id), &self.base).unwrap();
        self.setup(devices, None, &[0, 1, 2, 3].map(open))
    }

    /// On the CPU, with an adapter that always applies. An `id` past the last gives the bare base.
    fn with_one(&self, id: usize) -> Setup {
        let adapter = (id < ADAPTERS.len()).then(|| Adapter::open(&self.adapter(id), self.base.config()).unwrap());
        self.setup(&[Device::cpu()], adapter.as_ref().map(Lora::Saved), &[])
    }
}

fn plain(prompt: &[u32]) -> Request {
    Request { logprobs: Some(0), ..greedy(prompt, 8) }
}

/// An `id` past the last chooses none.
fn choosing(id: usize, prompt: &[u32]) -> Request {
    let adapters = if id < ADAPTERS.len() { AdapterChoice::only(id) } else { AdapterChoice::default() };
    Request { adapters, ..plain(prompt) }
}

#[track_caller]
fn assert_same(found: &Reply, expected: &Reply) {
    assert_eq!((&found.tokens, found.logprobs.len()), (&expected.tokens, 8), "{:?}", found.error);
    for (found, expected) in found.logprobs.iter().zip(&expected.logprobs) {
        assert!((found.drawn - expected.drawn).abs() < 1e-3, "{} is not {}", found.drawn, expected.drawn);
    }
}

#[test]
fn eight_clients_on_four_adapters_each_get_what_that_adapter_gives_alone() {
    // Two more clients use the bare base. All prompts start alike, for more than a page.
    let prompt = |client: usize| [text(35, 0), text(1 + client, client as u64 + 1)].concat();
    let (draft, simulated) = (model(json!({}), 1), || vec![Device::open("sim:gfx1201").unwrap()]);
    for (shape, devices, draft) in [
        (json!({}), vec![Device::cpu()], None),
        (json!({}), simulated(), None),
        (json!({}), vec![Device::cpu(), Device::cpu()], Some(&draft)),
        (recurrent(), simulated(), None),
        (sharing(), vec![Device::cpu()], None),
    ] {
        let files = Files::new(shape);
        let (setup, alone) = (files.with_all(&devices), [0, 1, 2, 3, 4].map(|id| files.with_one(id)));
        let mut scheduler = setup.scheduler(10, draft);
        for client in 0..10 {
            scheduler.submit(choosing(client % 5, &prompt(client))).unwrap();
        }
        let replies = drain(&mut scheduler);
        assert_eq!(replies.len(), 10);
        for (client, reply) in replies.iter().enumerate() {
            assert_same(reply, &alone[client % 5].alone(plain(&prompt(client))));
            assert!(client % 5 == 4 || reply.tokens != alone[4].alone(plain(&prompt(client))).tokens);
        }
        let load = scheduler.load();
        assert!(load.requests_in_passes > 3 * load.passes, "{load:?}");
        assert_eq!(load.totals.drafted > 0, draft.is_some());
    }
}

#[test]
fn a_cached_prefix_serves_only_the_same_adapters_at_the_same_scales() {
    let host_caches = HostCacheLimits { snapshots: 8, snapshot_step: 0, prompt_cache_bytes: usize::MAX };
    let choices: [&[f32]; 5] = [&[], &[1.0], &[0.0, 1.0], &[0.5], &[1.0, 1.0]];
    let request = |scales| Request { adapters: AdapterChoice::from_scales(scales).unwrap(), ..plain(&text(70, 1)) };
    for shape in [json!({}), sliding(), recurrent()] {
        let setup = Files::new(shape).with_all(&[Device::cpu()]);
        let cold = choices.map(|scales| setup.alone(request(scales)));
        // With one slot the prefixes come from the host's memory, and with five from the slots.
        for slots in [1, 5] {
            let layout = Layout { host_caches, ..setup.layout(slots) };
            let mut scheduler = Scheduler::new(&setup.model, None, &setup.tokenizer, layout).unwrap();
            for cached in [0..=0, 54..=69] {
                for (scales, cold) in choices.into_iter().zip(&cold) {
                    let reply = run(&mut scheduler, request(scales));
                    assert!(cached.contains(&reply.timings().cached), "{scales:?}: {:?}", reply.timings());
                    assert_same(&reply, cold);
                }
            }
        }
    }
}

#[test]
fn a_pass_takes_two_launches_for_each_linear_layer_however_many_adapters_it_uses() {
    let device = Device::open("sim:gfx1031").unwrap();
    let setup = Files::new(json!({})).with_all(std::slice::from_ref(&device));
    let launches = |ids: [usize; 4]| {
        let mut scheduler = setup.scheduler(4, None);
        for (id, seed) in ids.into_iter().zip(0..) {
            scheduler.submit(choosing(id, &text(3, seed))).unwrap();
        }
        let (_, kernels) = profile(&device, || scheduler.step()).unwrap();
        kernels.iter().map(|kernel| kernel.launches).sum::<usize>()
    };
    // There are two layers, of four linear layers each.
    assert_eq!([[0; 4], [0, 1, 2, 3]].map(launches), [launches([4; 4]) + 2 * 4 * 2; 2]);
}

#[test]
fn an_adapter_of_a_shared_expert_costs_other_requests_no_launch() {
    let shape = json!({
        "model_type": "qwen3_5_moe_text", "hidden_size": 64, "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    });
    let (files, device) =
        (Files::new(with(with(qwen35moe(), recurrent()), shape)), Device::open("sim:gfx1031").unwrap());
    let config = files.base.config().in_quant_type(QuantType::Q8_0);
    let adapter = [SwitchableAdapter::open(&files.adapter(0), &files.base).unwrap()];
    let launches = |switchable, id| {
        let (config, source, gradients) = (&config, Source::Random(1), Gradients::None);
        let blueprint =
            Blueprint { config, dtype: DType::F32, positions: CONTEXT, source, lora: None, switchable, gradients };
        let setup = Setup { model: Model::new(&device, blueprint).unwrap(), ..setup() };
        let mut scheduler = setup.scheduler(1, None);
        scheduler.submit(choosing(id, &[1])).unwrap();
        let (_, kernels) = profile(&device, || scheduler.step()).unwrap();
        kernels.iter().map(|kernel| kernel.launches).sum::<usize>()
    };
    let bare = launches(&[], 4);
    assert_eq!(launches(&adapter, 4), bare);
    // With the adapter, the experts are not fused, which costs more than its own two launches for each linear layer.
    assert!(launches(&adapter, 0) > bare + 2 * 4 * 2);
}

#[test]
fn requests_with_one_prompt_and_different_adapters_do_not_wait_for_each_other() {
    let setup = Files::new(json!({})).with_all(&[Device::cpu()]);
    let mut scheduler = setup.scheduler(5, None);
    for id in 0..5 {
        scheduler.submit(choosing(id, &text(8, 1))).unwrap();
    }
    assert_eq!(scheduler.step().len(), 5);
}

#[test]
fn an_unknown_adapter_or_a_scale_that_would_overflow_is_refused() {
    let setup = Files::new(json!({})).with_all(&[Device::cpu()]);
    let request = Request { adapters: AdapterChoice::only(4), ..plain(&[1]) };
    assert_refused(setup.scheduler(1, None).submit(request), &["no adapter 4"]);
    assert_refused(AdapterChoice::from_scales(&[1.0, f32::NAN]), &["adapter 1", "finite"]);
    assert_refused(AdapterChoice::from_scales(&[-1e38]), &["-1e38", "from -1000 to 1000"]);
}
