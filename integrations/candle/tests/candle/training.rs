//! A small model trains with all the parts together.

use candle_core::{Result, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};
use lanefuse_candle::{Adafactor, AdamW, LinearCrossEntropy, ParamsAdafactor};

use crate::attention::Case;
use crate::{DEVICE, random};

const WIDTH: usize = 16;
const VOCABULARY: usize = 12;
const STEPS: usize = 40;
/// Only the first token tells which one follows the 0, so the model cannot do without attention.
const ROWS: [[u32; 4]; 4] = [[1, 9, 0, 5], [2, 9, 0, 6], [3, 9, 0, 7], [4, 9, 0, 8]];

/// The loss at each step of one attention layer, whose embedding is its head too.
fn train<O: Optimizer>(config: O::Config, is_fused: bool) -> Result<Vec<f32>> {
    let embedding = Var::from_tensor(&(random((VOCABULARY, WIDTH), 1) * 0.5)?)?;
    let projection = Var::from_tensor(&(random((WIDTH, 3 * WIDTH), 2) * 0.3)?)?;
    let mut optimizer = O::new(vec![embedding.clone(), projection.clone()], config)?;
    let rows = Tensor::new(&ROWS, &DEVICE)?;
    let (inputs, targets) = (rows.narrow(1, 0, 3)?.flatten_all()?, rows.narrow(1, 1, 3)?.flatten_all()?);

    let step = |_| {
        let embedded = embedding.index_select(&inputs, 0)?;
        let parts = embedded.matmul(&projection)?.reshape((4, 3, 6, WIDTH / 2))?.chunk(3, 2)?;
        let attend = if is_fused { Case::fused } else { Case::unfused };
        let hidden = (attend(Case::causal(), [&parts[0], &parts[1], &parts[2]])?.reshape(((), WIDTH))? + embedded)?;
        let loss = if is_fused {
            LinearCrossEntropy::new(&hidden, &embedding, &targets).run()?.mean_all()?
        } else {
            candle_nn::loss::cross_entropy(&hidden.matmul(&embedding.t()?)?, &targets)?
        };
        optimizer.backward_step(&loss)?;
        loss.to_scalar()
    };
    (0..STEPS).map(step).collect()
}

/// Without attention, the loss could not fall below ln(4) / 3, which is 0.46.
#[track_caller]
fn assert_learnt(losses: &[f32]) {
    assert!(losses[0] > 2.0 && losses[STEPS - 1] < 0.05, "{losses:?}");
}

#[test]
fn with_adamw_the_loss_follows_that_of_candles_own_ops() -> Result<()> {
    let params = ParamsAdamW { lr: 0.02, ..ParamsAdamW::default() };
    let (fused, unfused) = (train::<AdamW>(params.clone(), true)?, train::<candle_nn::AdamW>(params, false)?);
    assert_learnt(&fused);
    assert!(
        fused.iter().zip(&unfused).all(|(ours, theirs)| (ours / theirs - 1.0).abs() < 1e-3),
        "{fused:?}, {unfused:?}"
    );
    Ok(())
}

#[test]
fn with_adafactor_the_model_learns() -> Result<()> {
    assert_learnt(&train::<Adafactor>(ParamsAdafactor { lr: 0.03, ..ParamsAdafactor::default() }, true)?);
    Ok(())
}
