//! A model and its cache, whose pages are shared out among slots.
//!
//! A slot keeps its tokens after its request ends. Slots whose tokens start alike hold the same pages. A page with
//! several holders is full, and nobody writes to it.

use lanefuse::Tensor;
use lanefuse::internal::{CacheType, PAGE_TOKENS};

use crate::Result;
use crate::model::{Cache, Model, Run};

pub struct PagedModel<'a> {
    pub model: &'a Model,
    cache: Cache,
    slots: Vec<Held>,
    /// How many slots hold each page.
    holders: Vec<u32>,
    free: Vec<u32>,
}

#[derive(Clone, Default)]
struct Held {
    /// Those whose keys and values the pages hold.
    tokens: Vec<u32>,
    pages: Vec<u32>,
}

/// The next tokens of a slot.
pub struct Feed {
    pub slot: usize,
    pub tokens: Vec<u32>,
    /// How many of the last ones need logits.
    pub wanted: usize,
}

impl<'a> PagedModel<'a> {
    pub fn new(model: &'a Model, slots: usize, tokens: usize, types: [CacheType; 2]) -> Result<Self> {
        let cache = Cache::new(model, tokens.next_multiple_of(PAGE_TOKENS), types)?;
        let (holders, free) = (vec![0; cache.pages()], (0..cache.pages() as u32).rev().collect());
        Ok(Self { model, cache, slots: vec![Held::default(); slots], holders, free })
    }

    /// The number of the slot's tokens.
    pub fn held(&self, slot: usize) -> usize {
        self.slots[slot].tokens.len()
    }

    /// How many of `tokens` the slot's own start with.
    pub fn shared(&self, slot: usize, tokens: &[u32]) -> usize {
        self.slots[slot].tokens.iter().zip(tokens).take_while(|(held, token)| held == token).count()
    }

    /// Gives the slot the longest start of `tokens` that any slot has, in place of what it held.
    pub fn adopt(&mut self, slot: usize, tokens: &[u32]) -> Result<()> {
        let donors = (0..self.slots.len()).map(|donor| (self.shared(donor, tokens), donor == slot, donor));
        let (length, _, donor) = donors.max().expect("there is a slot");
        let (full, rest) = (length / PAGE_TOKENS, length % PAGE_TOKENS);
        let pages = self.slots[donor].pages[..length.div_ceil(PAGE_TOKENS)].to_vec();
        pages.iter().for_each(|&page| self.holders[page as usize] += 1);
        while self.release_last(slot) {}
        let partial = pages.get(full).copied();
        self.slots[slot] = Held { tokens: tokens[..length].into(), pages };

        // The slot will write to the rest of its last page, so that one must be its own.
        if let Some(original) = partial.filter(|&page| self.holders[page as usize] > 1) {
            self.release_last(slot);
            if self.reserve(slot, length, &[]) {
                self.cache.copy(original, self.slots[slot].pages[full], rest)?;
                self.slots[slot].tokens.extend(&tokens[length - rest..length]);
            }
        }
        Ok(())
    }

    /// Whether the slot now has pages for `length` tokens. When none is free, `victims` give up theirs, in order.
    pub fn reserve(&mut self, slot: usize, length: usize, victims: &[usize]) -> bool {
        while self.slots[slot].pages.len() * PAGE_TOKENS < length {
            if let Some(page) = self.free.pop() {
                self.holders[page as usize] = 1;
                self.slots[slot].pages.push(page);
            } else if !victims.iter().any(|&victim| self.release_last(victim)) {
                return false;
            }
        }
        true
    }

    /// Takes back tokens that were added since the last [`adopt`](Self::adopt) of any slot.
    pub fn take_back(&mut self, slot: usize, length: usize) {
        self.slots[slot].tokens.truncate(length);
    }

    /// Adds the tokens, for which there are pages, and returns the wanted logits.
    pub fn run(&mut self, feeds: &[Feed]) -> Result<Tensor> {
        // A draft model may lack the target's last rows. Any token will do in their place, since it only guesses.
        let last_token = self.model.config().vocabulary as u32 - 1;
        let known = Vec::from_iter(feeds.iter().flat_map(|feed| &feed.tokens).map(|&token| token.min(last_token)));
        let (mut runs, mut wanted, mut start) = (Vec::new(), Vec::new(), 0);
        for feed in feeds {
            let (held, end) = (&self.slots[feed.slot], start + feed.tokens.len());
            runs.push(Run { pages: &held.pages, cached: held.tokens.len(), tokens: &known[start..end] });
            wanted.extend((end - feed.wanted) as u32..end as u32);
            start = end;
        }
        let logits = self.model.infer(&self.cache, &runs, &wanted)?;
        feeds.iter().for_each(|feed| self.slots[feed.slot].tokens.extend(&feed.tokens));
        Ok(logits)
    }

    /// Whether the slot had a page to give up.
    fn release_last(&mut self, slot: usize) -> bool {
        let held = &mut self.slots[slot];
        let Some(page) = held.pages.pop() else { return false };
        held.tokens.truncate(held.pages.len() * PAGE_TOKENS);
        self.holders[page as usize] -= 1;
        if self.holders[page as usize] == 0 {
            self.free.push(page);
        }
        true
    }
}
