//! Draft tokens from n-grams save passes where a reply repeats its context, and change nothing in it.

use lanefuse::Sampling;
use lanefuse_engine::generate::*;
use lanefuse_engine::text::StopStrings;
use serde_json::json;

use crate::scheduler::*;
use crate::states::{recurrent, sliding};

const PASSAGE: &str = "Wide rivers carry pale mud down to a quiet gulf, 40 km off; boats then haul it back by night.";
const NGRAMS: Speculation = Speculation { draft: None, ngrams: true, min: 0, max: 15 };

/// After the passage, a grammar makes the model write `reply`, a byte a token.
fn dictated(setup: &Setup, reply: &str) -> Request {
    let constraint = Vocabulary::new(setup.tokenizer.clone()).constraint(format!("start: {reply:?}")).unwrap();
    let prompt = Vec::from_iter(PASSAGE.bytes().map(u32::from));
    Request { constraint: Some(constraint), ..greedy(&prompt, 150) }
}

/// Most of its draws are one token, so it repeats itself for a while, and then by chance does not.
fn stammering(seed: u64) -> Request {
    let sampler = Sampler::new(Sampling::unfiltered().frequency_penalty(0.05), 8, seed).unwrap();
    Request { sampler, logit_bias: vec![(97, 34.0), (98, 30.0)], ..greedy(&text(30, seed), 70) }
}

#[test]
fn a_copied_passage_takes_few_passes_and_an_unrelated_reply_no_extra_row() {
    let setup = setup();
    let mut scheduler = Scheduler::new(&setup.model, Some(NGRAMS), &setup.tokenizer, setup.layout(1)).unwrap();
    let copy = run(&mut scheduler, dictated(&setup, PASSAGE));
    let (timings, passes) = (copy.timings(), scheduler.load().passes);
    assert_eq!((copy.text.as_str(), timings.predicted), (PASSAGE, PASSAGE.len()));
    assert!(3 * passes < timings.predicted, "{passes} passes: {timings:?}");
    // The slot's next request has another context.
    let other = run(&mut scheduler, dictated(&setup, "Nothing of this sentence was there before it."));
    assert_eq!(other.timings().drafted, 0);
}

#[test]
fn no_kind_of_layer_request_or_company_changes_a_reply() {
    for shape in [json!({}), sliding(), recurrent()] {
        let (setup, stranger) = (Setup { model: model(shape.clone(), 1), ..setup() }, model(shape, 7));
        let requests = || {
            let stops = StopStrings::new(vec!["then h".into()]).unwrap();
            [
                dictated(&setup, &PASSAGE.replace("gulf", "bay")),
                Request { stops, ..dictated(&setup, PASSAGE) },
                Request { max_tokens: 57, ..dictated(&setup, PASSAGE) },
                stammering(1),
                stammering(2),
                Request { prompt: vec![97; CONTEXT - 20], ..stammering(3) },
            ]
            .map(|request| Request { logprobs: Some(0), ..request })
        };
        let expected = requests().map(|request| setup.alone(request));
        for (capacity, draft) in [(3 * CONTEXT, None), (CONTEXT, None), (3 * CONTEXT, Some(&stranger))] {
            let (speculation, layout) = (Speculation { draft, ..NGRAMS }, Layout { capacity, ..setup.layout(3) });
            let mut scheduler = Scheduler::new(&setup.model, Some(speculation), &setup.tokenizer, layout).unwrap();
            requests().into_iter().for_each(|request| _ = scheduler.submit(request).unwrap());
            let replies = drain(&mut scheduler);
            assert_eq!(replies.len(), expected.len());
            for (reply, alone) in replies.iter().zip(&expected) {
                let finish = |reply: &Reply| reply.outcome.clone().unwrap().finish;
                assert_eq!((&reply.tokens, &reply.text, finish(reply)), (&alone.tokens, &alone.text, finish(alone)));
                // A grammar would hide a wrong cache, but the model's own probabilities do not.
                let mut pairs = reply.logprobs.iter().zip(&alone.logprobs);
                assert!(pairs.all(|(ours, alone)| (ours.drawn - alone.drawn).abs() < 1e-3));
            }
            for kind in replies.chunks(3) {
                let [drafted, accepted] = [|of: Timings| of.drafted, |of: Timings| of.accepted]
                    .map(|count| kind.iter().map(Reply::timings).map(count).sum::<usize>());
                assert!(10 < accepted && accepted < drafted, "{accepted} of {drafted}");
            }
        }
    }
}
