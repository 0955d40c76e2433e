//! A small model that drafts the target's next tokens. It samples with the target's random numbers, so that the two agree more
//! often.

use std::ops::RangeInclusive;

use super::layout::Layout;
use super::paged::{Feed, PagedModel};
use super::sampler::draw_tokens;
use super::scheduler::Work;
use super::task::Task;
use crate::model::Model;
use crate::text::Tokenizer;
use crate::{Error, Result};

/// How many tokens a reply drafts in its first step.
const FIRST_LENGTH: usize = 4;
/// After a step, the draft model has yet to read the target's last token, and its own last one if that was accepted.
const USUAL_LAG: usize = 2;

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

pub(super) struct DraftModel<'a> {
    pub paged: PagedModel<'a>,
    lengths: RangeInclusive<usize>,
    /// How many tokens each slot would draft next, if `lengths` allowed any number.
    next_lengths: Vec<usize>,
    /// The tokens that both models have.
    vocabulary: usize,
}

impl<'a> DraftModel<'a> {
    /// It drafts from `min` to `max` tokens in a step.
    pub fn new(model: &'a Model, min: usize, max: usize, target: &Model, layout: &Layout) -> Result<Self> {
        Ok(Self {
            paged: PagedModel::new(model, &layout.for_draft(model), max)?,
            lengths: min.max(1).min(max)..=max,
            next_lengths: vec![FIRST_LENGTH; layout.slots],
            vocabulary: model.config().vocabulary.min(target.config().vocabulary),
        })
    }

    /// How many tokens the slot drafts next, unless `most` is too few to be worth a step.
    pub fn length(&self, slot: usize, most: usize) -> Option<usize> {
        Some(self.next_lengths[slot].max(*self.lengths.start()).min(most)).filter(|count| self.lengths.contains(count))
    }

    /// The slot drafts more after the target has accepted all that it `made`, and otherwise fewer.
    pub fn learn(&mut self, slot: usize, made: usize, accepted: usize) {
        if made > 0 {
            self.next_lengths[slot] = if accepted == made { made + 2 } else { made - 1 };
        }
    }

    /// Readies the slot for another request.
    pub fn leave(&mut self, slot: usize) {
        self.next_lengths[slot] = FIRST_LENGTH;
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
