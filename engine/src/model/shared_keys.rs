//! The keys and values that later layers attend to in a pass over whole sequences, and the sums of their gradients.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use lanefuse::Tensor;
use lanefuse::internal::ops::scale;

use crate::Result;

/// By the layer that made them. They outlive its record, so gradient checkpointing needs no other layer to redo one.
#[derive(Default)]
pub struct SharedKeys(Mutex<BTreeMap<usize, Shared>>);

/// Each pair is of the keys after RoPE and of the values.
struct Shared {
    values: [Tensor; 2],
    gradients: Option<[Tensor; 2]>,
}

impl SharedKeys {
    /// When a layer is computed again, the ones from its first time stay.
    pub fn keep(&self, source: usize, values: [Tensor; 2]) {
        self.all().entry(source).or_insert(Shared { values, gradients: None });
    }

    pub fn of(&self, source: usize) -> [Tensor; 2] {
        self.all()[&source].values.clone()
    }

    /// Adds one later layer's gradients to the sums. The first layer's become the sums.
    pub fn add_gradients(&self, source: usize, gradients: [&Tensor; 2]) -> Result<()> {
        match &mut self.all().get_mut(&source).expect("the forward pass kept them").gradients {
            Some(sums) => add(gradients, sums.each_ref()),
            sums => {
                *sums = Some(gradients.map(Tensor::clone));
                Ok(())
            }
        }
    }

    /// Adds the sums to the source's own gradients, and frees all that was kept for it.
    pub fn move_gradients(&self, source: usize, own: [&Tensor; 2]) -> Result<()> {
        let sums = self.all().remove(&source).and_then(|shared| shared.gradients).expect("later layers came first");
        add(sums.each_ref(), own)
    }

    fn all(&self) -> MutexGuard<'_, BTreeMap<usize, Shared>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn add(terms: [&Tensor; 2], sums: [&Tensor; 2]) -> Result<()> {
    Ok(terms.into_iter().zip(sums).try_for_each(|(term, sum)| scale(term, 1.0, Some(sum), sum))?)
}
