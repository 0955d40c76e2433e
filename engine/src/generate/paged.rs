//! A model and its cache, whose pages are shared out among slots.
//!
//! A slot keeps its tokens after its request ends, and is swapped out to the host when its pages are needed. Slots
//! with a common prefix and the same adapters share pages. A shared page is full, and never gets other tokens.

use lanefuse::{PAGE_TOKENS, Tensor};

use super::AdapterChoice;
use super::host_prompt_cache::{Conversation, HostPromptCache, common_start};
use super::layout::{HostCacheLimits, Layout};
use super::state_checkpoints::StateCheckpoints;
use crate::Result;
use crate::model::{Cache, Model, Run, Snapshotter, StateParts};

/// The next prompt often differs from this one so many tokens before its end: in an edited message, or where the
/// template writes a finished turn otherwise than an open one.
const LIKELY_EDITS: [usize; 2] = [256, 16];

/// [`Model::infer`], or another pass over a cache.
type Pass = fn(&Model, &Cache, &[Run], &[u32]) -> Result<Tensor>;

pub struct PagedModel<'a> {
    pub model: &'a Model,
    cache: Cache,
    snapshotter: Snapshotter,
    slots: Vec<Held>,
    /// How many slots hold each page.
    holders: Vec<u32>,
    free: Vec<u32>,
    prompt_cache: HostPromptCache,
    host_caches: HostCacheLimits,
    chunk: usize,
}

#[derive(Clone, Default)]
struct Held {
    /// Those that the pages and the state hold.
    tokens: Vec<u32>,
    /// What they were computed with, and the next ones will be.
    adapters: AdapterChoice,
    pages: Vec<u32>,
    checkpoints: StateCheckpoints,
    /// The lengths that should stay within reach, in order.
    marks: Vec<usize>,
    /// Whether it holds a conversation whose request has ended, and has not been swapped out since.
    may_swap_out: bool,
}

/// The next tokens of a slot.
pub struct Feed {
    pub slot: usize,
    pub tokens: Vec<u32>,
    /// How many of the last ones are draft tokens, which a recurrent model does not keep.
    pub draft_tokens: usize,
    /// How many of the last ones need logits.
    pub wanted: usize,
}

impl<'a> PagedModel<'a> {
    /// `draft_tokens` is the most draft tokens in one [`Feed`].
    pub fn new(model: &'a Model, layout: &Layout, draft_tokens: usize) -> Result<Self> {
        let cache = Cache::new(model, layout.cache_size(draft_tokens))?;
        let states = StateParts::of(&cache)?;
        let pinned_bytes = if layout.host_caches.snapshots > 0 { states.pinned_bytes() } else { 0 };
        Ok(Self {
            model,
            snapshotter: Snapshotter::new(states, model.device(), pinned_bytes),
            slots: vec![Held::default(); layout.slots],
            holders: vec![0; cache.pages()],
            free: (0..cache.pages() as u32).rev().collect(),
            prompt_cache: HostPromptCache::new(layout.host_caches.prompt_cache_bytes),
            host_caches: layout.host_caches,
            chunk: layout.prompt_chunk,
            cache,
        })
    }

    /// The number of the slot's tokens.
    pub fn held(&self, slot: usize) -> usize {
        self.slots[slot].tokens.len()
    }

    /// How many of `tokens` the slot's own start with. None count if those were computed with other adapters.
    pub fn shared(&self, slot: usize, tokens: &[u32], adapters: &AdapterChoice) -> usize {
        let held = &self.slots[slot];
        if held.adapters == *adapters { common_start(&held.tokens, tokens) } else { 0 }
    }

    /// Whether accepted draft tokens have to be fed again.
    pub fn forgets_draft_tokens(&self) -> bool {
        self.cache.is_recurrent()
    }

    pub fn prompt_cache_bytes(&self) -> usize {
        self.prompt_cache.bytes()
    }

    /// Gives the slot the longest prefix of `tokens` that any slot or swapped-out conversation has cached with
    /// `adapters`, in place of what it held. `idle` slots give up pages for it. After an error the slot holds a shorter
    /// prefix.
    pub fn adopt(&mut self, slot: usize, tokens: &[u32], adapters: &AdapterChoice, idle: &[usize]) -> Result<()> {
        let reach = |donor: usize| self.slots[donor].checkpoints.reach(self.shared(donor, tokens, adapters));
        let donors = (0..self.slots.len()).map(|donor| (reach(donor), donor == slot, donor));
        let (length, _, donor) = donors.max().expect("there is a slot");
        let prompt_cache = self.prompt_cache.find(tokens, adapters, length);
        if 2 * self.shared(slot, tokens, adapters) < self.held(slot) {
            self.swap_out(slot);
        }
        let adopted = match prompt_cache {
            Some((conversation, length)) => self.swap_in(slot, &conversation, length, idle),
            None => self.borrow(slot, donor, length),
        };
        self.take_back(slot, if adopted.is_ok() { usize::MAX } else { 0 });

        let (start, held) = (self.held(slot), &mut self.slots[slot]);
        let edits = LIKELY_EDITS.iter().filter_map(|back| (tokens.len() + 1).checked_sub(*back));
        held.marks = [start].into_iter().chain(edits.filter(|&mark| mark > start)).collect();
        (held.adapters, held.may_swap_out) = (adapters.clone(), false);
        if self.host_caches.snapshots == 0 {
            held.marks.clear();
        }
        adopted
    }

    /// Notes that the slot's request has ended, and that its tokens are worth keeping on the host.
    pub fn allow_swap_out(&mut self, slot: usize) {
        self.slots[slot].may_swap_out = true;
    }

    /// Where a prompt's pass that could go on to `end` has to stop, for a snapshot.
    pub fn next_stop(&self, slot: usize, end: usize) -> usize {
        let mut marks = self.slots[slot].marks.iter().filter(|_| self.cache.is_recurrent());
        marks.find(|&&mark| mark > self.held(slot)).map_or(end, |&mark| mark.min(end))
    }

    /// Whether the slot now has pages for `length` tokens. When none is free, `victims` give up theirs, in order.
    pub fn reserve(&mut self, slot: usize, length: usize, victims: &[usize]) -> bool {
        while self.slots[slot].pages.len() * PAGE_TOKENS < length {
            if let Some(page) = self.free.pop() {
                self.holders[page as usize] = 1;
                self.slots[slot].pages.push(page);
            } else if let Some(&victim) = victims.iter().find(|&&victim| !self.slots[victim].pages.is_empty()) {
                self.swap_out(victim);
                self.release_after(victim, self.slots[victim].pages.len() - 1);
            } else {
                return false;
            }
        }
        true
    }

    /// Keeps at most `length` tokens, and fewer if the state cannot go back to just there. Other tokens may follow only
    /// in place of those that were added since the last [`adopt`](Self::adopt) of any slot.
    pub fn take_back(&mut self, slot: usize, length: usize) {
        let Held { tokens, checkpoints, .. } = &mut self.slots[slot];
        tokens.truncate(checkpoints.go_back(length.min(tokens.len())));
    }

    /// Takes a snapshot, so that the slot can come back to the tokens that it holds now. No later pass pays for it.
    pub fn remember(&mut self, slot: usize) -> Result<()> {
        self.take_snapshot(slot);
        self.snapshotter.finish()
    }

    /// Adds those of `tokens` that the slot lacks, for which there are pages, a chunk at a time.
    pub fn catch_up(&mut self, slot: usize, tokens: &[u32]) -> Result<()> {
        while let start = self.held(slot)
            && start < tokens.len()
        {
            let end = self.next_stop(slot, tokens.len().min(start + self.chunk));
            self.run(&[Feed { slot, tokens: tokens[start..end].into(), draft_tokens: 0, wanted: 0 }])?;
        }
        Ok(())
    }

    /// Adds the tokens, for which there are pages, and returns the wanted logits. After an error, a slot may hold fewer
    /// tokens than before.
    pub fn run(&mut self, feeds: &[Feed]) -> Result<Tensor> {
        self.run_with(feeds, Model::infer)
    }

    /// As [`run`](Self::run), but returns what `pass` gives for the wanted tokens.
    pub fn run_with(&mut self, feeds: &[Feed], pass: Pass) -> Result<Tensor> {
        let output = self.prepare(feeds).and_then(|()| self.infer(feeds, pass));
        for feed in feeds {
            if output.is_ok() {
                let kept = self.cache.held_after(&self.run_of(feed, &feed.tokens)) - self.held(feed.slot);
                self.slots[feed.slot].tokens.extend(&feed.tokens[..kept]);
            } else {
                self.take_back(feed.slot, usize::MAX);
            }
        }
        output
    }

    fn run_of<'r>(&'r self, feed: &Feed, tokens: &'r [u32]) -> Run<'r> {
        let (slot, held) = (feed.slot, &self.slots[feed.slot]);
        let (cached, adapters) = (held.tokens.len(), held.adapters.as_slice());
        Run { slot, pages: &held.pages, cached, tokens, draft_tokens: feed.draft_tokens, adapters }
    }

    fn take_snapshot(&mut self, slot: usize) {
        let Held { tokens, checkpoints, .. } = &mut self.slots[slot];
        if self.cache.has_state() {
            checkpoints.save(&mut self.snapshotter, slot, tokens.len(), self.host_caches.snapshots);
        }
    }

    /// Readies the states and their snapshots for a pass.
    fn prepare(&mut self, feeds: &[Feed]) -> Result<()> {
        feeds.iter().try_for_each(|feed| self.prepare_slot(feed))?;
        self.snapshotter.before_pass(feeds.iter().map(|Feed { slot, tokens, .. }| {
            let held = self.slots[*slot].tokens.len();
            (*slot, held..held + tokens.len())
        }))
    }

    /// A snapshot is put off until the pass that would lose what it is for, which for a ring may never come.
    fn prepare_slot(&mut self, feed: &Feed) -> Result<()> {
        let (slot, earliest) = (feed.slot, self.cache.earliest_after(&self.run_of(feed, &feed.tokens)));
        let (Held { checkpoints, marks, .. }, HostCacheLimits { snapshots, snapshot_step, .. }) =
            (&self.slots[slot], self.host_caches);
        let is_due = snapshots > 0
            && snapshot_step > 0
            && self.held(slot) >= checkpoints.last_saved().saturating_add(snapshot_step);
        if is_due || marks.iter().any(|&mark| mark <= self.held(slot) && checkpoints.would_lose(mark, earliest)) {
            self.take_snapshot(slot);
        }
        self.slots[slot].checkpoints.prepare(&mut self.snapshotter, slot, earliest)
    }

    fn infer(&self, feeds: &[Feed], pass: Pass) -> Result<Tensor> {
        // A draft model may lack the target's last rows. Any token will do in their place, since the target checks every draft token.
        let last_token = self.model.config().vocabulary as u32 - 1;
        let known = Vec::from_iter(feeds.iter().flat_map(|feed| &feed.tokens).map(|&token| token.min(last_token)));
        let (mut runs, mut wanted, mut start) = (Vec::new(), Vec::new(), 0);
        for feed in feeds {
            let end = start + feed.tokens.len();
            runs.push(self.run_of(feed, &known[start..end]));
            wanted.extend((end - feed.wanted) as u32..end as u32);
            start = end;
        }
        pass(self.model, &self.cache, &runs, &wanted)
    }

    /// Gives the slot the first `length` tokens of `donor`, which may be itself.
    fn borrow(&mut self, slot: usize, donor: usize, length: usize) -> Result<()> {
        let (full, Held { tokens, pages, checkpoints, .. }) = (length / PAGE_TOKENS, &self.slots[donor]);
        let checkpoints = if donor == slot {
            checkpoints.clone()
        } else {
            checkpoints.detached(&mut self.snapshotter, donor, tokens.len(), length)
        };
        let (tokens, pages) = (tokens[..length].to_vec(), pages[..length.div_ceil(PAGE_TOKENS)].to_vec());
        pages.iter().for_each(|&page| self.holders[page as usize] += 1);
        self.release_after(slot, 0);
        self.slots[slot] = Held { tokens, pages, checkpoints, ..Held::default() };

        // The slot will write to the rest of its last page, so that one must be its own.
        if let Some(&original) = self.slots[slot].pages.get(full).filter(|&&page| self.holders[page as usize] > 1) {
            let Some(own) = self.free.pop() else {
                self.release_after(slot, full);
                return Ok(());
            };
            self.holders[original as usize] -= 1;
            (self.holders[own as usize], self.slots[slot].pages[full]) = (1, own);
            self.cache.copy(original, own)?;
        }
        Ok(())
    }

    /// Copies an idle slot to the host, if that is worth it and there is room. Failing only costs time later.
    fn swap_out(&mut self, slot: usize) {
        if std::mem::take(&mut self.slots[slot].may_swap_out)
            && self.held(slot) >= PAGE_TOKENS
            && let Err(error) = self.try_to_swap_out(slot)
        {
            tracing::warn!("dropping a conversation from the cache, since it could not be copied: {error}");
        }
    }

    fn try_to_swap_out(&mut self, slot: usize) -> Result<()> {
        let Held { tokens, adapters, pages, checkpoints, .. } = &self.slots[slot];
        let pages = &pages[..tokens.len().div_ceil(PAGE_TOKENS)];
        let (page_bytes, state_bytes) = (self.cache.page_bytes()?, self.snapshotter.state_bytes());
        let bytes = size_of_val(&tokens[..]) + pages.len() * page_bytes + state_bytes + checkpoints.bytes();
        if bytes <= self.prompt_cache.limit {
            self.prompt_cache.make_room(bytes);
            let checkpoints = checkpoints.detached(&mut self.snapshotter, slot, tokens.len(), tokens.len());
            self.prompt_cache.add(Conversation {
                tokens: tokens.clone(),
                adapters: adapters.clone(),
                pages: self.cache.save_pages(pages)?,
                checkpoints,
            });
        }
        Ok(())
    }

    fn swap_in(&mut self, slot: usize, conversation: &Conversation, length: usize, idle: &[usize]) -> Result<()> {
        self.release_after(slot, 0);
        self.reserve(slot, length, idle);
        let held = &mut self.slots[slot];
        held.tokens = conversation.tokens[..length.min(held.pages.len() * PAGE_TOKENS)].into();
        held.checkpoints = conversation.checkpoints.clone();
        self.cache.restore_pages(&conversation.pages, &held.pages)
    }

    /// Keeps only the slot's first `pages`.
    fn release_after(&mut self, slot: usize, pages: usize) {
        for page in self.slots[slot].pages.drain(pages..).rev() {
            self.holders[page as usize] -= 1;
            if self.holders[page as usize] == 0 {
                self.free.push(page);
            }
        }
        self.take_back(slot, pages * PAGE_TOKENS);
    }
}
