//! One request while it has a slot: its tokens so far, and what turns a draw into the reply's next piece.

use std::time::Instant;

use lanefuse::Tensor;

use super::readout::Reader;
use super::sampler::draw_tokens;
use super::{AdapterChoice, Constraint, Finish, LineLimits, Logprobs, Request, RequestId, Sampler, Timings, Token};
use crate::reply::MARKS;
use crate::text::{StopStrings, StreamDecoder, Tokenizer};
use crate::{Error, Result};

pub struct Task<'a> {
    pub id: RequestId,
    pub slot: usize,
    /// The prompt, and then the reply.
    pub tokens: Vec<u32>,
    pub sampler: Sampler,
    pub reader: Reader,
    pub adapters: AdapterChoice,
    pub timings: Timings,
    /// When the prompt's turn came, and later when the first token did.
    pub phase_start: Option<Instant>,
    max_tokens: usize,
    context: usize,
    stops: StopStrings,
    end_tokens: Vec<u32>,
    line_limits: LineLimits,
    reuse_cache: bool,
    ignore_end: bool,
    logit_bias: Vec<(u32, f32)>,
    logprobs: Option<usize>,
    constraint: Option<Constraint>,
    tokenizer: &'a Tokenizer,
    decoder: Option<StreamDecoder<'a>>,
}

impl<'a> Task<'a> {
    pub fn new(id: RequestId, slot: usize, request: Request, tokenizer: &'a Tokenizer, context: usize) -> Self {
        let Request {
            end_tokens,
            line_limits,
            readout,
            prompt,
            max_tokens,
            sampler,
            stops,
            ignore_end,
            logit_bias,
            logprobs,
            constraint,
            reuse_cache,
            adapters,
        } = request;
        Self {
            id,
            slot,
            decoder: Some(tokenizer.stream(&prompt)),
            reader: Reader::new(readout, logprobs, prompt.len()),
            tokens: prompt,
            sampler,
            reuse_cache,
            adapters,
            timings: Timings::default(),
            phase_start: None,
            max_tokens,
            context,
            stops,
            end_tokens: [tokenizer.stop_tokens(), &end_tokens].concat(),
            line_limits,
            ignore_end,
            logit_bias,
            logprobs,
            constraint,
            tokenizer,
        }
    }

    /// The start of the prompt that may come from the cache. The last token always runs.
    pub fn reusable(&self) -> &[u32] {
        let end = self.reader.first_unread().unwrap_or(self.tokens.len() - 1);
        if self.reuse_cache { &self.tokens[..end] } else { &[] }
    }

    /// How many more tokens the reply may have.
    pub fn remaining(&self) -> usize {
        (self.max_tokens - self.timings.predicted).min(self.context - self.tokens.len())
    }

    /// Whether [`advance`](Self::advance) may look at the logits.
    pub fn reads_logits(&self) -> bool {
        self.logprobs.is_some() || self.constraint.is_some() || self.ignore_end
    }

    /// Adds the request's bias to some rows of logits.
    pub fn add_bias(&self, rows: &Tensor) -> Result<()> {
        if !self.logit_bias.is_empty() {
            let mut logits = rows.to_vec()?;
            logits.chunks_mut(rows.shape()[1]).for_each(|row| self.bias(row));
            rows.copy_from(&Tensor::from_slice(rows.device(), rows.shape(), &logits)?)?;
        }
        Ok(())
    }

    /// Ends the prompt's time at the first call, and extends the reply's at the others.
    pub fn clock(&mut self) {
        let (now, start) = (Instant::now(), self.phase_start.expect("the prompt has had its turn"));
        if self.timings.predicted == 0 {
            (self.timings.prompt_time, self.phase_start) = (now - start, Some(now));
        } else {
            self.timings.predicted_time = now - start;
        }
    }

    /// Adds the token that was `drawn` from the model's `logits`, or another if that one is not allowed.
    ///
    /// Most draws are allowed, so the logits seldom have to leave the device for a grammar.
    pub fn advance(&mut self, drawn: u32, logits: &Tensor) -> Result<(Token, Option<Finish>)> {
        let id = if self.try_take(drawn)? { drawn } else { self.redraw(logits)? };
        let logprobs = self.logprobs.map(|count| logits.to_vec().map(|logits| Logprobs::new(&logits, id, count)));
        self.clock();
        self.tokens.push(id);
        self.timings.predicted += 1;

        let is_end = self.end_tokens.contains(&id);
        let finish = if is_end || self.constraint.as_ref().is_some_and(Constraint::is_complete) {
            Some(Finish::End)
        } else if self.timings.predicted == self.max_tokens {
            Some(Finish::Limit)
        } else {
            (self.tokens.len() == self.context).then_some(Finish::Context)
        };
        let is_shown = !is_end && self.tokenizer.special(id).is_none_or(|text| MARKS.contains(&text));
        let mut piece = self.decoder.as_mut().filter(|_| is_shown).map_or(Ok(String::new()), |text| text.push(id))?;
        if let Some(decoder) = self.decoder.take_if(|_| finish.is_some()) {
            piece += &decoder.finish()?;
        }
        let (mut text, stop) = self.stops.push(&piece);
        if finish.is_some() {
            text += &self.stops.finish();
        }
        let is_cut = self.line_limits.end_at(&mut text, self.timings.predicted_time);
        let finish = stop.map(Finish::Stop).or(finish).or(is_cut.then_some(Finish::Limit));
        Ok((Token { id, text, characters: piece.chars().count(), logprobs: logprobs.transpose()? }, finish))
    }

    fn bias(&self, logits: &mut [f32]) {
        let vocabulary = logits.len();
        self.logit_bias.iter().for_each(|&(token, bias)| logits[token as usize] += bias);
        for &token in self.tokenizer.suppressed.iter().filter(|&&token| (token as usize) < vocabulary) {
            logits[token as usize] = f32::NEG_INFINITY;
        }
    }

    fn may_end(&mut self) -> Result<bool> {
        Ok(!self.ignore_end && self.constraint.as_mut().map_or(Ok(true), Constraint::may_end)?)
    }

    fn try_take(&mut self, token: u32) -> Result<bool> {
        if self.end_tokens.contains(&token) {
            return self.may_end();
        }
        self.constraint.as_mut().map_or(Ok(true), |constraint| constraint.try_push(token))
    }

    /// Draws among the allowed tokens only.
    fn redraw(&mut self, unbiased: &Tensor) -> Result<u32> {
        let mut biased = unbiased.to_vec()?;
        self.bias(&mut biased);
        let mut allowed = biased.clone();
        if let Some(constraint) = &mut self.constraint {
            constraint.mask(&mut allowed)?;
        }
        let may_end = self.may_end()?;
        for end in self.end_tokens.iter().map(|&end| end as usize).filter(|&end| end < biased.len()) {
            allowed[end] = if may_end { biased[end] } else { f32::NEG_INFINITY };
        }
        let logits = Tensor::from_slice(unbiased.device(), &[1, allowed.len()], &allowed)?;
        let token = draw_tokens(&logits, &[self.sampler.redraw(&self.tokens)])?[0];
        if allowed[token as usize] == f32::NEG_INFINITY || !self.try_take(token)? {
            let error = Error::Setting("no token is left that both the schema and the logit bias allow".into());
            let Some(constraint) = &mut self.constraint else { return Err(error) };
            constraint.give_up(error)?;
            return self.redraw(unbiased);
        }
        Ok(token)
    }
}
