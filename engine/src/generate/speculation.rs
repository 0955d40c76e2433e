//! Speculative decoding: something cheap drafts the next tokens, and one pass of the target checks them all.
//!
//! The target samples at every position as it would alone, and accepts a draft token only if it is that sample. So the reply
//! does not depend on where the draft tokens come from. The scheduler checks them, and knows only the [`Speculator`].

use super::draft::DraftModel;
use super::layout::Layout;
use super::ngram::NgramIndex;
use super::paged::PagedModel;
use super::scheduler::Work;
use super::task::Task;
use crate::model::Model;
use crate::{Error, Result, Setting};

const MAX_DRAFT_TOKENS: usize = 256;

/// Each draft token adds a row to the pass, so n-grams draft only tokens that are at least this likely to be accepted. A row is
/// cheap while the pass spends its time on reading the weights.
const MIN_CHANCE_OF_CHEAP_ROW: f32 = 0.3;
/// The same for a pass whose time grows with its rows.
const MIN_CHANCE_OF_COSTLY_ROW: f32 = 0.6;
/// More replies than this share the reading of the weights so well that a further row is costly beside one reply's share.
const MAX_REPLIES_WITH_CHEAP_ROWS: usize = 4;

/// What drafts tokens, and how many in a step.
#[derive(Clone, Copy, Default)]
pub struct Speculation<'a> {
    /// A draft model, whose tokens must pass [`check_draft_tokens`](super::check_draft_tokens).
    pub draft: Option<&'a Model>,
    /// Whether n-grams of the context draft tokens. A draft model then drafts only in the steps where they do not.
    pub ngrams: bool,
    /// The fewest tokens that are worth a step of the draft model.
    pub min: usize,
    /// The most draft tokens in a step.
    pub max: usize,
}

impl Speculation<'_> {
    /// The default of `max` with a draft model.
    pub const MAX_WITH_DRAFT: usize = 16;
    /// Its default with n-grams alone. With the reply's own token that makes 16 rows, and a 17th would begin another tile.
    pub const MAX_WITH_NGRAMS: usize = 15;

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

/// Proposes the draft tokens of every slot.
pub(super) struct Speculator<'a> {
    /// The most draft tokens in a step.
    pub max: usize,
    draft: Option<DraftModel<'a>>,
    /// One for each slot, or none at all without n-grams. An index is built when its reply first wants a guess.
    ngrams: Vec<Option<NgramIndex>>,
    stop_tokens: &'a [u32],
    /// Whether one GPU or several read every weight for one row, so that a few more rows cost little.
    has_cheap_rows: bool,
}

/// What the scheduler grants one task's draft tokens.
pub(super) struct Allowance<'s> {
    /// Whether the task is past its prompt.
    pub is_replying: bool,
    /// The requests that have a slot.
    pub tasks: usize,
    /// The slots that give up their pages for the task's own tokens.
    pub victims: &'s [usize],
    /// Those that do for its draft tokens, which are not worth pausing a request for.
    pub idle: &'s [usize],
}

impl<'a> Speculator<'a> {
    pub fn new(speculation: Speculation<'a>, target: &Model, stop_tokens: &'a [u32], layout: &Layout) -> Result<Self> {
        let Speculation { draft, ngrams, min, max } = speculation;
        Speculation::check_lengths(min, max)?;
        let has_experts = target.config().feed_forwards.iter().any(|layer| layer.experts().is_some());
        Ok(Self {
            max: if draft.is_some() || ngrams { max } else { 0 },
            draft: draft.map(|model| DraftModel::new(model, min, max, target, layout)).transpose()?,
            ngrams: (0..if ngrams { layout.slots } else { 0 }).map(|_| None).collect(),
            stop_tokens,
            has_cheap_rows: target.device().target().is_some() && target.host().is_none() && !has_experts,
        })
    }

    /// The draft model's cache, which has to follow the target's.
    pub fn cache(&mut self) -> Option<&mut PagedModel<'a>> {
        self.draft.as_mut().map(|draft| &mut draft.paged)
    }

    /// Forgets what it has learnt of the slot's request, which has ended.
    pub fn leave(&mut self, slot: usize) {
        if let Some(index) = self.ngrams.get_mut(slot) {
            *index = None;
        }
        if let Some(draft) = &mut self.draft {
            draft.leave(slot);
        }
    }

    /// Gives `work` its draft tokens, or says how many [`draft`](Self::draft) is to make, and reserves their pages.
    pub fn plan(&mut self, work: &mut Work, task: &Task, target: &mut PagedModel, allowance: &Allowance) {
        let most = if allowance.is_replying { self.max.min(task.remaining().saturating_sub(1)) } else { 0 };
        // A recurrent model reads each accepted token a second time.
        let is_cheap =
            self.has_cheap_rows && allowance.tasks <= MAX_REPLIES_WITH_CHEAP_ROWS && !target.forgets_draft_tokens();
        let (slot, end) = (work.slot, work.tokens.end);
        let mut has_room = |count: usize| target.reserve(slot, end + count, allowance.idle);

        let guess = self.look_up(task, most, if is_cheap { MIN_CHANCE_OF_CHEAP_ROW } else { MIN_CHANCE_OF_COSTLY_ROW });
        if has_room(guess.len()) {
            work.draft_tokens = guess;
        }
        if let Some(draft) = &mut self.draft {
            work.with_draft = draft.paged.reserve(slot, end, allowance.victims);
            if let Some(count) = draft.length(slot, most).filter(|_| work.with_draft && work.draft_tokens.is_empty())
                && has_room(count)
                && draft.paged.reserve(slot, end + count, allowance.idle)
            {
                work.max_draft_tokens = count;
            }
        }
    }

    /// Runs the draft model, for all of the `plan` at once.
    pub fn draft(&mut self, plan: &mut [Work], tasks: &[Task]) -> Result<()> {
        self.draft.as_mut().map_or(Ok(()), |draft| draft.guess(plan, tasks))
    }

    /// Hears that the target has `accepted` so many of the draft tokens of `work`.
    pub fn learn(&mut self, work: &Work, accepted: usize) {
        if let Some(draft) = self.draft.as_mut().filter(|_| work.max_draft_tokens > 0) {
            draft.learn(work.slot, work.draft_tokens.len(), accepted);
        }
    }

    fn look_up(&mut self, task: &Task, most: usize, min_chance: f32) -> Vec<u32> {
        let Some(index) = self.ngrams.get_mut(task.slot).filter(|_| most > 0) else { return Vec::new() };
        let index = index.get_or_insert_with(|| NgramIndex::new(&task.tokens));
        index.extend(&task.tokens);
        // No token follows one that ends the reply, so that one needs no row.
        let guess = index.guess(&task.tokens, most, min_chance);
        guess.into_iter().take_while(|token| !self.stop_tokens.contains(token)).collect()
    }
}
