//! A model with its optimiser: one step at a time, from rows to updated weights.

use lanefuse::internal::Random;
use lanefuse::{Adafactor, AdamW, Algorithm, Device, Parameter, Tensor};

use super::dpo::{self, Dpo, Rewards};
use super::passes::{Packing, Pass, log_probs};
use super::settings::{Objective, Optim, Settings};
use super::split::{SplitNorm, SplitOptimizer};
use crate::Result;
use crate::architecture::ModelConfig;
use crate::data::Example;
use crate::files::Adapter;
use crate::model::{Blueprint, Gradients, Group, Lora, Mode, Model, NamedWeight, Noise, Portion, Source, Split};

/// Evaluation takes this many rows at a time, so that their losses take next to no memory. It parts no pair.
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
    /// The adapter to go on from, in place of a new one.
    pub adapter: Option<&'a Adapter>,
    /// The optimiser and the rest.
    pub settings: &'a Settings,
    /// Whether to keep only each layer's input, and compute the rest again.
    pub checkpointing: bool,
    /// The tokens of the longest row, or of the longer half of a pair.
    pub longest_row: usize,
}

impl Recipe<'_> {
    /// Whether DPO's reference has to be computed ahead. It is the model as it starts, which only a new adapter leaves
    /// at hand: that one changes nothing at first, and can be turned off. Saved modules do change a base
    /// that is quantised as it loads, since they start from the original weights.
    pub fn needs_reference(&self) -> bool {
        let Settings { objective, lora_r, modules_to_save, quantize_base, .. } = self.settings;
        let restores_modules = quantize_base.is_some() && !modules_to_save.is_empty();
        *objective == Objective::Dpo && (*lora_r == 0 || self.adapter.is_some() || restores_modules)
    }

    /// The tokens that a pass must have room for.
    pub(crate) fn least_pass_tokens(&self) -> usize {
        self.longest_row * self.settings.objective.sequences_per_row()
    }
}

/// What a step found, before it changed the weights.
#[derive(Clone, Copy, Debug)]
pub struct Measured {
    /// The mean over all labelled tokens, or over all pairs.
    pub loss: f64,
    /// From before clipping.
    pub gradient_norm: f64,
    /// In preference training.
    pub rewards: Option<Rewards>,
}

/// Weights that are updated together: all of them, or with a fused backward pass one group.
struct Unit {
    group: Option<Group>,
    optimizer: SplitOptimizer,
    norm: SplitNorm,
}

impl Unit {
    fn update(&mut self, rate: f64) -> Result<()> {
        self.norm.update()?;
        self.optimizer.step(rate as f32, &self.norm)
    }
}

/// A model and its optimiser.
pub struct Learner {
    model: Model,
    units: Vec<Unit>,
    checkpointing: bool,
    seed: u64,
    packing: Packing,
    /// DPO's, if that is the objective.
    beta: Option<f64>,
    needs_reference: bool,
}

impl Learner {
    /// Goes on from a checkpoint's `adapter`, if one is given. A pass takes as many rows as fit in `pass_tokens`.
    pub fn new(
        device: &Device,
        recipe: Recipe,
        source: Source,
        adapter: Option<&Adapter>,
        pass_tokens: usize,
    ) -> Result<Self> {
        Self::over(&[Portion::whole(device)], recipe, source, adapter, pass_tokens)
    }

    /// As [`new`](Self::new), with the layers divided among `portions`.
    pub fn over(
        portions: &[Portion],
        recipe: Recipe,
        source: Source,
        adapter: Option<&Adapter>,
        pass_tokens: usize,
    ) -> Result<Self> {
        let Recipe { config, settings, checkpointing, longest_row, .. } = recipe;
        let config = &*config.with_base_type(settings.quantize_base);
        let (lora_config, seed) = (settings.lora(config)?, settings.seed);
        let fresh = lora_config.as_ref().map(|config| Lora::Fresh(config, Use::Adapters.random(seed, 0).bits()));
        let gradients = if settings.fused_backward { Gradients::OneLayer } else { Gradients::Whole };
        let (dtype, lora) = (settings.dtype.into(), adapter.or(recipe.adapter).map(Lora::Saved).or(fresh));
        let blueprint = Blueprint { config, dtype, positions: longest_row, source, lora, gradients };
        let model = Model::over(portions, blueprint, Split::default())?;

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
            Ok(Unit {
                group: settings.fused_backward.then_some(weights[0].group),
                optimizer: SplitOptimizer::new(
                    weights,
                    parameter,
                    algorithm,
                    Use::Rounding.random(seed, index).bits(),
                )?,
                norm: SplitNorm::new(weights, parameter, settings.max_grad_norm as f32)?,
            })
        };
        let groups = model.trained_weights().chunk_by(|a, b| !settings.fused_backward || a.group == b.group);
        let units = groups.enumerate().map(unit).collect::<Result<_>>()?;
        let packing = Packing { capacity: pass_tokens, together: settings.objective.sequences_per_row() };
        let beta = (settings.objective == Objective::Dpo).then_some(settings.beta);
        Ok(Self { model, units, checkpointing, seed, packing, beta, needs_reference: recipe.needs_reference() })
    }

    /// The model, as trained so far.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Learns from `rows`. Their loss is a mean over tokens or pairs, so it does not matter how they are cut into passes.
    pub fn step(&mut self, rows: &[&Example], rate: f64) -> Result<Measured> {
        self.step_against(rows, None, rate)
    }

    /// As [`step`](Self::step), for a recipe that [needs a reference](Recipe::needs_reference): the
    /// [`log_probs`](Self::log_probs) of `rows` from before the first step.
    pub fn step_against(&mut self, rows: &[&Example], reference: Option<&[f64]>, rate: f64) -> Result<Measured> {
        let dpo = self.dpo(reference);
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
        let (checkpointing, mut pairs) = (self.checkpointing, Vec::new());
        let losses = self.packing.run(model, rows, |pass| {
            // As in TRL, DPO has no dropout, which would set the model apart from its reference.
            let noise = dpo.is_none().then_some(Noise { seed, first_token: pass.first_token as u64 });
            let mode = Mode::Training { noise, checkpointing };
            let (forward, weights) = if let Some(dpo) = dpo {
                let (forward, rewards) = dpo.forward(model, &pass, mode)?;
                pairs.extend_from_slice(&rewards);
                (forward, dpo.weights(&pass, &rewards, rows.len() / 2))
            } else {
                // In supervised fine-tuning, every labelled token of the step counts alike.
                (model.forward(pass.rows, mode.into())?, vec![1.0 / pass.labels_in_all as f32; pass.losses.len()])
            };
            forward.backward(&weights, &pass.losses, &mut on_gradient)
        })?;
        if let [whole @ Unit { group: None, .. }] = &mut units[..] {
            whole.update(rate)?;
            model.clear_gradients()?;
        }
        model.weights_changed()?;
        let squares = units.iter().map(|unit| Ok(f64::from(unit.norm.value()?).powi(2))).sum::<Result<f64>>()?;
        let loss = if dpo.is_some() { dpo::loss(&pairs) } else { mean(&losses)? };
        Ok(Measured { loss, gradient_norm: squares.sqrt(), rewards: Rewards::mean(&pairs) })
    }

    /// The loss of `rows`, without dropout.
    pub fn evaluate(&self, rows: &[Example]) -> Result<f64> {
        Ok(self.evaluate_against(rows, None)?.0)
    }

    /// As [`evaluate`](Self::evaluate), with the `reference` that a step takes. Pairs have rewards too.
    pub(super) fn evaluate_against(
        &self,
        rows: &[Example],
        reference: Option<&[f64]>,
    ) -> Result<(f64, Option<Rewards>)> {
        let (mut sum, mut pairs) = (0.0, Vec::new());
        for (index, rows) in rows.chunks(EVALUATED_ROWS).map(Vec::from_iter).enumerate() {
            let Some(dpo) = self.dpo(reference.map(|all| &all[index * EVALUATED_ROWS..])) else {
                sum -= self.log_probs(&rows)?.iter().sum::<f64>();
                continue;
            };
            self.packing.run(&self.model, &rows, |pass| {
                dpo.forward(&self.model, &pass, Mode::Inference).map(|(_, rewards)| pairs.extend(rewards))
            })?;
        }
        let labels = rows.iter().map(Example::labelled_tokens).sum::<usize>();
        Ok((if pairs.is_empty() { sum / labels as f64 } else { dpo::loss(&pairs) }, Rewards::mean(&pairs)))
    }

    /// The log-probability of each row's labelled tokens, without dropout.
    pub fn log_probs(&self, rows: &[&Example]) -> Result<Vec<f64>> {
        let score =
            |pass: Pass| self.model.forward(pass.rows, Mode::Inference.into())?.negative_log_probs(&pass.losses);
        log_probs(rows, &self.packing.run(&self.model, rows, score)?)
    }

    fn dpo<'a>(&self, reference: Option<&'a [f64]>) -> Option<Dpo<'a>> {
        assert_eq!(reference.is_some(), self.needs_reference, "the recipe says whether there is a reference");
        self.beta.map(|beta| Dpo { beta, reference })
    }

    /// The norm of all trained weights. An update can overflow although its loss and gradient were finite.
    pub(super) fn weight_norm(&self) -> Result<f64> {
        let as_gradient = |weight: &NamedWeight| Parameter::new(&weight.value, &weight.value);
        let norm = SplitNorm::new(self.model.trained_weights(), as_gradient, 0.0)?;
        norm.update()?;
        Ok(norm.value()?.into())
    }

    /// The optimisers' state, by name. A tensor that lies on several devices comes in pieces of the same name.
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

fn mean(losses: &Tensor) -> Result<f64> {
    Ok(losses.to_vec::<f32>()?.into_iter().map(f64::from).sum::<f64>() / losses.len() as f64)
}
