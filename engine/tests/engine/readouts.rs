//! Echoes and embeddings do not depend on how a prompt is cut into passes, and replies to one prompt share its work.

use lanefuse::{DType, Device};
use lanefuse_engine::files::Pooling;
use lanefuse_engine::generate::*;
use lanefuse_engine::model::{Blueprint, Gradients, Portion, Source, Split};
use serde_json::json;

use crate::scheduler::*;
use crate::states::{KEEP, setups};

fn reading(prompt: &[u32], readout: Readout, logprobs: Option<usize>) -> Request {
    Request { readout: Some(readout), logprobs, ..greedy(prompt, 0) }
}

/// All the numbers that a request has read.
fn numbers(reply: Reply) -> Vec<f32> {
    let logprobs = reply.logprobs.iter().flat_map(|of| of.top.iter().map(|&(_, top)| top).chain([of.drawn]));
    logprobs.chain(reply.outcome.unwrap().embedding).collect()
}

#[track_caller]
fn assert_close(ours: &[f32], expected: &[f32]) {
    assert!(!ours.is_empty() && ours.len() == expected.len(), "{} numbers for {}", ours.len(), expected.len());
    let error = ours.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap();
    assert!(error < 1e-3, "they differ by {error}");
}

#[test]
fn chunks_a_warm_cache_and_pauses_change_no_readout() {
    let prompt = text(100, 1);
    let embeddings = [Pooling::None, Pooling::Mean, Pooling::First, Pooling::Last].map(Readout::Embedding);
    let mut requests = Vec::from(embeddings.map(|readout| reading(&prompt, readout, None)));
    requests.extend([1, 3].map(|likeliest| reading(&prompt, Readout::Echo, Some(likeliest))));
    for setup in setups().into_iter().chain([setup()]) {
        // The first request grows until it needs the pages of those that are half read.
        let layout =
            Layout { capacity: CONTEXT, prompt_chunk: 7, readout_rows: 4, host_caches: KEEP, ..setup.layout(4) };
        let mut scheduler = Scheduler::new(&setup.model, None, &setup.tokenizer, layout).unwrap();
        let first = greedy(&[&prompt[..], &text(85, 2)].concat(), 20);
        for request in [&first].into_iter().chain(&requests) {
            scheduler.submit(request.clone()).unwrap();
        }
        let mut replies = drain(&mut scheduler);
        assert_eq!(replies.remove(0).tokens, setup.alone(first).tokens);
        for (reply, request) in replies.into_iter().zip(&requests) {
            assert_close(&numbers(reply), &numbers(setup.alone(request.clone())));
        }
    }
}

#[test]
fn an_echo_has_the_probabilities_that_its_tokens_were_drawn_with() {
    let on_simulator = model_on(&Device::open("sim:gfx1031").unwrap(), DType::F32, json!({}), 1);
    for setup in [setup(), Setup { model: on_simulator, ..setup() }] {
        for likeliest in [0, 1, 2] {
            let drawn = Request { sampler: sampler(3), logprobs: Some(likeliest), ..greedy(&[7], 3) };
            let drawn = setup.alone(drawn);
            let prompt = [&[7], &drawn.tokens[..]].concat();
            let echo = setup.alone(reading(&prompt, Readout::Echo, Some(likeliest)));
            let ids = |reply: &Reply| Vec::from_iter(reply.logprobs.iter().flat_map(|of| &of.top).map(|top| top.0));
            assert_eq!((&echo.tokens, ids(&echo)), (&prompt, ids(&drawn)));
            assert_close(&numbers(echo), &numbers(drawn));
        }
    }
}

#[test]
fn embedded_and_scored_texts_stay_out_of_the_hosts_cache() {
    let (setup, conversation) = (setup(), text(70, 1));
    let layout = Layout { host_caches: HostCacheLimits { prompt_cache_bytes: usize::MAX, ..KEEP }, ..setup.layout(1) };
    let mut scheduler = Scheduler::new(&setup.model, None, &setup.tokenizer, layout).unwrap();
    run(&mut scheduler, greedy(&conversation, 1));
    let readouts = [Readout::Embedding(Pooling::Mean), Readout::Echo, Readout::Embedding(Pooling::Last), Readout::Echo];
    let sizes = Vec::from_iter(readouts.into_iter().zip(2..).map(|(readout, seed)| {
        run(&mut scheduler, reading(&text(70, seed), readout, Some(1)));
        scheduler.load().prompt_cache_bytes
    }));
    assert!(sizes[0] > 0 && sizes == [sizes[0]; 4], "{sizes:?}");
    assert_eq!(run(&mut scheduler, greedy(&conversation, 1)).timings().cached, 69);
}

#[test]
fn readouts_take_as_many_rows_as_fit_in_a_plan_without_them() {
    let setup = setup();
    let rows = |vocabulary, prompt_chunk| {
        let mut config = setup.model.config().clone();
        config.vocabulary = vocabulary;
        let (config, source, gradients) = (&config, Source::Blank, Gradients::None);
        let blueprint =
            Blueprint { config, dtype: DType::F32, positions: CONTEXT, source, lora: None, switchable: &[], gradients };
        let (target, layout) = ((blueprint, Split::default()), Layout { prompt_chunk, ..setup.layout(1) });
        let [without, with] = [false, true].map(|has_readouts| {
            let service = Service { target, draft: None, draft_tokens: 0, has_readouts, layout };
            service.measure(&[Portion::whole(&Device::cpu())]).unwrap()
        });
        assert_eq!(with.needs(), without.needs());
        with.readout_rows
    };
    assert_eq!([rows(512, 128), rows(512, 1)], [32, 1]);
    assert!(rows(1 << 20, 128) < 32);
}

#[test]
fn choices_read_their_prompt_once() {
    let prompt = text(70, 1);
    let choice = |index| Request { sampler: sampler(5).for_choice(index), ..greedy(&prompt, 6) };
    // A recurrent state goes back to its snapshot, 16 tokens before the end.
    for (setup, most_read) in setups().into_iter().zip([1, 16, 1]).chain([(setup(), 1)]) {
        let layout = Layout { host_caches: KEEP, ..setup.layout(3) };
        let mut scheduler = Scheduler::new(&setup.model, None, &setup.tokenizer, layout).unwrap();
        for index in 0..4 {
            scheduler.submit(choice(index)).unwrap();
        }
        for (index, reply) in drain(&mut scheduler).into_iter().enumerate() {
            let own_seed = Request { sampler: sampler(5 + index as u64), ..choice(0) };
            assert_eq!(reply.tokens, setup.alone(own_seed).tokens);
            assert_eq!(reply.timings().prompt, if index == 0 { prompt.len() } else { most_read });
        }
    }
}
