//! Cuts the rows of a step, or of an evaluation, into passes that fit in memory.

use lanefuse::internal::run_pass;
use lanefuse::{DType, Tensor};

use crate::Result;
use crate::data::Example;
use crate::model::Model;

/// Some consecutive rows, which go through the model together.
pub(super) struct Pass<'a> {
    pub rows: &'a [&'a Example],
    /// How many rows, and how many tokens, the earlier passes had.
    pub first_row: usize,
    pub first_token: usize,
    /// For the loss of each of its labelled tokens.
    pub losses: Tensor,
}

/// How rows are packed into passes.
#[derive(Clone, Copy)]
pub(crate) struct Packing {
    /// The most tokens in a pass.
    pub capacity: usize,
    /// This many consecutive rows stay in one pass, as the two of a pair must.
    pub together: usize,
}

impl Packing {
    /// The rows of each pass.
    pub fn cut<'a>(self, mut rows: &'a [&'a Example]) -> impl Iterator<Item = &'a [&'a Example]> {
        std::iter::from_fn(move || {
            let mut filled = 0;
            let fits = |group: &&[&Example]| {
                filled += tokens(group);
                filled <= self.capacity
            };
            let groups = rows.chunks(self.together).take_while(fits).count().max(1);
            rows.split_off(..groups * self.together)
        })
    }

    /// Calls `run` with each pass, and returns the losses of all labelled tokens.
    pub(super) fn run(
        self,
        model: &Model,
        rows: &[&Example],
        mut run: impl FnMut(Pass) -> Result<()> + Send,
    ) -> Result<Tensor> {
        let labels = |rows: &[&Example]| rows.iter().map(|row| row.labelled_tokens()).sum::<usize>();
        let losses = Tensor::empty(model.device(), DType::F32, &[labels(rows)])?;
        let (mut first_row, mut first_token, mut first_label) = (0, 0, 0);
        for own in self.cut(rows) {
            let own_losses = losses.narrow(0, first_label, labels(own))?;
            first_label += own_losses.len();
            let pass = Pass { rows: own, first_row, first_token, losses: own_losses };
            run_pass(model.device(), || run(pass))?;
            (first_row, first_token) = (first_row + own.len(), first_token + tokens(own));
        }
        Ok(losses)
    }
}

pub(super) fn tokens(rows: &[&Example]) -> usize {
    rows.iter().map(|row| row.tokens.len()).sum()
}

/// The log-probability of each row's labelled tokens, given those tokens' `losses`.
pub(super) fn log_probs(rows: &[&Example], losses: &Tensor) -> Result<Vec<f64>> {
    let mut losses = losses.to_vec::<f32>()?.into_iter().map(f64::from);
    Ok(rows.iter().map(|row| -losses.by_ref().take(row.labelled_tokens()).sum::<f64>()).collect())
}
