//! What shares a batch, a cache or a draft model with a request changes none of its tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use lanefuse::internal::Random;
use lanefuse::{CacheType, DType, Device, PAGE_TOKENS, Sampling};
use lanefuse_engine::Error;
use lanefuse_engine::architecture::ModelConfig;
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::generate::*;
use lanefuse_engine::model::{Blueprint, Gradients, Model, Source};
use lanefuse_engine::text::{StopStrings, Tokenizer};
use serde_json::{Value, json};

use crate::fixtures::*;

pub const CONTEXT: usize = 256;

pub struct Setup {
    pub model: Model,
    pub tokenizer: Arc<Tokenizer>,
}

pub fn setup() -> Setup {
    Setup { model: model(json!({}), 1), tokenizer: Arc::new(tokenizer(CHATML)) }
}

pub fn model(changes: Value, seed: u64) -> Model {
    model_on(&Device::cpu(), DType::F32, changes, seed)
}

pub fn model_on(device: &Device, dtype: DType, changes: Value, seed: u64) -> Model {
    let folder = model_folder(json!({}));
    let shape =
        json!({"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2});
    write_json(folder.path().join("config.json"), &with(with(config(), shape), changes));
    let config = &ModelConfig::read(&folder.path().join("config.json")).unwrap();
    let (source, gradients) = (Source::Random(seed), Gradients::None);
    Model::new(device, Blueprint { config, dtype, positions: CONTEXT, source, lora: None, switchable: &[], gradients })
        .unwrap()
}

#[derive(Debug, Default)]
pub struct Reply {
    pub tokens: Vec<u32>,
    pub text: String,
    pub logprobs: Vec<Logprobs>,
    pub outcome: Option<Outcome>,
    pub error: Option<Error>,
}

impl Reply {
    pub fn timings(&self) -> Timings {
        self.outcome.as_ref().unwrap().timings
    }
}

/// Steps until all is done. The replies are in the order of their requests.
pub fn drain(scheduler: &mut Scheduler) -> Vec<Reply> {
    let mut replies = BTreeMap::<_, Reply>::new();
    for step in 0.. {
        assert!(step < 5000, "the scheduler is stuck");
        if scheduler.is_idle() {
            break;
        }
        for (id, event) in scheduler.step() {
            let reply = replies.entry(id).or_default();
            assert!(reply.outcome.is_none() && reply.error.is_none(), "an event follows the last");
            match event {
                Event::Token(token) => {
                    reply.tokens.push(token.id);
                    reply.text += &token.text;
                    reply.logprobs.extend(token.logprobs);
                }
                Event::Done(outcome) => reply.outcome = Some(outcome),
                Event::Failed(error) => reply.error = Some(error),
            }
        }
    }
    replies.into_values().collect()
}

pub fn run(scheduler: &mut Scheduler, request: Request) -> Reply {
    scheduler.submit(request).unwrap();
    drain(scheduler).remove(0)
}

impl Setup {
    pub fn layout(&self, slots: usize) -> Layout {
        Layout { slots, capacity: slots * CONTEXT, prompt_chunk: 40, ..Layout::single(&self.model, CONTEXT) }
    }

    pub fn scheduler<'a>(&'a self, slots: usize, draft: Option<&'a Model>) -> Scheduler<'a> {
        let draft = draft.map(|model| Speculation { draft: Some(model), ngrams: false, min: 2, max: 16 });
        Scheduler::new(&self.model, draft, &self.tokenizer, self.layout(slots)).unwrap()
    }

    /// With an empty cache, no draft, and the whole prompt in one pass.
    pub fn alone(&self, request: Request) -> Reply {
        let layout = Layout::single(&self.model, CONTEXT);
        run(&mut Scheduler::new(&self.model, None, &self.tokenizer, layout).unwrap(), request)
    }
}

pub fn text(length: usize, seed: u64) -> Vec<u32> {
    let mut random = Random::new(seed);
    (0..length).map(|_| random.range(0..256) as u32).collect()
}

pub fn greedy(prompt: &[u32], count: usize) -> Request {
    Request { ignore_end: true, ..Request::new(prompt.into(), count, Sampler::greedy()) }
}

pub fn sampler(seed: u64) -> Sampler {
    let settings = Sampling::unfiltered();
    Sampler::new(settings, 0, seed).unwrap()
}

pub fn penalised(prompt: &[u32], count: usize, seed: u64) -> Request {
    let settings = Sampling::default().repeat_penalty(1.3).frequency_penalty(0.2);
    Request { sampler: Sampler::new(settings, 8, seed).unwrap(), ..greedy(prompt, count) }
}

#[test]
fn other_clients_drafts_and_a_full_cache_change_no_token() {
    let (setup, stranger) = (setup(), model(json!({}), 7));
    let request = |index: u64| {
        // They share starts of several lengths.
        let prompt = [text([0, 31, 70][index as usize % 3], 0), text(1 + 9 * index as usize, index + 1)].concat();
        if index.is_multiple_of(2) { greedy(&prompt, 45) } else { penalised(&prompt, 45, index) }
    };
    let expected = Vec::from_iter((0..9).map(|index| setup.alone(request(index)).tokens));
    assert!(expected.iter().all(|tokens| tokens.len() == 45) && expected[0] != expected[2]);
    for capacity in [4 * CONTEXT, CONTEXT] {
        for draft in [None, Some(&setup.model), Some(&stranger)] {
            let (layout, draft) = (
                setup.layout(4),
                draft.map(|model| Speculation { draft: Some(model), ngrams: false, min: 0, max: 16 }),
            );
            let mut scheduler =
                Scheduler::new(&setup.model, draft, &setup.tokenizer, Layout { capacity, ..layout }).unwrap();
            for index in 0..9 {
                scheduler.submit(request(index)).unwrap();
            }
            assert_eq!(Vec::from_iter(drain(&mut scheduler).into_iter().map(|reply| reply.tokens)), expected);
            let load = scheduler.load();
            assert!(load.requests_in_passes > load.passes && load.totals.cached > 0, "{load:?}");
            assert_eq!(load.totals.drafted > 0, draft.is_some());
        }
    }
}

#[test]
fn a_shared_start_comes_from_the_cache_to_the_token() {
    let (setup, first) = (setup(), text(200, 1));
    for slots in [1, 3] {
        let mut scheduler = setup.scheduler(slots, None);
        run(&mut scheduler, greedy(&first, 4));
        for shared in [196, 2 * PAGE_TOKENS, PAGE_TOKENS + 5, 3] {
            let prompt = [&first[..shared], &[256][..], &text(19, shared as u64)].concat();
            let reply = run(&mut scheduler, greedy(&prompt, 8));
            assert_eq!((reply.timings().cached, reply.timings().prompt), (shared, 20));
            assert_eq!(reply.tokens, setup.alone(greedy(&prompt, 8)).tokens);
        }
        assert_eq!(run(&mut scheduler, Request { reuse_cache: false, ..greedy(&first, 1) }).timings().cached, 0);
        assert_eq!(run(&mut scheduler, greedy(&first, 1)).timings().cached, 199);
    }
}

#[test]
fn a_copied_page_of_a_quantised_cache_gives_the_same_probabilities() {
    let (setup, prompt) = (setup(), text(50, 2));
    let layout = Layout { cache_types: [CacheType::Q8_0, CacheType::Q4_0], prompt_chunk: 49, ..setup.layout(2) };
    let mut scheduler = Scheduler::new(&setup.model, None, &setup.tokenizer, layout).unwrap();
    let [first, second] =
        [80, 3].map(|count| run(&mut scheduler, Request { logprobs: Some(0), ..greedy(&prompt, count) }));
    assert_eq!((second.outcome.as_ref().unwrap().slot, second.timings().cached), (1, 49));
    assert!(first.logprobs.iter().zip(&second.logprobs).all(|(first, second)| first.drawn == second.drawn));
}

#[test]
fn a_draft_that_is_the_target_is_always_right_even_when_sampling() {
    let setup = setup();
    let mut scheduler = setup.scheduler(1, Some(&setup.model));
    let request = Request { ignore_end: false, ..penalised(&text(60, 3), 100, 5) };
    let timings = run(&mut scheduler, request).timings();
    assert!(timings.drafted > 20 && timings.accepted == timings.drafted, "{timings:?}");
    assert!(3 * scheduler.load().passes < timings.predicted);
}

#[test]
fn sampling_with_a_draft_keeps_the_targets_distribution() {
    const DRAWS: u64 = 600;
    let (setup, stranger, prompt) = (setup(), model(json!({"num_hidden_layers": 1}), 1), text(5, 4));
    // The second token is the first that the draft draft tokens. Its probabilities are summed over what came before it.
    let mut scheduler = setup.scheduler(32, Some(&stranger));
    for seed in 0..DRAWS {
        let request = Request { logprobs: Some(MAX_LOGPROBS), ..Request::new(prompt.clone(), 4, sampler(seed)) };
        scheduler.submit(request).unwrap();
    }
    let ranks = [0..1, 1..3, 3..10, 10..30, 30..100];
    let (mut seen, mut expected) = ([0.0; 5], [0.0; 5]);
    for reply in drain(&mut scheduler).iter().filter(|reply| reply.tokens.len() > 1) {
        for (bin, top) in ranks.iter().map(|ranks| &reply.logprobs[1].top[ranks.clone()]).enumerate() {
            seen[bin] += f32::from(top.iter().any(|&(token, _)| token == reply.tokens[1]));
            expected[bin] += top.iter().map(|(_, logprob)| logprob.exp()).sum::<f32>();
        }
    }
    let chi_square: f32 = seen.iter().zip(expected).map(|(seen, expected)| (seen - expected).powi(2) / expected).sum();
    // One in a thousand fair runs passes 20.5.
    assert!(chi_square < 20.5, "{seen:?} against {expected:?}");
    let totals = scheduler.load().totals;
    assert!(0 < totals.accepted && totals.accepted < totals.drafted, "{totals:?}");
}

#[test]
fn either_model_may_have_spare_rows_but_not_other_tokens() {
    let (small, padded) = (setup(), Setup { model: model(json!({"vocab_size": 288 + 128}), 1), ..setup() });
    for (target, draft) in [(&padded, &small), (&small, &padded)] {
        let reply = run(&mut target.scheduler(1, Some(&draft.model)), greedy(&text(20, 5), 60));
        assert_eq!(reply.tokens, target.alone(greedy(&text(20, 5), 60)).tokens);
        assert!(reply.timings().drafted > 0);
    }
    check_draft_tokens(&small.tokenizer, &padded.tokenizer).unwrap();
    let folder = model_folder(json!({}));
    let path = folder.path().join("tokenizer.json");
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace("<|eom_id|>", "<other>")).unwrap();
    let other = ModelFolder::open(folder.path()).unwrap().tokenizer().unwrap();
    assert_refused(check_draft_tokens(&small.tokenizer, &other), &["draft model", "269", "<other>"]);
}

#[test]
fn a_cancelled_request_frees_its_slot_or_its_place() {
    let setup = setup();
    let mut scheduler = setup.scheduler(1, None);
    let [running, waiting, _] = [1, 2, 3].map(|seed| scheduler.submit(greedy(&text(10, seed), 30)).unwrap());
    assert_eq!(scheduler.step().len(), 1);
    assert_eq!(scheduler.cancel(running).unwrap().predicted, 1);
    assert!(scheduler.cancel(waiting).is_none());
    let [reply] = &drain(&mut scheduler)[..] else { panic!("one request is left") };
    assert_eq!(reply.tokens, setup.alone(greedy(&text(10, 3), 30)).tokens);
}

#[test]
fn a_request_that_fails_takes_no_other_down() {
    let setup = Setup { model: model(json!({"intermediate_size": 16384, "num_hidden_layers": 1}), 1), ..setup() };
    let layout = Layout { prompt_chunk: CONTEXT, ..setup.layout(3) };
    let mut scheduler = Scheduler::new(&setup.model, None, &setup.tokenizer, layout).unwrap();
    let expected = run(&mut scheduler, greedy(&text(3, 1), 5)).tokens;
    setup.model.device().set_memory_limit(setup.model.device().memory_use().reserved + (4 << 20));

    let nothing_allowed = (0..288).map(|token| (token, f32::NEG_INFINITY)).collect();
    let constraint = Some(Vocabulary::new(setup.tokenizer.clone()).constraint("start: \"a\"".into()).unwrap());
    scheduler.submit(greedy(&text(250, 2), 5)).unwrap();
    scheduler.submit(Request { logit_bias: nothing_allowed, constraint, ..greedy(&[1], 5) }).unwrap();
    scheduler.submit(greedy(&text(3, 1), 5)).unwrap();
    let replies = drain(&mut scheduler);
    assert!(matches!(replies[0].error, Some(Error::Device(_))), "{:?}", replies[0]);
    assert!(matches!(replies[1].error, Some(Error::Setting(_))), "{:?}", replies[1]);
    assert_eq!(replies[2].tokens, expected);
}

#[test]
fn replies_end_at_their_limits_and_bad_requests_are_refused() {
    let setup = setup();
    let mut scheduler = setup.scheduler(1, Some(&setup.model));
    let mut end = |request| {
        let reply = run(&mut scheduler, request);
        (reply.tokens.len(), reply.text.is_empty(), reply.outcome.unwrap().finish)
    };
    assert_eq!(end(greedy(&text(CONTEXT - 9, 1), 100)), (9, false, Finish::Context));
    assert_eq!(end(greedy(&text(9, 1), 0)), (0, true, Finish::Limit));
    let ending = || Request { logit_bias: vec![(setup.tokenizer.stop_tokens()[0], 100.0)], ..greedy(&[1], 7) };
    assert_eq!(end(ending()), (7, false, Finish::Limit));
    assert_eq!(end(Request { ignore_end: false, ..ending() }), (1, true, Finish::End));

    assert_refused(scheduler.submit(greedy(&text(CONTEXT, 1), 1)), &["256 tokens", "ctx_size"]);
    assert_refused(scheduler.submit(greedy(&[], 1)), &["empty"]);
    assert_refused(scheduler.submit(greedy(&[288], 1)), &["token 288"]);
    assert_refused(scheduler.submit(Request { logit_bias: vec![(999, 1.0)], ..greedy(&[1], 1) }), &["token 999"]);
    assert_refused(scheduler.submit(Request { logprobs: Some(101), ..greedy(&[1], 1) }), &["limit is 100"]);
}

#[test]
fn characters_and_stop_strings_may_be_split_over_tokens() {
    let mut stops = StopStrings::new(vec!["END".into(), String::new()]).unwrap();
    let pushed = ["xE", "N", "Dy"].map(|piece| stops.push(piece));
    assert_eq!(pushed, [("x".into(), None), (String::new(), None), (String::new(), Some("END".into()))]);

    // A grammar makes the model spell this out, a byte a token.
    let setup = setup();
    let vocabulary = Vocabulary::new(setup.tokenizer.clone());
    for (stop, text, finish) in [("€D", "5€E", Finish::Stop("€D".into())), ("y!", "5€E€Dy", Finish::End)] {
        let constraint = Some(vocabulary.constraint("start: \"5€E€Dy\"".into()).unwrap());
        let stops = StopStrings::new(vec![stop.into()]).unwrap();
        let reply = setup.alone(Request { constraint, stops, ..greedy(&[1], 20) });
        assert_eq!(reply.tokens[1..4], [0xe2, 0x82, 0xac]);
        assert_eq!((reply.text.as_str(), reply.outcome.unwrap().finish), (text, finish));
    }
}
