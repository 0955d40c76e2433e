//! Fits a model into memory for forward passes over whole rows, and measures its loss on them.

use lanefuse::internal::run_pass;
use lanefuse::{DType, Tensor};
use serde::Serialize;

use super::Models;
use crate::data::Example;
use crate::devices::Room;
use crate::memory::{activation_bytes, conversion_bytes, counting_twin};
use crate::model::{Blueprint, Gradients, Lora, Mode, Model, Source, Split};
use crate::train::Packing;
use crate::{Bytes, Change, Error, Remedy, Result, Setting, Shortage};

/// Short rows are packed into passes of this many tokens, if those fit. Larger ones are hardly faster.
const PASS_TOKENS: usize = 4096;
/// No remedy cuts rows to fewer tokens than this.
const SHORTEST_REMEDY: usize = 128;

/// How well a model predicts some rows.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Score {
    /// The mean negative log-probability of the labelled tokens, in nats.
    pub loss: f64,
    /// The exponential of the loss.
    pub perplexity: f64,
    /// The labelled tokens.
    pub tokens: usize,
}

impl Models {
    /// Loads the weights, scores `rows`, and frees the memory again. `on_pass` hears how many rows each pass took.
    pub fn score(&self, rows: &[Example], mut on_pass: impl FnMut(usize)) -> Result<Score> {
        if self.devices.chosen().len() > 1 {
            let device = Setting("device");
            return Err(Error::Setting(format!("the loss is measured on one device; give {device} only one")));
        }
        if self.devices.main().target().is_some() && self.options.split.is_some_and(|split| split != Split::default()) {
            let [layers, experts] = ["n_gpu_layers", "n_cpu_moe"].map(Setting);
            return Err(Error::Setting(format!(
                "the loss is measured with the whole model on one device; leave out {layers} and {experts}"
            )));
        }
        let longest = rows.iter().map(|row| row.tokens.len()).max().unwrap_or(1);
        let room = self.devices.room(self.options.memory)?;
        let (pass_tokens, bytes) = self.fit_passes(&room, longest, rows.iter().map(|row| row.tokens.len()).sum())?;
        tracing::info!("plan: {} of memory, for {pass_tokens} tokens a pass", Bytes(bytes));
        self.folder.config().log_long_rope("the longest row", longest);
        room.reserve(&[bytes])?;
        let model = Model::new(self.devices.main(), self.blueprint(longest, Source::Saved(&self.folder.weights()?)))?;

        let mut sum = 0.0;
        for pass in (Packing { capacity: pass_tokens, together: 1 }).cut(&Vec::from_iter(rows)) {
            sum += losses(&model, pass)?.to_vec::<f32>()?.into_iter().map(f64::from).sum::<f64>();
            if !sum.is_finite() {
                let problem = "the loss is not finite: the weights are damaged, or their values overflow in this";
                return Err(Error::Diverged(format!("{problem} {}", Setting("dtype"))));
            }
            on_pass(pass.len());
        }
        drop(model);
        self.devices.main().release_cache();
        let tokens = rows.iter().map(Example::labelled_tokens).sum();
        let loss = sum / tokens as f64;
        Ok(Score { loss, perplexity: loss.exp(), tokens })
    }

    /// The tokens of a pass, and the memory for it. The error has the length of rows that would fit.
    fn fit_passes(&self, room: &Room, longest: usize, all_tokens: usize) -> Result<(usize, usize)> {
        let mut pass_tokens = all_tokens.min(PASS_TOKENS).max(longest);
        let needed = loop {
            match self.measure_pass(longest, pass_tokens)? {
                bytes if room.holds(&[bytes]) => return Ok((pass_tokens, bytes)),
                bytes if pass_tokens == longest => break bytes,
                _ => pass_tokens = longest.max(pass_tokens / 2),
            }
        };
        let (mut length, mut remedies) = (longest.next_power_of_two() / 2, Vec::new());
        while remedies.is_empty() && length >= SHORTEST_REMEDY {
            let (changes, total_bytes) = (vec![Change::set("max_length", length)], self.measure_pass(length, length)?);
            remedies.extend(room.holds(&[total_bytes]).then_some(Remedy { changes, total_bytes }));
            length /= 2;
        }
        Err(Error::Memory(Shortage { remedies, ..room.shortage(&[needed]) }.into()))
    }

    /// Runs the worst pass on a dry twin of the device: all rows are of the `longest`, and labelled throughout.
    fn measure_pass(&self, longest: usize, pass_tokens: usize) -> Result<usize> {
        let twin = counting_twin(self.devices.main())?;
        let model = Model::new(&twin, self.blueprint(longest, Source::Blank))?;
        let lasting = twin.memory_use().in_use;
        let rows = (0..pass_tokens).step_by(longest).map(|first| vec![0; longest.min(pass_tokens - first)]);
        let rows = Vec::from_iter(rows.map(Example::labelled_throughout));
        losses(&model, &Vec::from_iter(&rows))?;
        Ok(lasting + conversion_bytes(self.folder.config()).max(activation_bytes(&twin, lasting)))
    }

    fn blueprint<'a>(&'a self, positions: usize, source: Source<'a>) -> Blueprint<'a> {
        let (config, lora) = (self.folder.config(), self.adapter.as_ref().map(Lora::Saved));
        Blueprint {
            config,
            dtype: self.options.dtype,
            positions,
            source,
            lora,
            switchable: &[],
            gradients: Gradients::None,
        }
    }
}

/// The negative log-probability of each labelled token of `rows`.
fn losses(model: &Model, rows: &[&Example]) -> Result<Tensor> {
    let losses = Tensor::empty(model.device(), DType::F32, &[rows.iter().map(|row| row.labelled_tokens()).sum()])?;
    run_pass(model.device(), || model.forward(rows, Mode::Inference.into())?.negative_log_probs(&losses))?;
    Ok(losses)
}
