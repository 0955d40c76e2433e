//! One allocation that a whole job lives in, so that the job's memory is known, and held, before it starts.
//!
//! A block goes to the lowest address at which it fits. That choice does not depend on the arena's size, so a dry run in
//! a boundless arena tells how large the real one has to be.

use std::collections::BTreeMap;

pub struct Arena {
    pub start: usize,
    pub bytes: usize,
    /// The high-water mark: the furthest that any block has ended from the start.
    pub reach: usize,
    /// Free blocks' sizes by address. No two touch.
    free: BTreeMap<usize, usize>,
}

impl Arena {
    pub fn new(start: usize, bytes: usize) -> Self {
        Self { start, bytes, reach: 0, free: BTreeMap::from([(start, bytes)]) }
    }

    pub fn contains(&self, address: usize) -> bool {
        (self.start..self.start + self.bytes).contains(&address)
    }

    pub fn is_idle(&self) -> bool {
        self.free.get(&self.start) == Some(&self.bytes)
    }

    pub fn take(&mut self, bytes: usize) -> Option<usize> {
        let (&address, &available) = self.free.iter().find(|(_, available)| **available >= bytes)?;
        self.free.remove(&address);
        if available > bytes {
            self.free.insert(address + bytes, available - bytes);
        }
        self.reach = self.reach.max(address + bytes - self.start);
        Some(address)
    }

    pub fn release(&mut self, address: usize, bytes: usize) {
        let bytes = bytes + self.free.remove(&(address + bytes)).unwrap_or(0);
        match self.free.range_mut(..address).next_back() {
            Some((before, length)) if before + *length == address => *length += bytes,
            _ => drop(self.free.insert(address, bytes)),
        }
    }
}
