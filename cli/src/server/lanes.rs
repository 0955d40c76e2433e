//! Keeps light requests from waiting while heavy ones are parsed, rendered and tokenised.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The heaviest body of each lane, and how many it works on at a time.
const LANES: [(usize, usize); 4] = [(128 << 10, 16), (1 << 20, 8), (2 << 20, 4), (usize::MAX, 1)];
/// A JSON value takes about as much time and memory as this many bytes of text.
const VALUE_WEIGHT: usize = 64;

pub struct Lanes([(usize, Arc<Semaphore>); LANES.len()]);

impl Default for Lanes {
    fn default() -> Self {
        Self(LANES.map(|(heaviest, turns)| (heaviest, Arc::new(Semaphore::new(turns)))))
    }
}

impl Lanes {
    /// With this many threads, no lane waits for another's.
    pub fn threads() -> usize {
        LANES.iter().map(|(_, turns)| turns).sum()
    }

    /// Waits for a turn among bodies of about the same weight.
    pub async fn enter(&self, body: &[u8]) -> Option<OwnedSemaphorePermit> {
        // Those inside strings count too, since a string may hold JSON.
        let values = body.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
        let weight = body.len() + VALUE_WEIGHT * values;
        let (_, turns) = self.0.iter().find(|(heaviest, _)| weight <= *heaviest)?;
        turns.clone().acquire_owned().await.ok()
    }
}
