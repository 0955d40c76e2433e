//! The cap on a model's logits, where no loss follows. The loss has it built in.

use crate::checker::{Checker, ensure};
use crate::params::decoder::SoftCapParams;
use crate::runtime::maths::tanh;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// Turns each of `logits`, which are contiguous f32, into `cap * tanh(logit / cap)`.
pub fn soft_cap(logits: &Tensor, cap: f32) -> Result<()> {
    logits.device().run(&SoftCap { logits, cap })
}

struct SoftCap<'a> {
    logits: &'a Tensor,
    cap: f32,
}

impl Op for SoftCap<'_> {
    const NAME: &'static str = "soft_cap";

    fn operands(&self) -> Operands<'_> {
        Operands::default().writes("logits", self.logits)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let Self { logits, cap } = *self;
        ensure!(check, cap.is_normal() && cap > 0.0, "cap must be positive and finite, but is {cap}");
        check.dtype("logits", logits, &[DType::F32])?;
        check.contiguous("logits", logits)?;
        check.at_most("the number of logits", logits.len(), 1 << 31)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let (kernel, count) = (plan.kernel(Self::NAME)?, self.logits.len());
        let params = SoftCapParams { logits: self.logits.pointer(), count: count as u32, cap: self.cap };
        plan.launch(kernel, [count.div_ceil(kernel.threads), 1, 1], params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let logits = host.rows(self.logits);
        host.write_rows(self.logits, |row, values| {
            logits.read(row, values);
            values.iter_mut().for_each(|value| *value = self.cap * tanh(*value / self.cap));
        });
        Ok(())
    }
}
