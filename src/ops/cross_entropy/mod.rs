//! The language model's loss, and its gradient in the logits' place.

mod cpu;
mod linear;

pub use linear::{LinearCrossEntropy, head_chunk};

use crate::checker::Checker;
use crate::params::decoder::{CrossEntropyParams, Matrix};
use crate::runtime::rowwise::MAX_ROWS;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// The kernel counts columns in an `int`.
const MAX_VOCABULARY: usize = 1 << 30;

/// Sets the f32 `losses` to each row's `-log(softmax(logits)[target])`, after `cap * tanh(logits / cap)` if there is a
/// soft cap. Given each loss's own gradient in f32, it overwrites the logits with theirs.
///
/// The vocabulary may have any size. A row whose `u32` target lies past it has loss and gradient zero, whatever its
/// logits; in any other row, a logit that is not finite makes the loss NaN.
pub fn cross_entropy(
    logits: &Tensor,
    targets: &Tensor,
    soft_cap: Option<f32>,
    loss_gradients: Option<&Tensor>,
    losses: &Tensor,
) -> Result<()> {
    logits.device().run(&CrossEntropy { logits, targets, soft_cap, loss_gradients, losses })
}

struct CrossEntropy<'a> {
    logits: &'a Tensor,
    targets: &'a Tensor,
    soft_cap: Option<f32>,
    loss_gradients: Option<&'a Tensor>,
    losses: &'a Tensor,
}

impl Op for CrossEntropy<'_> {
    const NAME: &'static str = "cross_entropy";

    fn operands(&self) -> Operands<'_> {
        let operands = Operands::default().reads("targets", self.targets).writes("losses", self.losses);
        match self.loss_gradients {
            Some(gradients) => operands.reads("loss_gradients", gradients).writes("logits", self.logits),
            None => operands.reads("logits", self.logits),
        }
    }

    fn check(&self, check: Checker) -> Result<()> {
        let [rows, vocabulary] = check.rank("logits", self.logits)?;
        check.dtype("logits", self.logits, &DType::FLOATS)?;
        check.dense_rows("logits", self.logits)?;
        check.one_per_row("targets", self.targets, DType::U32, rows)?;
        check.one_per_row("losses", self.losses, DType::F32, rows)?;
        check.positive("soft_cap", self.soft_cap)?;
        if let Some(gradients) = self.loss_gradients {
            check.one_per_row("loss_gradients", gradients, DType::F32, rows)?;
        }
        check.at_most("the number of rows", rows, MAX_ROWS)?;
        check.at_most("the vocabulary", vocabulary, MAX_VOCABULARY)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let params = CrossEntropyParams {
            logits: Matrix::of(self.logits),
            targets: self.targets.pointer(),
            losses: self.losses.pointer(),
            loss_gradients: Tensor::pointer_or_null(self.loss_gradients),
            vocabulary: self.logits.shape()[1] as i32,
            soft_cap: self.soft_cap.unwrap_or(0.0),
        };
        plan.moves([self.logits; 2]);
        plan.launch(plan.kernel_for(Self::NAME, self.logits.dtype())?, [self.losses.len(), 1, 1], params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        cpu::run(self, host);
        Ok(())
    }
}
