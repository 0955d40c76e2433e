//! What the names of LoRA's targets mean in a model, and how peft has to be told of them.
//!
//! To peft a projection is a module, and the routed experts are two parameters of one module: `gate_up_proj` and
//! `down_proj`. Its config lists the former as `target_modules` and the latter as `target_parameters`.

use std::sync::Once;

use serde_json::{Map, json};

use super::LoraConfig;
use super::lora_config::{SAVABLE, is_named, last_part};
use crate::architecture::WeightRole::{Embedding, ExpertsDown, ExpertsGate, ExpertsGateUp, ExpertsUp, Head};
use crate::architecture::{ModelConfig, WeightId, WeightRole};
use crate::formats::convention::Order;
use crate::{Error, Result, Setting};

const ALL_LINEAR: &str = "all-linear";
/// The target that stands for both parameters of the routed experts.
const EXPERTS: &str = "experts";
/// In the order in which peft wraps them.
const EXPERT_PARAMETERS: [WeightRole; 2] = [ExpertsGateUp, ExpertsDown];

/// A parameter of a layer's routed experts that has an adapter.
pub(crate) struct ExpertTarget {
    pub id: WeightId,
    /// The name under which peft keeps the adapter's A and B.
    pub module: String,
    /// `[experts, outputs, inputs]`
    pub shape: [usize; 3],
    /// The order in which peft's B has the outputs, unless it is the decoder's.
    pub order: Option<Order>,
    pub rank: usize,
    pub scale: f32,
}

impl LoraConfig {
    /// As [`new`](Self::new), in the words that make peft adapt the same weights of `model`. Each target must name some.
    pub fn for_model(model: &ModelConfig, rank: usize, alpha: f64, dropout: f64, targets: &[String]) -> Result<Self> {
        let of_modules = |modules: &[&String]| {
            let mut config = Self::new(rank, alpha, dropout, modules)?;
            config.nested = model.nested;
            // The towers for images and sound have projections of the same names.
            config.with(model.nested.then(|| ("exclude_modules", json!(r"model\.(?!language_model\.).*"))))
        };
        let refuse = |problem: String| Err(Error::Setting(format!("{} {problem}", Setting("lora_targets"))));
        let (targets, projections) = (model.resolve_lora_targets(targets), Vec::from_iter(model.all_projections()));
        let (mut modules, mut parameters) = (Vec::new(), Vec::new());
        for target in &targets {
            let alone = of_modules(&[target])?;
            let is_module = projections.iter().any(|projection| alone.rank_and_scale(&projection.module).is_some());
            let of_experts = model.expert_parameters(target);
            if !is_module && of_experts.is_empty() {
                let experts = model.has_experts().then(|| EXPERTS.into());
                let known = Vec::from_iter(model.lora_targets().into_iter().chain(experts)).join(", ");
                return refuse(format!("names {target:?}, which is no projection of this model; choose from {known}"));
            }
            modules.extend(is_module.then_some(target));
            parameters.extend(of_experts);
        }
        if targets.iter().any(|target| target == ALL_LINEAR) {
            static WARNING: Once = Once::new();
            let setting = Setting("lora_targets");
            WARNING.call_once(|| {
                tracing::warn!(
                    "{setting} has {ALL_LINEAR} in a list of projections, where it means nothing, as in peft; give it \
                     alone to adapt every projection"
                );
            });
        }
        if parameters.is_empty() {
            return of_modules(&modules);
        } else if dropout > 0.0 {
            let dropout = Setting("lora_dropout");
            return refuse(format!("names the routed experts, whose adapters peft allows no dropout; drop {dropout}"));
        }
        parameters.sort_unstable();
        parameters.dedup();
        let mut options = vec![("target_parameters", json!(parameters))];
        let [gate, up, fused] = [ExpertsGate, ExpertsUp, ExpertsGateUp].map(|role| model.parameter_name(role));
        let is_asked = |half: &str| {
            targets.iter().any(|target| last_part(target) == half && !model.expert_parameters(target).is_empty())
        };
        match (is_asked(&gate), is_asked(&up)) {
            (false, false) => {}
            // peft joins the two adapters into one of twice the rank, with the same scale.
            (true, true) => {
                let for_fused = |value| Map::from_iter([(format!(r".*\.{fused}"), value)]).into();
                options.push(("rank_pattern", for_fused(json!(2 * rank))));
                options.push(("alpha_pattern", for_fused(json!(2.0 * alpha))));
            }
            _ => return refuse(format!("names only one of the routed experts' {gate} and {up}, which are one matrix")),
        }
        of_modules(&modules)?.with(options)
    }

    /// The same with a trained copy of each of `model`'s `modules`, which may be its embedding and its head.
    pub fn saving(self, model: &ModelConfig, modules: &[String]) -> Result<Self> {
        let exists = |name: &String| {
            let module = |role: WeightRole| model.name(role.into()).replace(".weight", "");
            [Embedding, Head].into_iter().any(|role| is_named(&self.in_peft(&module(role)), name))
        };
        if let Some(name) = modules.iter().find(|name| !exists(name)) {
            let (setting, known) = (Setting("modules_to_save"), SAVABLE.join(", "));
            return Err(Error::Setting(format!("{setting} names {name:?}; choose from {known}")));
        }
        self.with((!modules.is_empty()).then(|| ("modules_to_save", json!(modules))))
    }

    /// The weights of `model` that have an adapter.
    pub fn adapted_weights(&self, model: &ModelConfig) -> Vec<WeightId> {
        let projections = model.all_projections().filter(|of| self.rank_and_scale(&of.module).is_some());
        let experts = (0..model.layers()).flat_map(|layer| self.expert_targets(model, layer));
        projections.map(|projection| projection.id).chain(experts.map(|target| target.id)).collect()
    }

    /// Whether it has a copy of `model`'s embedding, and of its head.
    pub fn saved_modules(&self, model: &ModelConfig) -> [bool; 2] {
        [Embedding, Head].map(|role| self.saves(model, role))
    }

    /// The parameters of the routed experts in `layer` that have an adapter.
    pub(crate) fn expert_targets(&self, model: &ModelConfig, layer: usize) -> Vec<ExpertTarget> {
        let mut targets = Vec::<ExpertTarget>::new();
        for id in model.experts_in(layer) {
            let (name, shape) = (model.name(id), model.shape(id));
            let Some((rank, scale)) = self.parameter_rank_and_scale(&name) else { continue };
            // peft wraps the module once for each parameter, so the earlier wrapper becomes the later one's base.
            targets.iter_mut().for_each(|inner| inner.module += ".base_layer");
            let module = name.rsplit_once('.').unwrap_or_default().0.into();
            let order = model.packing(id).and_then(|packing| packing.outputs);
            targets.push(ExpertTarget { id, module, shape: [shape[0], shape[1], shape[2]], order, rank, scale });
        }
        targets
    }
}

impl ModelConfig {
    /// `targets`, with `all-linear` spelled out: to peft it would mean routers and routed experts too. Like peft, this
    /// does not look for that word in a list of projections.
    pub(crate) fn resolve_lora_targets(&self, targets: &[String]) -> Vec<String> {
        if !targets.is_empty() && targets.iter().all(|target| target == ALL_LINEAR) {
            return self.lora_targets();
        } else if targets.iter().all(|target| self.expert_parameters(target).is_empty()) {
            return targets.into();
        }
        let resolve = |target: &String| if target == ALL_LINEAR { self.lora_targets() } else { vec![target.clone()] };
        targets.iter().flat_map(resolve).collect()
    }

    /// The shortest names that together cover all of its projections, and no routed experts.
    fn lora_targets(&self) -> Vec<String> {
        let mut targets = Vec::new();
        for projection in self.all_projections() {
            let mut parts = projection.module.rsplit('.');
            let (short, parent) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
            let is_ambiguous = !self.expert_parameters(short).is_empty();
            let target = if is_ambiguous { format!("{parent}.{short}") } else { short.into() };
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
        targets
    }

    /// The `target_parameters` that `target` stands for: none, unless it names routed experts.
    fn expert_parameters(&self, target: &str) -> Vec<String> {
        let (last, fused) = (last_part(target), self.parameter_name(ExpertsGateUp));
        let names = if last == EXPERTS {
            EXPERT_PARAMETERS.map(|role| format!("{target}.{}", self.parameter_name(role))).into()
        } else if self.family.weights.peft_names_of_experts.contains(&last) {
            let is_down = last == self.parameter_name(ExpertsDown);
            vec![format!("{}{}", &target[..target.len() - last.len()], if is_down { last } else { &fused })]
        } else if last == fused || target.split('.').any(|part| part == EXPERTS) {
            vec![target.into()]
        } else {
            // Where peft does not take a bare `down_proj` for the routed experts', it means the dense ones alone.
            Vec::new()
        };
        let all = || (0..self.layers()).flat_map(|layer| self.experts_in(layer));
        names.into_iter().filter(|name| all().any(|id| is_named(&self.name(id), name))).collect()
    }

    /// The weights of the routed experts in `layer`, as transformers has them.
    fn experts_in(&self, layer: usize) -> impl Iterator<Item = WeightId> + use<> {
        let experts = self.feed_forwards[layer].experts().map(|_| EXPERT_PARAMETERS);
        experts.into_iter().flatten().map(move |role| role.in_layer(layer))
    }

    fn has_experts(&self) -> bool {
        self.feed_forwards.iter().any(|feed_forward| feed_forward.experts().is_some())
    }

    /// The last part of the name of the experts' weight `role`.
    fn parameter_name(&self, role: WeightRole) -> String {
        last_part(&self.name(role.into())).into()
    }
}
