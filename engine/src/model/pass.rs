//! What all layers share while some tokens go through them.

use lanefuse::{Sequences, Tensor};

use super::cache::Visit;

/// Which random numbers dropout uses. They belong to a token's place in its step, however the step is cut into passes.
#[derive(Clone, Copy, Debug)]
pub struct Noise {
    /// One for each step.
    pub seed: u64,
    /// How many of the step's tokens came before this pass.
    pub first_token: u64,
}

pub enum Mixing<'a> {
    /// Whole sequences, one after another.
    Packed(Sequences),
    /// The next tokens of sequences whose earlier ones are in a cache.
    Cached(Visit<'a>),
}

pub struct Pass<'a> {
    pub rotations: &'a Tensor,
    pub positions: Tensor,
    pub mixing: Mixing<'a>,
    /// Only while training.
    pub noise: Option<Noise>,
}
