//! The one request that every protocol is translated into, and the way from it to the scheduler's request.

pub mod call_arguments;
mod chat;
pub mod history;
mod sampling;
mod unsupported;

use std::time::Duration;

use lanefuse_engine::Error;
use lanefuse_engine::generate::{LineLimits, Request, SamplingSettings};
use lanefuse_engine::reply::{Parser, Shape};
use lanefuse_engine::text::{Encoded, StopStrings};

pub use self::chat::{Chat, ToolChoice};
pub use self::unsupported::{refuse_chat_only, refuse_other_names, refuse_set, refuse_unsupported};
use super::body::Body;
use super::completion::Delivery;
use super::error::{ApiError, Result};
use super::{ReasoningFormat, Server};

/// The parts of a request that each protocol spells in its own way.
#[derive(Default)]
pub struct Generation {
    pub prompt: Vec<u32>,
    /// What the reply may hold.
    pub shape: Shape,
    /// The server's limit applies if this is absent or negative.
    pub max_tokens: Option<i64>,
    pub stops: Vec<String>,
    /// Tokens that end the reply, besides the model's own.
    pub end_tokens: Vec<u32>,
    /// How many of the likeliest tokens to report beside each one that is drawn.
    pub logprobs: Option<usize>,
    /// The tokens after which thoughts are ended.
    pub thought_budget: Option<usize>,
}

/// The scheduler's request, and what a protocol needs to answer it.
pub struct Prepared {
    pub request: Request,
    pub parser: Parser,
    pub delivery: Delivery,
    pub sampling: SamplingSettings,
}

impl Body {
    /// The most tokens in the reply, for a protocol in which a negative number has no meaning.
    pub fn token_limit(&self, name: &str) -> Result<Option<i64>> {
        match self.get(name)? {
            Some(limit @ ..0) => Err(ApiError::invalid(format!("`{name}` is {limit}, but must not be negative"))),
            limit => Ok(limit),
        }
    }
}

impl Server {
    /// Completes `generation` with the members of `body` that all protocols spell alike, such as `temperature`.
    pub fn prepare(&self, generation: Generation, body: &Body) -> Result<Prepared> {
        let Generation { prompt, shape, max_tokens, stops, end_tokens, logprobs, thought_budget } = generation;
        if self.embedder.is_some_and(|embedder| !embedder.has_head) {
            return Err(ApiError::not_supported(
                "the model was saved without an output head, so it only gives embeddings",
            ));
        }
        let max_time = body.get::<f64>("t_max_predict_ms")?.filter(|&time| time > 0.0);
        let max_time = max_time.and_then(|time| Duration::try_from_secs_f64(time / 1e3).ok());
        let sampling = body.sampling(&self.sampling)?;
        let limit = body.get("n_predict")?.or(max_tokens).filter(|&limit| limit >= 0).unwrap_or(self.n_predict);
        let mut request = Request {
            stops: StopStrings::new(stops)?,
            end_tokens,
            line_limits: LineLimits::new(body.get("n_indent")?.unwrap_or(0), max_time),
            ignore_end: body.flag("ignore_eos")?,
            logit_bias: body.value("logit_bias").map_or(Ok(Vec::new()), |given| self.logit_bias(given))?,
            logprobs,
            reuse_cache: body.get("cache_prompt")?.unwrap_or(true),
            adapters: self.adapters.choice_of(body)?,
            ..Request::new(prompt, usize::try_from(limit).unwrap_or(usize::MAX), sampling.sampler()?)
        };
        request.check(self.budget.context(), self.config.vocabulary)?;
        request.constraint = self.vocabulary.constraint_for(&shape)?;
        if let Some(tokens) = thought_budget {
            request.constraint = self.vocabulary.limit_thoughts(request.constraint, &shape, tokens)?;
        }
        if request.logprobs.is_some() {
            // The first use lists the tokens, which must not happen on the thread that serves all connections.
            self.vocabulary.bytes(0)?;
        }
        let ping_seconds = body.get("sse_ping_interval")?.unwrap_or(self.ping_seconds);
        let delivery = Delivery {
            stream: body.flag("stream")?,
            ping_interval: u64::try_from(ping_seconds).ok().filter(|&seconds| seconds > 0).map(Duration::from_secs),
        };
        let mut parser = Parser::new(&shape);
        if body.get("reasoning_format")?.unwrap_or(self.reasoning_format) == ReasoningFormat::None {
            parser = parser.keeping_thoughts();
        }
        Ok(Prepared { request, parser, delivery, sampling })
    }

    /// The tokens of a text of any length.
    pub fn encode_whole(&self, text: &str, is_plain: bool) -> Result<Vec<u32>> {
        match self.tokenizer.encode_within(text, is_plain, usize::MAX)? {
            Encoded::Whole(tokens) => Ok(tokens),
            Encoded::TooLong(_) => unreachable!("there is no limit"),
        }
    }

    /// The tokens of a text that follows `before` others in a prompt. One that is far too long is not read to its end.
    pub fn encode(&self, text: &str, is_plain: bool, before: usize) -> Result<Vec<u32>> {
        let context = self.budget.context();
        let tokens = match self.tokenizer.encode_within(text, is_plain, 2 * context)? {
            Encoded::Whole(tokens) if before + tokens.len() < context => return Ok(tokens),
            Encoded::Whole(tokens) => tokens.len(),
            Encoded::TooLong(estimate) => estimate,
        };
        Err(Error::PromptTooLong { tokens: before + tokens, context }.into())
    }
}
