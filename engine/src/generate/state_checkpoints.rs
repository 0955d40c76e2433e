//! Checkpoints of a slot's sliding-window and recurrent state.
//!
//! Unlike the paged cache, such a state cannot be cut back to any shorter prefix. [`StateCheckpoints`] tracks the
//! prefix lengths that it can be restored to, by itself or from a snapshot on the host.

use std::sync::Arc;

use crate::Result;
use crate::model::{SavedState, Snapshotter};

/// A slot's saved state. A sequence can go on from it at any length from `earliest` to `latest`.
#[derive(Clone)]
pub struct Snapshot {
    earliest: usize,
    latest: usize,
    saved: Arc<SavedState>,
}

#[derive(Clone, Default)]
pub struct StateCheckpoints {
    /// The shortest prefix that the live state can be rolled back to.
    earliest: usize,
    /// A snapshot to restore before the next pass.
    pending: Option<Snapshot>,
    /// The earliest first.
    snapshots: Vec<Snapshot>,
}

impl StateCheckpoints {
    /// The most of the first `length` tokens that the sequence can go on from.
    pub fn reach(&self, length: usize) -> usize {
        if length >= self.earliest { length } else { self.best(length).map_or(0, |best| best.latest.min(length)) }
    }

    /// Goes back to [`reach`](Self::reach), and returns that. Other tokens may follow, so nothing later is kept.
    pub fn go_back(&mut self, length: usize) -> usize {
        let reached = self.reach(length);
        if length < self.earliest {
            self.pending = self.best(length).cloned();
            self.earliest = self.pending.as_ref().map_or(0, |snapshot| snapshot.earliest);
        }
        self.snapshots.retain(|snapshot| snapshot.earliest <= reached);
        self.snapshots.iter_mut().for_each(|snapshot| snapshot.latest = snapshot.latest.min(reached));
        if reached == 0 {
            *self = Self::default();
        }
        reached
    }

    /// Whether a pass after which the state goes back only to `earliest` would put `length` out of reach.
    pub fn would_lose(&self, length: usize, earliest: usize) -> bool {
        let is_saved = self.best(length).is_some_and(|best| best.latest >= length);
        (self.earliest.max(1)..earliest).contains(&length) && !is_saved
    }

    /// The length of the last snapshot, or 0.
    pub fn last_saved(&self) -> usize {
        self.snapshots.last().map_or(0, |snapshot| snapshot.latest)
    }

    /// Readies the state for a pass, after which it goes back only to `earliest`.
    pub fn prepare(&mut self, snapshotter: &mut Snapshotter, slot: usize, earliest: usize) -> Result<()> {
        if let Some(snapshot) = &self.pending {
            snapshotter.restore(&snapshot.saved, slot)?;
        }
        (self.pending, self.earliest) = (None, self.earliest.max(earliest));
        Ok(())
    }

    /// Takes a snapshot of the state, which holds `length` tokens, and keeps `most` in all.
    pub fn save(&mut self, snapshotter: &mut Snapshotter, slot: usize, length: usize, most: usize) {
        let saved = match &self.pending {
            Some(snapshot) => snapshot.saved.clone(),
            None => snapshotter.take(slot, length),
        };
        self.snapshots.retain(|snapshot| snapshot.earliest < self.earliest);
        self.snapshots.push(Snapshot { earliest: self.earliest, latest: length, saved });
        while self.snapshots.len() > most.max(1) {
            self.thin();
        }
    }

    /// A copy that does not depend on the slot's live state, for a conversation that leaves the device. The state holds
    /// `held` tokens. It is saved first, if that is the only way to go on from the first `length` of them.
    pub fn detached(&self, snapshotter: &mut Snapshotter, slot: usize, held: usize, length: usize) -> Self {
        let mut copy = self.clone();
        if snapshotter.state_bytes() > 0 {
            if self.would_lose(length, usize::MAX) {
                copy.save(snapshotter, slot, held, usize::MAX);
            }
            (copy.earliest, copy.pending) = (usize::MAX, None);
        }
        copy
    }

    /// The size of its snapshots.
    pub fn bytes(&self) -> usize {
        self.snapshots.iter().map(|snapshot| snapshot.saved.bytes()).sum()
    }

    fn best(&self, length: usize) -> Option<&Snapshot> {
        self.snapshots.iter().rfind(|snapshot| snapshot.earliest <= length)
    }

    /// Drops the snapshot that leaves the smallest gap for its age, since edits are likelier near the end.
    fn thin(&mut self) {
        let lengths = Vec::from_iter([0].into_iter().chain(self.snapshots.iter().map(|snapshot| snapshot.latest)));
        let cost = |around: &[usize]| (around[2] - around[0]) as f64 / (self.last_saved() + 1 - around[1]) as f64;
        let cheapest = lengths.windows(3).map(cost).enumerate().min_by(|(_, a), (_, b)| a.total_cmp(b));
        self.snapshots.remove(cheapest.map_or(0, |(at, _)| at));
    }
}
