//! A model with its optimiser: one step at a time, from rows to updated weights.

use lanefuse::internal::Random;
use lanefuse::internal::collectives::Collective;
use lanefuse::{Adafactor, AdamW, Algorithm, Parameter, Tensor};

use super::dpo::{self, Dpo, Rewards};
use super::optimizer_file::OptimizerState;
use super::passes::{Packing, Pass, log_probs, tokens};
use super::ranks::Ranks;
use super::settings::{Objective, Optim, Settings};
use super::shards::Shards;
use super::split::{Part, SplitNorm, SplitOptimizer};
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
    ranks: Ranks,
    /// If the gradients and the optimiser's state are divided. The one unit then has this rank's weights.
    shards: Option<Shards>,
    checkpointing: bool,
    seed: u64,
    packing: Packing,
    /// DPO's, if that is the objective.
    beta: Option<f64>,
    needs_reference: bool,
}

impl Learner {
    /// With the layers divided among `portions`. Each of the `ranks` is given all rows, and computes its share of them.
    /// Goes on from a checkpoint's `adapter`, if one is given. A pass takes as many rows as fit in `pass_tokens`.
    pub fn new(
        ranks: &Ranks,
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
        let is_sharded = settings.shard && settings.world_size > 1;
        let gradients = if settings.fused_backward || is_sharded { Gradients::OneLayer } else { Gradients::Whole };
        let (dtype, lora) = (settings.dtype.into(), adapter.or(recipe.adapter).map(Lora::Saved).or(fresh));
        let blueprint = Blueprint { config, dtype, positions: longest_row, source, lora, switchable: &[], gradients };
        let model = Model::over(portions, blueprint, Split::default())?;

        let algorithm: Algorithm = match settings.optim {
            Optim::Adafactor => Adafactor::new().into(),
            optim => AdamW::new().eight_bit(optim == Optim::AdamW8Bit).into(),
        };
        let parameter = |weight: &NamedWeight, gradient: &Tensor| {
            // As in transformers, the name decides, so a delta net's `A_log` decays although it is a vector.
            let exempt = weight.name.contains("norm") || weight.name.ends_with("bias");
            let decay = if exempt { 0.0 } else { settings.weight_decay };
            Parameter::new(&weight.value, gradient).weight_decay(decay as f32)
        };
        let unit = |index, group, updated: &[Part], measured: &[Part]| -> Result<Unit> {
            Ok(Unit {
                group,
                optimizer: SplitOptimizer::new(updated, algorithm, Use::Rounding.random(seed, index).bits())?,
                norm: SplitNorm::new(measured, settings.max_grad_norm as f32)?,
            })
        };
        let (weights, mut units, mut shards) = (model.trained_weights(), Vec::new(), None);
        if is_sharded {
            let (own, parameters, whole) = Shards::new(ranks, settings.world_size, weights, algorithm, parameter)?;
            let part = |parameters| [Part { device: weights[0].value.device().clone(), parameters }];
            units.push(unit(ranks.rank(), None, &part(parameters), &part(vec![whole]))?);
            shards = Some(own);
        } else {
            for (index, weights) in weights.chunk_by(|a, b| !settings.fused_backward || a.group == b.group).enumerate()
            {
                let parts = Part::by_device(weights, |weight| parameter(weight, gradient_of(weight)));
                units.push(unit(index, settings.fused_backward.then_some(weights[0].group), &parts, &parts)?);
            }
        }
        let packing = Packing { capacity: pass_tokens, together: settings.objective.sequences_per_row() };
        let beta = (settings.objective == Objective::Dpo).then_some(settings.beta);
        let (ranks, needs_reference) = (ranks.clone(), recipe.needs_reference());
        Ok(Self { model, units, ranks, shards, checkpointing, seed, packing, beta, needs_reference })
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
        let share = self.ranks.share(rows.len(), self.packing.together);
        let dpo = self.dpo(reference.map(|all| &all[share.clone()]));
        let (own, earlier_tokens) = (&rows[share.clone()], tokens(&rows[..share.start]));
        let labels = rows.iter().map(|row| row.labelled_tokens()).sum::<usize>();
        let Self { model, units, ranks, shards, .. } = self;
        let _watch = ranks.watch();
        let seed = Use::Dropout.random(self.seed, units[0].optimizer.steps() as usize).bits();
        // Whole gradients are summed once, in a step's last pass. Divided ones go to their owners in every pass.
        let passes = self.packing.cut(own).count();
        let rounds = if shards.is_some() { ranks.gather(passes)?.into_iter().fold(1, usize::max) } else { 1 };
        let mut on_gradient = |group, is_last_pass: bool| {
            if let Some(shards) = shards.as_mut() {
                return shards.collect(model.trained_weights(), group);
            }
            let mut weights = model.trained_weights().iter().filter(|weight| weight.group == group);
            if is_last_pass {
                ranks.start(weights.clone().map(|weight| (Collective::AllReduce, gradient_of(weight).clone())))?;
            }
            let Some(unit) = units.iter_mut().find(|unit| unit.group == Some(group)) else { return Ok(()) };
            ranks.wait()?;
            unit.update(rate)?;
            weights.try_for_each(NamedWeight::clear_gradient)
        };
        let (checkpointing, mut pairs) = (self.checkpointing, Vec::new());
        let losses = self.packing.run(model, own, |pass| {
            // As in TRL, DPO has no dropout, which would set the model apart from its reference.
            let noise =
                dpo.is_none().then_some(Noise { seed, first_token: (earlier_tokens + pass.first_token) as u64 });
            let mode = Mode::Training { noise, checkpointing };
            let (forward, weights) = if let Some(dpo) = dpo {
                let (forward, rewards) = dpo.forward(model, &pass, mode)?;
                pairs.extend_from_slice(&rewards);
                (forward, dpo.weights(&pass, &rewards, rows.len() / 2))
            } else {
                // In supervised fine-tuning, every labelled token of the step counts alike.
                (model.forward(pass.rows, mode.into())?, vec![1.0 / labels as f32; pass.losses.len()])
            };
            let is_last = pass.first_row + pass.rows.len() == own.len();
            forward.backward(&weights, &pass.losses, |group| on_gradient(group, is_last))
        })?;
        // A rank that is out of rows adds its zeros to the others' gradients.
        for _ in passes..rounds {
            backward_order(model).try_for_each(|group| on_gradient(group, true))?;
        }
        ranks.wait()?;
        if let [whole @ Unit { group: None, .. }] = &mut units[..] {
            shards.iter().try_for_each(Shards::share_norms)?;
            whole.update(rate)?;
            match shards {
                Some(shards) => shards.share_weights(model.trained_weights())?,
                None => model.clear_gradients()?,
            }
        }
        model.weights_changed()?;
        let squares = units.iter().map(|unit| Ok(f64::from(unit.norm.value()?).powi(2))).sum::<Result<f64>>()?;
        let (loss, rewards) = if dpo.is_some() {
            let pairs = Rewards::of_all_ranks(&pairs, ranks)?;
            (dpo::loss(&pairs), Rewards::mean(&pairs))
        } else {
            let sum = losses.to_vec::<f32>()?.into_iter().map(f64::from).sum::<f64>();
            (ranks.concatenate([sum])?.iter().sum::<f64>() / labels as f64, None)
        };
        Ok(Measured { loss, gradient_norm: squares.sqrt(), rewards })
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
            let share = self.ranks.share(rows.len(), self.packing.together);
            let Some(dpo) = self.dpo(reference.map(|all| &all[index * EVALUATED_ROWS + share.start..])) else {
                sum -= self.log_probs(&rows)?.iter().sum::<f64>();
                continue;
            };
            let mut own = Vec::new();
            self.packing.run(&self.model, &rows[share], |pass| {
                dpo.forward(&self.model, &pass, Mode::Inference).map(|(_, rewards)| own.extend(rewards))
            })?;
            pairs.extend(Rewards::of_all_ranks(&own, &self.ranks)?);
        }
        let labels = rows.iter().map(Example::labelled_tokens).sum::<usize>();
        Ok((if pairs.is_empty() { sum / labels as f64 } else { dpo::loss(&pairs) }, Rewards::mean(&pairs)))
    }

    /// The log-probability of each row's labelled tokens, without dropout.
    pub fn log_probs(&self, rows: &[&Example]) -> Result<Vec<f64>> {
        let score =
            |pass: Pass| self.model.forward(pass.rows, Mode::Inference.into())?.negative_log_probs(&pass.losses);
        let own = &rows[self.ranks.share(rows.len(), self.packing.together)];
        self.ranks.concatenate(log_probs(own, &self.packing.run(&self.model, own, score)?)?)
    }

    fn dpo<'a>(&self, reference: Option<&'a [f64]>) -> Option<Dpo<'a>> {
        assert_eq!(reference.is_some(), self.needs_reference, "the recipe says whether there is a reference");
        self.beta.map(|beta| Dpo { beta, reference })
    }

    /// The norm of all trained weights. An update can overflow although its loss and gradient were finite.
    pub(super) fn weight_norm(&self) -> Result<f64> {
        let as_gradient = |weight: &NamedWeight| Parameter::new(&weight.value, &weight.value);
        let norm = SplitNorm::new(&Part::by_device(self.model.trained_weights(), as_gradient), 0.0)?;
        norm.update()?;
        Ok(norm.value()?.into())
    }

    /// The optimisers' state, by name.
    pub(super) fn state(&self) -> OptimizerState {
        let of_unit = |(index, unit): (usize, &Unit)| {
            let state = self.shards.as_ref().map_or_else(|| unit.optimizer.state(), Shards::state);
            state.into_iter().map(move |(name, segments)| (format!("{index}.{name}"), segments))
        };
        OptimizerState(self.units.iter().enumerate().flat_map(of_unit).collect())
    }

    pub(super) fn set_steps(&mut self, steps: usize) {
        self.units.iter_mut().for_each(|unit| unit.optimizer.set_steps(steps as u64));
    }
}

pub(super) fn gradient_of(weight: &NamedWeight) -> &Tensor {
    weight.gradient.as_ref().expect("it is trained")
}

/// The groups in the order in which a backward pass completes them.
fn backward_order(model: &Model) -> impl Iterator<Item = Group> {
    let layers = (0..model.config().layers()).rev().map(Group::Layer);
    [Group::Head].into_iter().chain(layers).chain([Group::Embedding])
}
