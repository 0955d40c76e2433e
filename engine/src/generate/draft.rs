//! Speculative decoding: a small model drafts the next tokens, and one pass of the target checks them all.
//!
//! The target samples at every position as it would alone, and accepts a draft token only if it is that sample. So the reply
//! does not depend on the draft model, which samples with the same random numbers to make the two agree more often.

use std::ops::RangeInclusive;

use super::layout::Layout;
use super::paged::{Feed, PagedModel};
use super::sampler::draw_tokens;
use super::scheduler::Work;
use super::task::Task;
use crate::model::Model;
use crate::text::Tokenizer;
use crate::{Error, Result, Setting};

const MAX_DRAFT_TOKENS: usize = 256;
/// After a step, the draft model has yet to read the target's last token, and its own last one if that was accepted.
const USUAL_LAG: usize = 2;

/// A draft model, and how many tokens it drafts in a step.
#[derive(Clone, Copy)]
pub struct Draft<'a> {
    /// Its tokens must pass [`check_draft_tokens`].
    pub model: &'a Model,
    /// The fewest draft tokens that are worth a step.
    pub min: usize,
    /// The most draft tokens in a step.
    pub max: usize,
}

impl Draft<'_> {
    /// Refuses numbers of draft tokens that cannot be made.
    pub fn check_lengths(min: usize, max: usize) -> Result<()> {
        if min > max || max > MAX_DRAFT_TOKENS {
            return Err(Error::Setting(format!(
                "{} is {min} and {} is {max}; they must be in that order, and at most {MAX_DRAFT_TOKENS}",
                Setting("draft_min"),
                Setting("draft_max")
            )));
        }
        Ok(())
    }
}

/// Refuses a draft model whose ids mean other tokens than the target's. Either may have more.
pub fn check_draft_tokens(target: &Tokenizer, draft: &Tokenizer) -> Result<()> {
    // GGUF files name the embedding's spare rows.
    let spelling = |tokenizer: &Tokenizer, id| tokenizer.spelling(id).filter(|text| !text.starts_with("[PAD"));
    for id in 0..target.vocabulary().min(draft.vocabulary()) as u32 {
        if let (Some(ours), Some(theirs)) = (spelling(target, id), spelling(draft, id))
            && ours != theirs
        {
            return Err(Error::Setting(format!(
                "the draft model has other tokens than the target: id {id} is {theirs:?}, not {ours:?}. Use a draft \
                 model of the same family"
            )));
        }
    }
    Ok(())
}

pub(super) struct Drafter<'a> {
    pub paged: PagedModel<'a>,
    pub lengths: RangeInclusive<usize>,
    /// The tokens that both models have.
    vocabulary: usize,
}

impl<'a> Drafter<'a> {
    pub fn new(Draft { model, min, max }: Draft<'a>, target: &Model, layout: &Layout) -> Result<Self> {
        Draft::check_lengths(min, max)?;
        Ok(Self {
            paged: PagedModel::new(model, &layout.for_draft(model), max)?,
            lengths: min.max(1).min(max)..=max,
            vocabulary: model.config().vocabulary.min(target.config().vocabulary),
        })
    }

    /// How many draft tokens to make after the target took `accepted` of the last `made`.
    pub fn next_length(&self, made: usize, accepted: usize) -> usize {
        (if accepted == made { made + 2 } else { made - 1 }).clamp(*self.lengths.start(), *self.lengths.end())
    }

    /// Reads the tokens of the target's next pass, and drafts as many more as the cache holds.
    pub fn guess(&mut self, plan: &mut [Work], tasks: &[Task]) -> Result<()> {
        for work in plan.iter().filter(|work| work.with_draft) {
            let tokens = &tasks[work.task].tokens[..work.tokens.end];
            if work.max_draft_tokens == 0 || tokens.len() - self.paged.held(work.slot) > USUAL_LAG {
                // The last token is left for the round that needs its logits.
                self.paged.catch_up(work.slot, &tokens[..tokens.len() - usize::from(work.draws)])?;
            }
        }
        loop {
            let drafting =
                Vec::from_iter(plan.iter_mut().filter(|work| work.draft_tokens.len() < work.max_draft_tokens));
            if drafting.is_empty() {
                return Ok(());
            }
            let (feeds, draws): (Vec<_>, Vec<_>) = (drafting.iter())
                .map(|work| {
                    let task = &tasks[work.task];
                    let unread = task.tokens.iter().chain(&work.draft_tokens).skip(self.paged.held(work.slot));
                    let tokens = Vec::from_iter(unread.copied());
                    let feed = Feed {
                        slot: work.slot,
                        draft_tokens: work.draft_tokens.len().min(tokens.len()),
                        tokens,
                        wanted: 1,
                    };
                    (feed, task.sampler.draw(&task.tokens, &work.draft_tokens))
                })
                .unzip();
            let logits = self.paged.run(&feeds)?.narrow(1, 0, self.vocabulary)?;
            drafting
                .into_iter()
                .zip(draw_tokens(&logits, &draws)?)
                .for_each(|(work, token)| work.draft_tokens.push(token));
        }
    }
}
