//! Snapshots of the slots' states, which reach the host a part at a time while decoding goes on.
//!
//! Taking a snapshot copies nothing. Each of its parts stays in the slot until its download starts, and that happens at
//! the latest before the part is overwritten. So a pass waits only for the parts that it writes: a few pages of the rings,
//! or a recurrent state.

use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use lanefuse::internal::{Download, Downloader, page_memory};
use lanefuse::{Device, PAGE_TOKENS, Tensor};

use super::saved::size;
use super::{Cache, Store};
use crate::Result;

/// The pages of every ring that make one part. Fewer take more calls, and more make a pass wait longer.
const PART_PAGES: usize = 2;
/// This is two recurrent states of a large model.
const MOST_PINNED_BYTES: usize = 128 << 20;

/// A slot's state as it once was, bit for bit.
pub struct SavedState {
    slot: usize,
    /// Each part's index, and its download. Until that has started, the part is unchanged in the slot.
    parts: Vec<(usize, OnceLock<Download>)>,
    bytes: usize,
}

impl SavedState {
    /// Its size on the host, once all of it is there.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn undownloaded(&self) -> impl Iterator<Item = &(usize, OnceLock<Download>)> {
        self.parts.iter().filter(|(_, download)| download.get().is_none())
    }
}

/// The same share of every slot's state, on one device.
struct Part {
    /// Which pages of the rings it is, or `None` for recurrent states.
    pages: Option<Range<usize>>,
    /// The first axis is the slot.
    tensors: Vec<Tensor>,
}

impl Part {
    fn of_slot(&self, slot: usize) -> Result<Vec<Tensor>> {
        self.tensors.iter().map(|tensor| Ok(tensor.select(0, slot)?)).collect()
    }

    /// In one slot.
    fn bytes(&self) -> usize {
        self.tensors.iter().map(|tensor| size(tensor) / tensor.shape()[0]).sum()
    }

    /// Whether tokens at these positions change it, where a ring has `ring_pages`.
    fn is_written_at(&self, positions: &Range<usize>, ring_pages: usize) -> bool {
        let written = (positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS)).take(ring_pages);
        self.pages.as_ref().is_none_or(|own| written.map(|page| page % ring_pages).any(|page| own.contains(&page)))
    }
}

/// The slots' states, divided into parts.
pub struct StateParts {
    parts: Vec<Part>,
    ring_pages: usize,
}

impl StateParts {
    pub fn of(cache: &Cache) -> Result<Self> {
        let (mut rings, mut recurrent, ring_pages) = (Vec::new(), Vec::new(), cache.ring.map_or(0, |ring| ring.pages));
        for store in &cache.layers {
            match store {
                Store::Paged(_) | Store::Shared => {}
                Store::Sliding(cache) => {
                    for tensor in page_memory(cache, 0, cache.pages())? {
                        let shape = [cache.pages() / ring_pages, ring_pages, tensor.len() / cache.pages()];
                        rings.push(tensor.reshape(&shape)?);
                    }
                }
                Store::Recurrent { history, memory } => recurrent.extend([history.clone(), memory.clone()]),
            }
        }
        Self::new(&rings, &recurrent)
    }

    /// A ring is `[slots, pages, elements]`, and a recurrent state `[slots, ..]`.
    fn new(rings: &[Tensor], recurrent: &[Tensor]) -> Result<Self> {
        let on_one_device = |a: &Tensor, b: &Tensor| a.device() == b.device();
        let whole = |tensors: &[Tensor]| Part { pages: None, tensors: tensors.into() };
        let mut parts = Vec::from_iter(recurrent.chunk_by(on_one_device).map(whole));
        let ring_pages = rings.first().map_or(0, |ring| ring.shape()[1]);
        for first in (0..ring_pages).step_by(PART_PAGES) {
            let pages = first..ring_pages.min(first + PART_PAGES);
            for rings in rings.chunk_by(on_one_device) {
                let tensors = rings.iter().map(|ring| ring.narrow(1, first, pages.len())).collect::<Result<_, _>>()?;
                parts.push(Part { pages: Some(pages.clone()), tensors });
            }
        }
        Ok(Self { parts, ring_pages })
    }

    /// The most that a snapshot takes.
    pub fn bytes(&self) -> usize {
        self.parts.iter().map(Part::bytes).sum()
    }

    /// The pinned memory that snapshots pass through on their way from a GPU.
    pub fn pinned_bytes(&self) -> usize {
        MOST_PINNED_BYTES.min(2 * self.bytes())
    }
}

/// Takes and restores a cache's snapshots. It must be told of every pass before that runs.
pub struct Snapshotter {
    states: StateParts,
    downloader: Downloader,
    /// The snapshots that may have a part in their slot alone, the oldest first.
    unfinished: Vec<Weak<SavedState>>,
}

impl Snapshotter {
    /// Without `pinned_bytes`, the caller waits for each part as it is downloaded.
    pub fn new(states: StateParts, device: &Device, pinned_bytes: usize) -> Self {
        Self { states, downloader: Downloader::new(device, pinned_bytes), unfinished: Vec::new() }
    }

    /// The most that a snapshot takes.
    pub fn state_bytes(&self) -> usize {
        self.states.bytes()
    }

    /// The state of a slot that holds so many tokens.
    pub fn take(&mut self, slot: usize, tokens: usize) -> Arc<SavedState> {
        let StateParts { parts, ring_pages } = &self.states;
        let used =
            Vec::from_iter((0..parts.len()).filter(|&index| parts[index].is_written_at(&(0..tokens), *ring_pages)));
        let bytes = used.iter().map(|&index| parts[index].bytes()).sum();
        let parts = used.into_iter().map(|index| (index, OnceLock::new())).collect();
        let saved = Arc::new(SavedState { slot, parts, bytes });
        self.unfinished.push(Arc::downgrade(&saved));
        saved
    }

    /// Gives a slot the state that any slot had.
    pub fn restore(&mut self, saved: &SavedState, slot: usize) -> Result<()> {
        for (index, download) in &saved.parts {
            if download.get().is_none() && saved.slot == slot {
                continue;
            }
            self.rescue(slot, |other, _| other == *index)?;
            self.downloader.fence()?;
            let part = &self.states.parts[*index];
            if let Some(download) = download.get() {
                let mut rest = download.wait()?;
                for to in part.of_slot(slot)? {
                    to.write_bytes(rest.split_off(..size(&to)).expect("it was read from tensors of these sizes"))?;
                }
            } else {
                let sources = part.of_slot(saved.slot)?;
                part.of_slot(slot)?.iter().zip(sources).try_for_each(|(to, from)| to.copy_from(&from))?;
            }
        }
        Ok(())
    }

    /// Readies the snapshots for a pass that writes these positions of these slots, and has one more part downloaded
    /// beside it. After an error the pass must not run.
    pub fn before_pass(&mut self, writes: impl IntoIterator<Item = (usize, Range<usize>)>) -> Result<()> {
        self.unfinished.retain(|saved| saved.upgrade().is_some_and(|saved| saved.undownloaded().next().is_some()));
        let (has_time, ring_pages) = (self.downloader.is_idle(), self.states.ring_pages);
        for (slot, positions) in writes {
            self.rescue(slot, |_, part| part.is_written_at(&positions, ring_pages))?;
        }
        self.downloader.fence()?;

        // Whatever is left is not written by this pass, and the next fence comes before anything else that writes.
        let oldest = self.unfinished.iter().find_map(Weak::upgrade).filter(|_| has_time);
        match oldest.as_ref().and_then(|saved| Some((saved.slot, saved.undownloaded().next()?))) {
            Some((slot, part)) => self.download(slot, part),
            None => Ok(()),
        }
    }

    /// Waits until all snapshots are on the host.
    pub fn finish(&mut self) -> Result<()> {
        for saved in Vec::from_iter(self.unfinished.iter().filter_map(Weak::upgrade)) {
            self.rescue(saved.slot, |_, _| true)?;
            let mut downloads = saved.parts.iter().filter_map(|(_, download)| download.get());
            downloads.try_for_each(|download| download.wait().map(drop))?;
        }
        Ok(())
    }

    /// Starts the downloads that snapshots still need of the slot's chosen parts. A fence must follow before those change.
    fn rescue(&mut self, slot: usize, is_chosen: impl Fn(usize, &Part) -> bool) -> Result<()> {
        for saved in Vec::from_iter(self.unfinished.iter().filter_map(Weak::upgrade).filter(|saved| saved.slot == slot))
        {
            for part @ &(index, _) in saved.undownloaded() {
                if is_chosen(index, &self.states.parts[index]) {
                    self.download(slot, part)?;
                }
            }
        }
        Ok(())
    }

    fn download(&mut self, slot: usize, (index, download): &(usize, OnceLock<Download>)) -> Result<()> {
        let started = self.downloader.start(self.states.parts[*index].of_slot(slot)?)?;
        download.get_or_init(|| started);
        Ok(())
    }
}

#[cfg(test)]
mod tests;
