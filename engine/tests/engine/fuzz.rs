//! Random replies for the parser, and random schemas for the grammar. `ci/release fuzz` runs each for ten minutes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use lanefuse::internal::Random;
use lanefuse_engine::generate::Vocabulary;
use lanefuse_engine::reply::*;
use lanefuse_engine::text::{Thinking, ThoughtFormat};

use crate::fixtures::*;
use crate::random_requests::{pick, schema, text};
use crate::replies::parse;

fn random_shape(random: &mut Random, depth: usize) -> Shape {
    let format = pick(random, &[CallFormat::Tagged, CallFormat::Bare, CallFormat::Elements, CallFormat::Gemma]);
    let marks = if format == CallFormat::Gemma { ThoughtFormat::Channel } else { ThoughtFormat::Tags };
    let names = ["f".into(), text(random, 2)];
    let tools = names.map(|name| Tool { name, parameters: schema(random, depth) }).into();
    let calls = Calls { format, tools, required: pick(random, &[true, false]), parallel: pick(random, &[true, false]) };
    Shape {
        thinking: pick(random, &[Thinking::No, Thinking::Maybe(marks), Thinking::Open(marks)]),
        calls: Some(calls),
        schema: None,
    }
}

/// Any text comes apart, and in the same way wherever it is split.
fn try_parser(random: &mut Random) {
    let (mut shape, reply) = (random_shape(random, 1), text(random, 30));
    // A name that holds another format's marks makes a reply ambiguous.
    shape.calls.as_mut().unwrap().tools[1].name = "f2".into();
    let whole = parse(&shape, [reply.clone()]);
    assert_eq!(parse(&shape, reply.chars().map(String::from)), whole, "{reply:?} for {shape:?}");
}

/// Any tools get a grammar, and the same schema for the reply gets one or an error. Random tokens never fail.
fn try_schemas(random: &mut Random, vocabulary: &Vocabulary) {
    let shape = random_shape(random, 3);
    let mut constraint =
        vocabulary.constraint_for(&shape).unwrap_or_else(|error| panic!("{error} for {shape:?}")).unwrap();
    for _ in 0..2000 {
        constraint.try_push(random.range(0..270) as u32).unwrap();
    }
    let schema = Some(shape.calls.unwrap().tools.remove(0).parameters);
    if let Err(error) = vocabulary.constraint_for(&Shape { schema, ..Shape::default() }) {
        assert!(error.to_string().contains("schema"), "{error}");
    }
}

fn run(seeds: impl Iterator<Item = u64>, attempt: impl Fn(&mut Random)) {
    let (mut count, mut slowest) = (0, (Duration::ZERO, 0));
    for seed in seeds {
        let start = Instant::now();
        assert!(catch_unwind(AssertUnwindSafe(|| attempt(&mut Random::new(seed)))).is_ok(), "with the seed {seed}");
        (count, slowest) = (count + 1, slowest.max((start.elapsed(), seed)));
    }
    println!("{count} cases passed; the slowest took {:?}, with the seed {}", slowest.0, slowest.1);
}

fn ten_minutes_of_new_seeds() -> impl Iterator<Item = u64> {
    let (first, start) = (SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64, Instant::now());
    (first..).take_while(move |_| start.elapsed() < Duration::from_secs(600))
}

fn vocabulary() -> Vocabulary {
    Vocabulary::new(Arc::new(tokenizer(CHATML)))
}

#[test]
fn the_parser_takes_any_text() {
    run(0..20_000, try_parser);
}

#[test]
fn any_schema_of_a_tool_gets_a_grammar() {
    let vocabulary = vocabulary();
    run(0..300, |random| try_schemas(random, &vocabulary));
}

#[test]
#[ignore = "takes ten minutes"]
fn long_run_of_the_parser() {
    run(ten_minutes_of_new_seeds(), try_parser);
}

#[test]
#[ignore = "takes ten minutes"]
fn long_run_of_schemas() {
    let vocabulary = vocabulary();
    run(ten_minutes_of_new_seeds(), |random| try_schemas(random, &vocabulary));
}
