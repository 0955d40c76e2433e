//! What is done to a pass's logits on the device, whatever the request: ruling out tokens, and noticing NaN.

use lanefuse::{DType, Tensor};

use crate::{Error, Result, Setting};

/// Rules out `tokens` in every row.
pub(super) fn suppress(logits: &Tensor, tokens: &[u32]) -> Result<()> {
    let (rows, vocabulary) = (logits.shape()[0], logits.shape()[1]);
    let tokens = Vec::from_iter(tokens.iter().map(|&token| token as usize).filter(|&token| token < vocabulary));
    for run in tokens.chunk_by(|last, next| last + 1 == *next) {
        let ruled_out =
            Tensor::from_slice(logits.device(), &[rows, run.len()], &vec![f32::NEG_INFINITY; rows * run.len()])?;
        logits.narrow(1, run[0], run.len())?.copy_from(&ruled_out)?;
    }
    Ok(())
}

/// Queues a copy of each row's first logit, for [`check_finite`] after the draw, which may overwrite them and takes NaN
/// for minus infinity. NaN in any layer reaches every logit of a row, so one is enough.
pub(super) fn first_of_each_row(logits: &Tensor) -> Result<Tensor> {
    Ok(logits.narrow(1, 0, 1)?.to_dtype(DType::F32)?)
}

pub(super) fn check_finite(logits: &Tensor) -> Result<()> {
    let Some(logit) = logits.to_vec::<f32>()?.into_iter().find(|logit| !logit.is_finite()) else { return Ok(()) };
    Err(Error::Diverged(format!(
        "the model's output is not finite ({logit}). Its weights or its adapter's are damaged or have diverged, or it \
         overflows in f16 and needs {} bf16",
        Setting("dtype")
    )))
}
