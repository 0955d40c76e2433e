//! Sliding and recurrent layers: rings, snapshots and the host's cache save work, and change no token.

use lanefuse::internal::Random;
use lanefuse::{CacheType, DType, Device};
use lanefuse_engine::Error;
use lanefuse_engine::generate::*;
use serde_json::{Value, json};

use crate::fixtures::{config, with};
use crate::scheduler::*;

pub const KEEP: HostCacheLimits = HostCacheLimits { snapshots: 8, snapshot_step: 0, prompt_cache_bytes: 0 };

pub fn sliding() -> Value {
    json!({
        "model_type": "gemma4_unified_text", "architectures": null, "head_dim": 32, "global_head_dim": 64,
        "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20, "attention_k_eq_v": true,
        "num_global_key_value_heads": 1, "tie_word_embeddings": false,
    })
}

/// With inputs for each layer, and two wide layers that attend to the keys and values of the first two.
pub fn sharing() -> Value {
    let changes = json!({
        "model_type": "gemma4_text", "num_hidden_layers": 4, "num_kv_shared_layers": 2, "use_double_wide_mlp": true,
        "layer_types": (["sliding_attention", "full_attention"].repeat(2)), "attention_k_eq_v": false,
        "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": config()["vocab_size"],
    });
    with(sliding(), changes)
}

pub fn recurrent() -> Value {
    json!({
        "model_type": "qwen3_5_text", "architectures": null, "head_dim": 64,
        "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4,
        "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    })
}

pub fn setups() -> [Setup; 3] {
    [sliding(), recurrent(), sharing()].map(|shape| Setup { model: model(shape, 1), ..setup() })
}

fn keeping<'a>(setup: &'a Setup, slots: usize, host_caches: HostCacheLimits) -> Scheduler<'a> {
    Scheduler::new(&setup.model, None, &setup.tokenizer, Layout { host_caches, ..setup.layout(slots) }).unwrap()
}

/// How many tokens came from the cache. The reply and its probabilities must be those of a cold run.
#[track_caller]
fn cached(setup: &Setup, scheduler: &mut Scheduler, prompt: &[u32], count: usize) -> (usize, Vec<u32>) {
    let request = || Request { logprobs: Some(0), ..greedy(prompt, count) };
    let (reply, cold) = (run(scheduler, request()), setup.alone(request()));
    assert_eq!(reply.tokens, cold.tokens);
    assert!(reply.logprobs.iter().zip(&cold.logprobs).all(|(warm, cold)| (warm.drawn - cold.drawn).abs() < 1e-3));
    (reply.timings().cached, reply.tokens)
}

#[test]
fn an_edit_near_the_end_does_not_reread_the_prompt() {
    let first = text(200, 1);
    let edited = [&first[..196], &text(20, 2)].concat();
    for setup in setups() {
        for slots in [1, 2] {
            let mut scheduler = keeping(&setup, slots, KEEP);
            // The reply is long enough to go round a ring.
            cached(&setup, &mut scheduler, &first, 55);
            assert!((184..=196).contains(&cached(&setup, &mut scheduler, &edited, 8).0));
        }
        let mut forgetful = keeping(&setup, 1, HostCacheLimits::default());
        cached(&setup, &mut forgetful, &first, 55);
        assert_eq!(cached(&setup, &mut forgetful, &edited, 8).0, 0);
    }
}

#[test]
fn a_conversation_goes_on_and_its_last_message_can_be_replaced() {
    for setup in setups() {
        let (mut scheduler, opening) = (keeping(&setup, 1, KEEP), text(70, 1));
        let history = [opening.clone(), cached(&setup, &mut scheduler, &opening, 10).1].concat();
        for seed in [2, 3] {
            let prompt = [history.clone(), text(100, seed)].concat();
            assert!((79..=80).contains(&cached(&setup, &mut scheduler, &prompt, 30).0));
        }
    }
}

#[test]
fn a_long_prompt_has_snapshots_along_its_way() {
    let first = text(250, 1);
    for setup in setups() {
        let mut scheduler = keeping(&setup, 1, HostCacheLimits { snapshot_step: 64, ..KEEP });
        cached(&setup, &mut scheduler, &first, 2);
        let edited = [&first[..170], &text(9, 2)].concat();
        assert!((160..=170).contains(&cached(&setup, &mut scheduler, &edited, 4).0));
    }
}

#[test]
fn a_reply_goes_on_from_its_snapshots_with_the_same_bits() {
    // Snapshots fall due at 75, 150 and 225 tokens. With a ring of 160 the last one reaches back to 164, for which it
    // needs the very token that the step after it overwrites.
    let shapes = [(with(sliding(), json!({"sliding_window": 100})), [164, 150, 75]), (recurrent(), [225, 150, 75])];
    let host_caches = HostCacheLimits { snapshot_step: 75, prompt_cache_bytes: usize::MAX, ..KEEP };
    let request = |prompt: &[u32], count| Request { logprobs: Some(0), ..greedy(prompt, count) };
    let bits = |logprobs: &[Logprobs]| Vec::from_iter(logprobs.iter().map(|of| of.drawn.to_bits()));
    for (device, dtype, slots) in [("cpu", DType::F32, 1), ("cpu", DType::F32, 2), ("sim:gfx1151", DType::BF16, 1)] {
        for (shape, lengths) in &shapes {
            let setup = Setup { model: model_on(&Device::open(device).unwrap(), dtype, shape.clone(), 1), ..setup() };
            let (mut scheduler, prompt) = (keeping(&setup, slots, host_caches), text(10, 1));
            let first = run(&mut scheduler, request(&prompt, 225));
            let tokens = [&prompt[..], &first.tokens].concat();
            for &length in lengths {
                // With one slot this swaps out the conversation, and overwrites its state.
                run(&mut scheduler, greedy(&text(40, length as u64), 1));
                let again = run(&mut scheduler, request(&tokens[..=length], 4));
                assert_eq!(again.timings().cached, length);
                assert_eq!(bits(&again.logprobs), bits(&first.logprobs[length + 1 - prompt.len()..][..4]), "{device}");
            }
        }
    }
}

#[test]
fn a_cancelled_requests_snapshot_survives_the_next_request() {
    let setup = Setup { model: model(with(sliding(), json!({"sliding_window": 100})), 1), ..setup() };
    let (mut scheduler, prompt) = (
        keeping(&setup, 1, HostCacheLimits { snapshot_step: 200, prompt_cache_bytes: usize::MAX, ..KEEP }),
        text(250, 1),
    );
    // The sixth pass takes a snapshot, and swapping out takes another, all of which is still in the slot.
    let id = scheduler.submit(greedy(&prompt, 1)).unwrap();
    assert!((0..6).all(|_| scheduler.step().is_empty()));
    scheduler.cancel(id).unwrap();
    cached(&setup, &mut scheduler, &text(200, 2), 2);
    assert_eq!(cached(&setup, &mut scheduler, &prompt[..151], 8).0, 150);
}

#[test]
fn conversations_wait_on_the_host_within_its_limit() {
    let prompts = [1, 2, 3].map(|seed| text(150, seed));
    for setup in setups().into_iter().chain([setup()]) {
        let mut scheduler = keeping(&setup, 1, HostCacheLimits { prompt_cache_bytes: usize::MAX, ..KEEP });
        let replies = prompts.each_ref().map(|prompt| cached(&setup, &mut scheduler, prompt, 5).1);
        let two = scheduler.load().prompt_cache_bytes;
        let longer = |index: usize| [&prompts[index][..], &replies[index], &[7, 8]].concat();
        assert_eq!([0, 1, 2].map(|index| cached(&setup, &mut scheduler, &longer(index), 5).0), [154; 3]);

        let mut scheduler = keeping(&setup, 1, HostCacheLimits { prompt_cache_bytes: two * 3 / 4, ..KEEP });
        prompts.iter().for_each(|prompt| drop(cached(&setup, &mut scheduler, prompt, 5)));
        assert_eq!(scheduler.load().prompt_cache_bytes, two / 2);
        assert_eq!([1, 0].map(|index| cached(&setup, &mut scheduler, &longer(index), 5).0), [154, 0]);
    }
}

#[test]
fn an_idle_slot_is_swapped_out_before_its_pages_are_taken() {
    let setup = setup();
    let host_caches = HostCacheLimits { prompt_cache_bytes: usize::MAX, ..KEEP };
    let layout = Layout { capacity: CONTEXT, host_caches, cache_types: [CacheType::Q8_0; 2], ..setup.layout(2) };
    let mut scheduler = Scheduler::new(&setup.model, None, &setup.tokenizer, layout).unwrap();
    let [first, _, again] = [1, 2, 1].map(|seed| run(&mut scheduler, greedy(&text(201, seed), 6)));
    assert_eq!((again.timings().cached, again.tokens), (200, first.tokens));
}

#[test]
fn a_ring_takes_the_window_and_one_pass() {
    // The layers that share keys and values take nothing.
    for shape in [sliding(), sharing()] {
        let setup = Setup { model: model(shape, 1), ..setup() };
        let before = setup.model.device().memory_use().in_use;
        let _scheduler = keeping(&setup, 1, KEEP);
        // 19 earlier tokens and a pass of 40 make two pages. Keys and values are f32.
        assert_eq!(setup.model.device().memory_use().in_use - before, 2 * 4 * (64 * 32 + CONTEXT * 64));
    }
}

#[test]
fn crowds_drafts_and_random_edits_change_no_token() {
    for (setup, shape) in setups().into_iter().zip([sliding(), recurrent(), sharing()]) {
        let (mut random, stranger) = (Random::new(5), model(with(shape, json!({"intermediate_size": 32})), 7));
        let mut prompts = vec![text(180, 0)];
        for seed in 1..10 {
            let earlier = prompts[random.range(0..prompts.len())].clone();
            let kept = earlier.len().min(180).saturating_sub(random.pick(&[0, 3, 30, 120, 200]));
            prompts.push([&earlier[..kept], &text(random.range(1..40), seed)].concat());
        }
        let request = |index: usize| Request { ignore_end: false, ..penalised(&prompts[index], 35, index as u64) };
        let expected = Vec::from_iter((0..prompts.len()).map(|index| setup.alone(request(index)).tokens));
        for (capacity, draft) in [(CONTEXT, None), (3 * CONTEXT, Some(&setup.model)), (CONTEXT, Some(&stranger))] {
            let host_caches = HostCacheLimits { snapshots: 3, snapshot_step: 50, prompt_cache_bytes: 1 << 20 };
            let (layout, draft) = (
                Layout { capacity, host_caches, ..setup.layout(3) },
                draft.map(|model| Speculation { draft: Some(model), ngrams: false, min: 0, max: 16 }),
            );
            let mut scheduler = Scheduler::new(&setup.model, draft, &setup.tokenizer, layout).unwrap();
            (0..prompts.len()).for_each(|index| _ = scheduler.submit(request(index)).unwrap());
            let replies = drain(&mut scheduler);
            assert_eq!(Vec::from_iter(replies.iter().map(|reply| reply.tokens.clone())), expected);
            let totals = scheduler.load().totals;
            assert!(totals.cached > 0 && (totals.drafted > 0) == draft.is_some(), "{totals:?}");
            if capacity > CONTEXT {
                // The model guesses its own tokens, and is wrong only past a reply's end token.
                let whole = Vec::from_iter(replies.iter().map(Reply::timings).filter(|of| of.predicted == 35));
                assert!(!whole.is_empty() && whole.iter().all(|of| of.accepted == of.drafted), "{whole:?}");
            }
        }
    }
}

#[test]
fn a_pass_that_fails_half_way_leaves_no_mark_on_a_state() {
    // The wide feed-forward runs out of memory after the first layer's state has taken the tokens in.
    let setup = Setup { model: model(with(recurrent(), json!({"intermediate_size": 16384})), 1), ..setup() };
    let expected = setup.alone(greedy(&text(3, 1), 9)).tokens;
    let layout = Layout { prompt_chunk: CONTEXT, ..setup.layout(2) };
    let mut scheduler = Scheduler::new(&setup.model, None, &setup.tokenizer, layout).unwrap();
    setup.model.device().set_memory_limit(setup.model.device().memory_use().reserved + (6 << 20));
    scheduler.submit(greedy(&text(3, 1), 9)).unwrap();
    let steps = (0..4).flat_map(|_| scheduler.step());
    let start =
        Vec::from_iter(steps.map(|(_, event)| if let Event::Token(token) = event { token.id } else { panic!() }));
    scheduler.submit(greedy(&text(250, 2), 5)).unwrap();
    let replies = drain(&mut scheduler);
    assert_eq!([start, replies[0].tokens.clone()].concat(), expected);
    assert!(matches!(replies[1].error, Some(Error::Device(_))), "{:?}", replies[1]);
}
