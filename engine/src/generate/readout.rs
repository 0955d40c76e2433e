//! What a request reads from the pass over its prompt: each token's probability, or an embedding.

use std::ops::Range;

use lanefuse::internal::ops::cross_entropy;
use lanefuse::{DType, Tensor};
use rayon::prelude::*;

use super::paged::{Feed, PagedModel};
use super::sampler::draw_tokens;
use super::scheduler::Work;
use super::task::Task;
use super::{Logprobs, Sampler, Token};
use crate::Result;
use crate::files::Pooling;
use crate::model::Model;
use crate::text::Tokenizer;

/// What a request wants to know about its prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readout {
    /// Its tokens are reported before the reply's. If the reply's have probabilities, so have all of these but the first.
    Echo,
    /// The request's [`Outcome`](super::Outcome) has its embedding.
    Embedding(Pooling),
}

/// Gathers a request's [`Readout`], over as many passes as its prompt takes.
#[derive(Default)]
pub(super) struct Reader {
    readout: Option<Readout>,
    /// The positions whose hidden states are still needed. A request that is paused may run others a second time.
    unread: Range<usize>,
    /// How many of the likeliest tokens an echo lists.
    likeliest: usize,
    logprobs: Vec<Logprobs>,
    /// The pooled states, or without pooling all of them.
    embedding: Vec<f64>,
}

impl Reader {
    pub fn new(readout: Option<Readout>, logprobs: Option<usize>, length: usize) -> Self {
        let unread = match readout {
            Some(Readout::Echo) if logprobs.is_some() => 0..length - 1,
            Some(Readout::Echo) | None => 0..0,
            Some(Readout::Embedding(Pooling::None | Pooling::Mean)) => 0..length,
            Some(Readout::Embedding(Pooling::First)) => 0..1,
            Some(Readout::Embedding(Pooling::Last)) => length - 1..length,
        };
        Self { readout, unread, likeliest: logprobs.unwrap_or(0), ..Self::default() }
    }

    /// Whether it ever needs hidden states, as an embedding or a scored prompt does.
    pub fn reads_states(&self) -> bool {
        self.unread.end > 0
    }

    /// The first position that has to run, since the cache does not keep hidden states.
    pub fn first_unread(&self) -> Option<usize> {
        self.unread.clone().next()
    }

    /// The tokens of a `prompt` that has been read, if an echo of them is due. An opening token has no text.
    pub fn take_echo(&mut self, prompt: &[u32], tokenizer: &Tokenizer) -> Result<Vec<Token>> {
        if self.readout.take_if(|readout| *readout == Readout::Echo).is_none() {
            return Ok(Vec::new());
        }
        let mut logprobs = [None].into_iter().chain(std::mem::take(&mut self.logprobs).into_iter().map(Some));
        let (mut decoder, mut tokens) = (tokenizer.stream(&[]), Vec::new());
        for &id in prompt {
            let is_opening = tokens.is_empty() && tokenizer.frame()?[0] == [id];
            let text = if is_opening { String::new() } else { decoder.push(id)? };
            tokens.push(Token { id, characters: text.chars().count(), text, logprobs: logprobs.next().flatten() });
        }
        let (last, rest) = (&mut tokens[prompt.len() - 1], decoder.finish()?);
        last.characters += rest.chars().count();
        last.text += &rest;
        Ok(tokens)
    }

    /// The embedding of a prompt that has been read. It is empty unless it was asked for.
    pub fn embedding(&self) -> Vec<f32> {
        self.embedding.iter().map(|&value| value as f32).collect()
    }

    /// Takes the `states` of the first unread positions of `prompt`. An error leaves it as it was.
    fn read(&mut self, model: &Model, states: &Tensor, prompt: &[u32]) -> Result<()> {
        let (rows, width) = (states.shape()[0], states.shape()[1]);
        match self.readout {
            Some(Readout::Embedding(Pooling::Mean)) => {
                self.embedding.resize(width, 0.0);
                for row in model.normalised(states)?.chunks(width) {
                    for (mean, &value) in self.embedding.iter_mut().zip(row) {
                        *mean += f64::from(value) / prompt.len() as f64;
                    }
                }
            }
            Some(Readout::Embedding(_)) => self.embedding.extend(model.normalised(states)?.into_iter().map(f64::from)),
            _ => {
                let next_tokens = &prompt[self.unread.start + 1..][..rows];
                self.logprobs.extend(score(&model.logits(states, None)?, next_tokens, self.likeliest)?);
            }
        }
        self.unread.start += rows;
        Ok(())
    }
}

/// As [`PagedModel::run`], and on the way each task's reader gets the states that it needs. Each work has a feed.
pub(super) fn run_and_read(
    paged: &mut PagedModel,
    mut feeds: Vec<Feed>,
    plan: &[Work],
    tasks: &mut [Task],
    rows_at_a_time: usize,
) -> Result<Tensor> {
    let (mut readings, mut drawing, mut rows) = (Vec::new(), Vec::new(), 0);
    for (feed, work) in feeds.iter_mut().zip(plan) {
        let (unread, draws) = (&tasks[work.task].reader.unread, feed.wanted);
        let due = unread.start..unread.end.min(work.tokens.end);
        if !due.is_empty() {
            feed.wanted = feed.tokens.len() - (due.start - work.tokens.start);
            readings.push((work.task, rows..rows + due.len()));
        }
        rows += feed.wanted;
        drawing.extend((rows - draws) as u32..rows as u32);
    }
    if readings.is_empty() {
        return paged.run(&feeds);
    }
    let (model, states) = (paged.model, paged.run_with(&feeds, Model::hidden_states)?);
    for (task, rows) in readings {
        let Task { reader, tokens, .. } = &mut tasks[task];
        for start in rows.clone().step_by(rows_at_a_time) {
            reader.read(model, &states.narrow(0, start, rows_at_a_time.min(rows.end - start))?, tokens)?;
        }
    }
    model.logits(&states, Some(&Tensor::from_slice(model.device(), &[drawing.len()], &drawing)?))
}

/// For a memory plan: reads the first `rows` of `states` in each way.
pub(super) fn rehearse(model: &Model, states: &Tensor, rows: usize) -> Result<()> {
    let first = states.narrow(0, 0, rows)?;
    model.normalised(&first)?;
    score(&model.logits(&first, None)?, &vec![0; rows], 1).map(drop)
}

/// The probability of each row's token, with the `likeliest` others. Evaluation harnesses ask for one of those, and then
/// the logits stay on the device.
fn score(logits: &Tensor, tokens: &[u32], likeliest: usize) -> Result<Vec<Logprobs>> {
    if likeliest > 1 {
        let on_host = logits.to_vec::<f32>()?;
        let rows = on_host.par_chunks(logits.shape()[1]).zip(tokens);
        return Ok(rows.map(|(row, &token)| Logprobs::new(row, token, likeliest)).collect());
    }
    let losses_of = |tokens: &[u32]| -> Result<Vec<f32>> {
        let (device, shape) = (logits.device(), [tokens.len()]);
        let losses = Tensor::empty(device, DType::F32, &shape)?;
        cross_entropy(logits, &Tensor::from_slice(device, &shape, tokens)?, None, None, &losses)?;
        Ok(losses.to_vec()?)
    };
    let mut scores = Vec::from_iter(losses_of(tokens)?.iter().map(|loss| Logprobs { drawn: -loss, top: Vec::new() }));
    if likeliest == 1 {
        let greedy = vec![Sampler::greedy().draw(&[], &[]); tokens.len()];
        // A greedy draw without penalties leaves the logits as they are.
        let best = draw_tokens(logits, &greedy)?;
        for ((score, &token), loss) in scores.iter_mut().zip(&best).zip(losses_of(&best)?) {
            score.top.push((token, -loss));
        }
    }
    Ok(scores)
}
