//! Continues many sequences at once: requests go into a [`Scheduler`], and each of its steps gives [`Event`]s.

mod adapter_choice;
mod batch;
mod constraint;
mod draft;
mod generator;
mod host_prompt_cache;
mod layout;
mod line_limits;
mod logits;
mod ngram;
mod paged;
mod plan;
mod readout;
mod sampler;
mod sampling_settings;
mod scheduler;
mod speculation;
mod state_checkpoints;
mod task;

use std::time::Duration;

pub use adapter_choice::AdapterChoice;
pub use batch::{Answer, Answering};
pub use constraint::{Constraint, Vocabulary};
pub use draft::check_draft_tokens;
pub use generator::Generator;
pub use layout::{HostCacheLimits, Layout};
pub use line_limits::LineLimits;
pub use plan::{Service, ServingPlan, Share};
pub use readout::Readout;
pub use sampler::{Logprobs, Sampler};
pub use sampling_settings::{SamplingSettings, random_seed};
pub use scheduler::{Load, Scheduler, SlotUse};
use serde_json::{Map, Value, json};
pub use speculation::Speculation;

use crate::text::StopStrings;
use crate::{Error, Result};

/// The most alternatives that a request may ask to see for each token.
pub const MAX_LOGPROBS: usize = 100;

/// A prompt, and how to go on from it.
#[derive(Clone)]
pub struct Request {
    /// At least one token, and fewer than the context.
    pub prompt: Vec<u32>,
    /// The most tokens to generate.
    pub max_tokens: usize,
    /// Draws them.
    pub sampler: Sampler,
    /// Texts that end the reply, and are left out of it.
    pub stops: StopStrings,
    /// Tokens that end it, besides the model's own.
    pub end_tokens: Vec<u32>,
    /// Lines that end it.
    pub line_limits: LineLimits,
    /// Never draws a token that would end the reply.
    pub ignore_end: bool,
    /// Is added to these tokens' logits.
    pub logit_bias: Vec<(u32, f32)>,
    /// Reports each token's probability, and this many of the likeliest.
    pub logprobs: Option<usize>,
    /// A grammar that the reply keeps to.
    pub constraint: Option<Constraint>,
    /// What it wants to know about the prompt itself.
    pub readout: Option<Readout>,
    /// Whether the start of the prompt may come from the cache.
    pub reuse_cache: bool,
    /// Those of the model's switchable adapters that it uses.
    pub adapters: AdapterChoice,
}

impl Request {
    /// A request for plain text.
    pub fn new(prompt: Vec<u32>, max_tokens: usize, sampler: Sampler) -> Self {
        Self {
            prompt,
            max_tokens,
            sampler,
            stops: StopStrings::default(),
            end_tokens: Vec::new(),
            line_limits: LineLimits::default(),
            ignore_end: false,
            logit_bias: Vec::new(),
            logprobs: None,
            constraint: None,
            readout: None,
            reuse_cache: true,
            adapters: AdapterChoice::default(),
        }
    }

    /// Refuses what [`Scheduler::submit`] would.
    pub fn check(&self, context: usize, vocabulary: usize) -> Result<()> {
        check_prompt(&self.prompt, context, vocabulary)?;
        check_ids(self.logit_bias.iter().map(|&(token, _)| token), vocabulary)?;
        match self.logprobs.filter(|&count| count > MAX_LOGPROBS) {
            Some(count) => Err(Error::Setting(format!(
                "the request asks for the {count} likeliest tokens, and the limit is {MAX_LOGPROBS}"
            ))),
            None => Ok(()),
        }
    }
}

/// The part of [`Request::check`] that looks at the prompt.
pub fn check_prompt(prompt: &[u32], context: usize, vocabulary: usize) -> Result<()> {
    if prompt.len() >= context {
        return Err(Error::PromptTooLong { tokens: prompt.len(), context });
    } else if prompt.is_empty() {
        return Err(Error::Setting("the prompt is empty, and this model has no opening token to start from".into()));
    }
    check_ids(prompt.iter().copied(), vocabulary)
}

fn check_ids(mut tokens: impl Iterator<Item = u32>, vocabulary: usize) -> Result<()> {
    match tokens.find(|&token| token as usize >= vocabulary) {
        Some(token) => Err(Error::Setting(format!("token {token} lies past the vocabulary of {vocabulary}"))),
        None => Ok(()),
    }
}

/// Names a request for as long as its scheduler lives. Earlier requests have lower ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// What becomes of a request: any number of tokens, and then one of the other two.
#[derive(Debug)]
pub enum Event {
    /// One more token.
    Token(Token),
    /// The reply is complete.
    Done(Outcome),
    /// The request cannot go on. Others are not affected.
    Failed(Error),
}

/// A generated token, or one of an echoed prompt.
#[derive(Clone, Debug)]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// The text that it settles: none while a character or a stop string may be incomplete.
    pub text: String,
    /// How many characters it completes, whether or not they are settled.
    pub characters: usize,
    /// If they were asked for.
    pub logprobs: Option<Logprobs>,
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model ended it, or its grammar is complete.
    End,
    /// At this stop string.
    Stop(String),
    /// At the request's most tokens, or at one of its [`LineLimits`].
    Limit,
    /// The context is full.
    Context,
}

/// How a reply ended, and what it took.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// Why it ended.
    pub finish: Finish,
    /// The slot that it ran in.
    pub slot: usize,
    /// What it took.
    pub timings: Timings,
    /// The prompt's embedding, if it was asked for. Without pooling, each token's follows the last one's.
    pub embedding: Vec<f32>,
}

/// The work for one request, or the sum of several.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timings {
    /// The prompt's tokens that came from the cache.
    pub cached: usize,
    /// The prompt's other tokens.
    pub prompt: usize,
    /// From the first of those to the first generated token.
    pub prompt_time: Duration,
    /// The generated tokens, with the one that ends the reply.
    pub predicted: usize,
    /// From the first of those to the last.
    pub predicted_time: Duration,
    /// The draft tokens, from a draft model or from n-grams.
    pub drafted: usize,
    /// Those that were right.
    pub accepted: usize,
}

impl Timings {
    /// The prompt's tokens a second.
    pub fn prompt_rate(&self) -> f64 {
        ratio(self.prompt as f64, self.prompt_time.as_secs_f64())
    }

    /// Generated tokens a second. The first one came with the prompt, so it does not count.
    pub fn predicted_rate(&self) -> f64 {
        ratio(self.predicted.saturating_sub(1) as f64, self.predicted_time.as_secs_f64())
    }

    /// In llama-server's names.
    pub fn to_json(&self) -> Value {
        let mut object = Map::from_iter([("cache_n".into(), json!(self.cached))]);
        for (phase, tokens, time, rate) in [
            ("prompt", self.prompt, self.prompt_time, self.prompt_rate()),
            ("predicted", self.predicted, self.predicted_time, self.predicted_rate()),
        ] {
            object.extend([
                (format!("{phase}_n"), json!(tokens)),
                (format!("{phase}_ms"), json!(time.as_secs_f64() * 1e3)),
                (format!("{phase}_per_token_ms"), json!(ratio(1e3, rate))),
                (format!("{phase}_per_second"), json!(rate)),
            ]);
        }
        if self.drafted > 0 {
            object.extend([("draft_n".into(), json!(self.drafted)), ("draft_n_accepted".into(), json!(self.accepted))]);
        }
        object.into()
    }

    /// Counts `other` in.
    pub fn add(&mut self, other: &Self) {
        self.cached += other.cached;
        self.prompt += other.prompt;
        self.prompt_time += other.prompt_time;
        self.predicted += other.predicted;
        self.predicted_time += other.predicted_time;
        self.drafted += other.drafted;
        self.accepted += other.accepted;
    }
}

/// JSON has no infinity.
fn ratio(amount: f64, per: f64) -> f64 {
    if per > 0.0 { amount / per } else { 0.0 }
}
