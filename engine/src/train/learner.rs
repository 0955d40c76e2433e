//! A model with its optimiser: one step at a time, from rows to updated weights.

use lanefuse::internal::{Random, run_pass};
use lanefuse::{Adafactor, AdamW, Algorithm, DType, Device, GradientNorm, Optimizer, Parameter, Tensor};

use super::settings::{Optim, Settings};
use crate::Result;
use crate::architecture::ModelConfig;
use crate::data::Example;
use crate::files::Adapter;
use crate::model::{Blueprint, Gradients, Group, Lora, Mode, Model, NamedWeight, Noise, Source};

/// Evaluation takes this many rows at a time, so that their losses take next to no memory.
pub(super) const EVALUATED_ROWS: usize = 64;

/// Each use of the run's seed has a stream of random numbers to itself.
#[derive(Clone, Copy)]
pub(super) enum Use {
    Adapters,
    Dropout,
    Rounding,
    Order,
    Split,
}

impl Use {
    pub fn random(self, seed: u64, index: usize) -> Random {
        Random::stream(Random::stream(seed, self as u64).bits(), index as u64)
    }
}

/// What is trained, and how. Only `settings` changes the result, beyond rounding.
#[derive(Clone, Copy)]
pub struct Recipe<'a> {
    /// The model's shape.
    pub config: &'a ModelConfig,
    /// The optimiser and the rest.
    pub settings: &'a Settings,
    /// Whether to keep only each layer's input, and compute the rest again.
    pub checkpointing: bool,
    /// The tokens of the longest row.
    pub longest_row: usize,
}

/// What a step found, before it changed the weights.
#[derive(Clone, Copy, Debug)]
pub struct Measured {
    /// The mean over all labelled tokens.
    pub loss: f64,
    /// From before clipping.
    pub gradient_norm: f64,
}

/// Weights that are updated together: all of them, or with a fused backward pass one group.
struct Unit {
    group: Option<Group>,
    optimizer: Optimizer,
    norm: GradientNorm,
}

impl Unit {
    fn update(&mut self, rate: f64) -> Result<()> {
        self.norm.update()?;
        Ok(self.optimizer.step(rate as f32, Some(&self.norm))?)
    }
}

/// A model and its optimiser.
pub struct Learner {
    model: Model,
    units: Vec<Unit>,
    checkpointing: bool,
    seed: u64,
    pass_tokens: usize,
}

impl Learner {
    /// Goes on from `adapter` if one is given. A pass takes as many rows as fit in `pass_tokens`.
    pub fn new(
        device: &Device,
        recipe: Recipe,
        source: Source,
        adapter: Option<&Adapter>,
        pass_tokens: usize,
    ) -> Result<Self> {
        let Recipe { config, settings, checkpointing, longest_row } = recipe;
        let (lora_config, seed) = (settings.lora(config)?, settings.seed);
        let fresh = lora_config.as_ref().map(|config| Lora::Fresh(config, Use::Adapters.random(seed, 0).bits()));
        let gradients = if settings.fused_backward { Gradients::OneLayer } else { Gradients::Whole };
        let (dtype, lora) = (settings.dtype.into(), adapter.map(Lora::Saved).or(fresh));
        let model = Model::new(device, Blueprint { config, dtype, positions: longest_row, source, lora, gradients })?;

        let algorithm: Algorithm = match settings.optim {
            Optim::Adafactor => Adafactor::new().into(),
            optim => AdamW::new().eight_bit(optim == Optim::AdamW8Bit).into(),
        };
        let parameter = |weight: &NamedWeight| {
            // As in transformers, the name decides, so a delta net's `A_log` decays although it is a vector.
            let exempt = weight.name.contains("norm") || weight.name.ends_with("bias");
            let decay = if exempt { 0.0 } else { settings.weight_decay };
            Parameter::new(&weight.value, weight.gradient.as_ref().expect("it is trained")).weight_decay(decay as f32)
        };
        let unit = |(index, weights): (usize, &[NamedWeight])| {
            let parameters: Vec<_> = weights.iter().map(parameter).collect();
            Ok(Unit {
                group: settings.fused_backward.then_some(weights[0].group),
                optimizer: Optimizer::new(&parameters, algorithm)?.seed(Use::Rounding.random(seed, index).bits()),
                norm: GradientNorm::new(&parameters, settings.max_grad_norm as f32)?,
            })
        };
        let groups = model.trained_weights().chunk_by(|a, b| !settings.fused_backward || a.group == b.group);
        let units = groups.enumerate().map(unit).collect::<Result<_>>()?;
        Ok(Self { model, units, checkpointing, seed, pass_tokens })
    }

    /// The model, as trained so far.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Learns from `rows`. Their loss is a mean over tokens, so it does not matter how they are cut into passes.
    pub fn step(&mut self, rows: &[&Example], rate: f64) -> Result<Measured> {
        let Self { model, units, .. } = self;
        let seed = Use::Dropout.random(self.seed, units[0].optimizer.steps() as usize).bits();
        let mut on_gradient = |group| {
            let Some(unit) = units.iter_mut().find(|unit| unit.group == Some(group)) else { return Ok(()) };
            unit.update(rate)?;
            model
                .trained_weights()
                .iter()
                .filter(|weight| weight.group == group)
                .try_for_each(NamedWeight::clear_gradient)
        };
        let losses = in_passes(model, rows, self.pass_tokens, |pass| {
            let (noise, checkpointing) =
                (Some(Noise { seed, first_token: pass.first_token as u64 }), self.checkpointing);
            let forward = model.forward(pass.rows, Mode::Training { noise, checkpointing }.into())?;
            // The objective of supervised fine-tuning: every labelled token of the step counts alike.
            forward.backward(&vec![1.0 / pass.labels_in_all as f32; pass.losses.len()], &pass.losses, &mut on_gradient)
        })?;
        if let [whole @ Unit { group: None, .. }] = &mut units[..] {
            whole.update(rate)?;
            model.clear_gradients()?;
        }
        model.weights_changed()?;
        let squares = units.iter().map(|unit| Ok(f64::from(unit.norm.value()?).powi(2))).sum::<Result<f64>>()?;
        Ok(Measured { loss: mean(&losses)?, gradient_norm: squares.sqrt() })
    }

    /// The mean loss of the rows' labelled tokens, without dropout.
    pub fn evaluate(&self, rows: &[Example]) -> Result<f64> {
        let (mut sum, mut count) = (0.0, 0);
        for rows in rows.chunks(EVALUATED_ROWS) {
            let score =
                |pass: Pass| self.model.forward(pass.rows, Mode::Inference.into())?.negative_log_probs(&pass.losses);
            let losses = in_passes(&self.model, &Vec::from_iter(rows), self.pass_tokens, score)?;
            (sum, count) = (sum + mean(&losses)? * losses.len() as f64, count + losses.len());
        }
        Ok(sum / count as f64)
    }

    /// The norm of all trained weights. An update can overflow although its loss and gradient were finite.
    pub(super) fn weight_norm(&self) -> Result<f64> {
        let as_gradient = |weight: &NamedWeight| Parameter::new(&weight.value, &weight.value);
        let norm = GradientNorm::new(&Vec::from_iter(self.model.trained_weights().iter().map(as_gradient)), 0.0)?;
        norm.update()?;
        Ok(norm.value()?.into())
    }

    /// The optimisers' state, by name.
    pub(super) fn state(&self) -> Vec<(String, Tensor)> {
        let of_unit = |(index, unit): (usize, &Unit)| {
            unit.optimizer.state().into_iter().map(move |(name, tensor)| (format!("{index}.{name}"), tensor))
        };
        self.units.iter().enumerate().flat_map(of_unit).collect()
    }

    pub(super) fn set_steps(&mut self, steps: usize) {
        self.units.iter_mut().for_each(|unit| unit.optimizer.set_steps(steps as u64));
    }
}

struct Pass<'a> {
    rows: &'a [&'a Example],
    first_token: usize,
    losses: Tensor,
    /// The number of labelled tokens in the whole step.
    labels_in_all: usize,
}

/// Packs consecutive rows into passes, and returns all of their labelled tokens' losses.
fn in_passes(
    model: &Model,
    mut rows: &[&Example],
    capacity: usize,
    mut run: impl FnMut(Pass) -> Result<()> + Send,
) -> Result<Tensor> {
    let labels = |rows: &[&Example]| rows.iter().map(|row| row.labelled_tokens()).sum::<usize>();
    let losses = Tensor::empty(model.device(), DType::F32, &[labels(rows)])?;
    let (mut first_token, mut first_label) = (0, 0);
    while !rows.is_empty() {
        let (mut count, mut tokens) = (1, rows[0].tokens.len());
        while let Some(next) = rows.get(count).filter(|next| tokens + next.tokens.len() <= capacity) {
            (count, tokens) = (count + 1, tokens + next.tokens.len());
        }
        let pass = rows.split_off(..count).expect("there are that many");
        let own_losses = losses.narrow(0, first_label, labels(pass))?;
        first_label += own_losses.len();
        let pass = Pass { rows: pass, first_token, losses: own_losses, labels_in_all: losses.len() };
        run_pass(model.device(), || run(pass))?;
        first_token += tokens;
    }
    Ok(losses)
}

fn mean(losses: &Tensor) -> Result<f64> {
    Ok(losses.to_vec::<f32>()?.into_iter().map(f64::from).sum::<f64>() / losses.len() as f64)
}
