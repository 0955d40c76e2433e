//! A caching allocator. The device's own is slow and waits for all work, so memory is taken in segments and reused.
//!
//! With one stream, a block can be handed out again the moment that it is released: whatever still uses it was queued
//! earlier than whatever will.

use std::collections::{BTreeMap, BTreeSet};

use super::arena::Arena;
use crate::Result;

const ALIGNMENT: usize = 256;
/// Smaller blocks share segments of their own, so that one which lives long cannot pin a large segment.
const SMALL: usize = 1 << 20;
const SEGMENT: usize = 2 << 20;

/// Where segments come from.
pub trait Source {
    /// `None` if there is too little memory.
    fn allocate(&self, bytes: usize) -> Result<Option<usize>>;

    /// # Safety
    ///
    /// `address` and `bytes` must be those of one `allocate`, and the memory must not be used again.
    unsafe fn free(&self, address: usize, bytes: usize);
}

/// How much of a device's memory this crate holds, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// What tensors take up now.
    pub in_use: usize,
    /// What has been taken from the device, including what is cached for reuse.
    pub reserved: usize,
    /// The most that `reserved` has been.
    pub peak: usize,
}

#[derive(Clone, Copy)]
struct Segment {
    bytes: usize,
    small: bool,
    /// Which of the segments this was. Ties go to the oldest and not to the lowest address, so that a dry run makes the
    /// same choices as a real one.
    number: usize,
}

pub struct Pool {
    /// Serves every block that it has room for.
    arena: Option<Arena>,
    segments: BTreeMap<usize, Segment>,
    segments_made: usize,
    /// Free blocks' sizes by address, to merge neighbours.
    free: BTreeMap<usize, usize>,
    /// Free blocks as (small, bytes, segment number, address), to find the best fit.
    by_size: BTreeSet<(bool, usize, usize, usize)>,
    /// Without caching each block is an allocation of its exact size, whose end a memory checker can guard.
    caching: bool,
    pub limit: usize,
    pub usage: MemoryUse,
}

impl Pool {
    pub fn new(limit: usize, caching: bool) -> Self {
        let (segments, free, by_size) = Default::default();
        Self { arena: None, segments, segments_made: 0, free, by_size, caching, limit, usage: MemoryUse::default() }
    }

    /// A pool with the same settings, and no memory.
    pub fn empty_like(&self) -> Self {
        Self::new(self.limit, self.caching)
    }

    /// Counts a block that came from elsewhere, unless it would pass the limit.
    pub fn count_borrowed(&mut self, bytes: usize) -> bool {
        let fits = bytes <= self.limit.saturating_sub(self.usage.reserved);
        if fits {
            let MemoryUse { in_use, reserved, peak } = self.usage;
            self.usage =
                MemoryUse { in_use: in_use + bytes, reserved: reserved + bytes, peak: peak.max(reserved + bytes) };
        }
        fits
    }

    pub fn count_returned(&mut self, bytes: usize) {
        self.usage.in_use -= bytes;
        self.usage.reserved -= bytes;
    }

    /// Takes `bytes` in one piece, unless an earlier one is in use. Returns false if the source has no such piece.
    pub fn set_aside(&mut self, source: &impl Source, bytes: usize) -> Result<bool> {
        self.trim(source);
        if !self.caching || self.arena.is_some() || bytes == 0 {
            return Ok(true);
        }
        self.arena = self.reserve(source, bytes)?.map(|start| Arena::new(start, bytes));
        Ok(self.arena.is_some())
    }

    pub fn arena_reach(&self) -> usize {
        self.arena.as_ref().map_or(0, |arena| arena.reach)
    }

    pub fn stop_caching(&mut self, source: &impl Source) {
        self.caching = false;
        self.trim(source);
    }

    /// A block's address and size, or `None` if it does not fit.
    pub fn take(&mut self, source: &impl Source, bytes: usize) -> Result<Option<(usize, usize)>> {
        let bytes = bytes.max(1).next_multiple_of(if self.caching { ALIGNMENT } else { 1 });
        if let Some(address) = self.arena.as_mut().and_then(|arena| arena.take(bytes)) {
            self.usage.in_use += bytes;
            return Ok(Some((address, bytes)));
        }
        let small = bytes < SMALL;
        let cached = self.by_size.range((small, bytes, 0, 0)..).next().filter(|fit| self.caching && fit.0 == small);
        let (address, available) = match cached {
            Some(&(_, available, _, address)) => {
                self.unlist(address);
                (address, available)
            }
            None => {
                let segment_bytes = if self.caching { bytes.next_multiple_of(SEGMENT) } else { bytes };
                let Some(address) = self.grow(source, segment_bytes, small)? else { return Ok(None) };
                (address, segment_bytes)
            }
        };
        if available > bytes {
            self.list(address + bytes, available - bytes);
        }
        self.usage.in_use += bytes;
        Ok(Some((address, bytes)))
    }

    /// # Safety
    ///
    /// The block must come from `take`, and no work queued from now on may use it.
    pub unsafe fn release(&mut self, source: &impl Source, mut address: usize, mut bytes: usize) {
        self.usage.in_use -= bytes;
        if let Some(arena) = self.arena.as_mut().filter(|arena| arena.contains(address)) {
            return arena.release(address, bytes);
        }
        if self.free.contains_key(&(address + bytes)) && !self.segments.contains_key(&(address + bytes)) {
            bytes += self.unlist(address + bytes);
        }
        if let Some((&before, &length)) = self.free.range(..address).next_back()
            && before + length == address
            && !self.segments.contains_key(&address)
        {
            (address, bytes) = (before, bytes + self.unlist(before));
        }
        self.list(address, bytes);
        if !self.caching {
            self.trim(source);
        }
    }

    /// Gives back the segments that are wholly free, and the arena if it is.
    pub fn trim(&mut self, source: &impl Source) {
        if let Some(arena) = self.arena.take_if(|arena| arena.is_idle()) {
            self.usage.reserved -= arena.bytes;
            // SAFETY: the arena is one allocation, of which no block is in use and none can be handed out any more.
            unsafe { source.free(arena.start, arena.bytes) };
        }
        let whole = |(address, bytes): &(usize, usize)| self.segments.get(address).is_some_and(|s| s.bytes == *bytes);
        let idle: Vec<_> = self.free.iter().map(|(&address, &bytes)| (address, bytes)).filter(whole).collect();
        for (address, bytes) in idle {
            self.unlist(address);
            self.segments.remove(&address);
            self.usage.reserved -= bytes;
            // SAFETY: this is a whole segment, of which no block is in use and none can be handed out any more.
            unsafe { source.free(address, bytes) };
        }
    }

    fn grow(&mut self, source: &impl Source, bytes: usize, small: bool) -> Result<Option<usize>> {
        // Idle segments were too small for this block. The new one can be split to serve what they served.
        if !small || self.usage.reserved + bytes > self.limit {
            self.trim(source);
        }
        let Some(address) = self.reserve(source, bytes)? else { return Ok(None) };
        self.segments.insert(address, Segment { bytes, small, number: self.segments_made });
        self.segments_made += 1;
        Ok(Some(address))
    }

    fn reserve(&mut self, source: &impl Source, bytes: usize) -> Result<Option<usize>> {
        if self.usage.reserved + bytes > self.limit {
            return Ok(None);
        }
        let Some(address) = source.allocate(bytes)? else { return Ok(None) };
        self.usage.reserved += bytes;
        self.usage.peak = self.usage.peak.max(self.usage.reserved);
        Ok(Some(address))
    }

    fn size_key(&self, address: usize, bytes: usize) -> (bool, usize, usize, usize) {
        let (_, segment) = self.segments.range(..=address).next_back().expect("every block lies in a segment");
        (segment.small, bytes, segment.number, address)
    }

    fn list(&mut self, address: usize, bytes: usize) {
        self.free.insert(address, bytes);
        self.by_size.insert(self.size_key(address, bytes));
    }

    fn unlist(&mut self, address: usize) -> usize {
        let bytes = self.free.remove(&address).expect("only free blocks are unlisted");
        self.by_size.remove(&self.size_key(address, bytes));
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::executor::Executor;
    use crate::random::Random;

    #[test]
    fn blocks_never_overlap_and_everything_comes_back() {
        [0, 20 << 20, 96 << 20].into_iter().for_each(take_and_release_at_random);
    }

    fn take_and_release_at_random(arena_bytes: usize) {
        let (source, mut pool, mut random) = (Executor::dry(), Pool::new(96 << 20, true), Random::new(1));
        assert!(!pool.set_aside(&source, 97 << 20).unwrap());
        assert!(pool.set_aside(&source, arena_bytes).unwrap());
        assert_eq!(pool.usage.reserved, arena_bytes);
        let mut live = BTreeMap::new();
        for _ in 0..5000 {
            let scale = random.pick(&[1 << 10, 1 << 20, 1 << 23]);
            if let Some((address, bytes)) = pool.take(&source, random.range(0..scale)).unwrap() {
                assert!(live.range(..address + bytes).next_back().is_none_or(|(start, size)| start + size <= address));
                live.insert(address, bytes);
            }
            while live.len() > random.range(20..60) {
                let address = *live.keys().nth(random.range(0..live.len())).unwrap();
                // SAFETY: a dry run's memory is never used.
                unsafe { pool.release(&source, address, live.remove(&address).unwrap()) };
            }
            assert_eq!(pool.usage.in_use, live.values().sum::<usize>());
        }
        assert!(pool.usage.peak <= 96 << 20);
        for (address, bytes) in live {
            // SAFETY: as above.
            unsafe { pool.release(&source, address, bytes) };
        }
        pool.trim(&source);
        assert_eq!(pool.usage.reserved, 0);
    }
}
