//! peft's `adapter_config.json`.

use std::borrow::Cow;
use std::path::Path;

use fancy_regex::Regex;
use serde_json::{Value, json};

use super::adapter::PEFT_PREFIX;
use super::checkpoint::{NESTED, TEXT};
use crate::architecture::ModelConfig;
use crate::formats::atomic;
use crate::formats::json::{self, Object, one_or_many, optional, present, required};
use crate::{Error, Result, Setting};

pub(super) const FILE: &str = "adapter_config.json";

const MAX_RANK: usize = 1 << 16;

const IMPLEMENTED: [&str; 11] = [
    "peft_type",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "target_modules",
    "exclude_modules",
    "rank_pattern",
    "alpha_pattern",
    "layers_to_transform",
    "layers_pattern",
];

/// Options that are notes, or that act only through another option which is checked.
const HARMLESS: [&str; 11] = [
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "peft_version",
    "inference_mode",
    "runtime_config",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "ensure_weight_tying",
    // peft turns this off again for the plain linear layers that these models have.
    "fan_in_fan_out",
];

/// Which linear layers have a LoRA adapter, and of what rank and scale.
#[derive(Clone, Debug)]
pub struct LoraConfig {
    /// The options that are implemented, as peft spells them.
    options: Object,
    rank: usize,
    alpha: f64,
    dropout: f32,
    rank_stabilised: bool,
    targets: Modules,
    excluded: Modules,
    /// The layers that a list of targets is limited to. Empty means all.
    layers: Vec<usize>,
    rank_overrides: Vec<(Regex, usize)>,
    alpha_overrides: Vec<(Regex, f64)>,
    /// Whether peft knows the modules by their names in a multimodal model.
    pub(super) nested: bool,
}

#[derive(Clone, Debug)]
enum Modules {
    AllLinear,
    /// Whole names, or their last parts.
    Named(Vec<String>),
    Matching(Regex),
}

impl LoraConfig {
    /// An adapter on the modules whose names end in one of `targets`, such as `q_proj`, or on `["all-linear"]`.
    pub fn new(rank: usize, alpha: f64, dropout: f64, targets: &[impl AsRef<str>]) -> Result<Self> {
        let targets = match Vec::from_iter(targets.iter().map(AsRef::as_ref))[..] {
            [all @ "all-linear"] => json!(all),
            ref names => json!(names),
        };
        // peft declares alpha an integer.
        let alpha = if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) };
        let options = [
            ("peft_type", json!("LORA")),
            ("r", json!(rank)),
            ("lora_alpha", alpha),
            ("lora_dropout", json!(dropout)),
            ("target_modules", targets),
        ];
        Self::parse(options.into_iter().map(|(key, value)| (key.into(), value)).collect()).map_err(Error::Setting)
    }

    /// As [`new`](Self::new), in the words that make peft adapt the same modules of `model`. Each target must name some.
    pub fn for_model(model: &ModelConfig, rank: usize, alpha: f64, dropout: f64, targets: &[String]) -> Result<Self> {
        let config = |targets: &[String]| {
            let mut config = Self { nested: model.nested, ..Self::new(rank, alpha, dropout, targets)? };
            if model.nested {
                // The towers for images and sound have projections of the same names.
                config.options.insert("exclude_modules".into(), r"model\.(?!language_model\.).*".into());
            }
            Ok::<_, Error>(config)
        };
        let (targets, modules) = (model.resolve_lora_targets(targets), Vec::from_iter(model.all_projections()));
        for target in &targets {
            let alone = config(std::slice::from_ref(target))?;
            let problem = if model.names_routed_experts(target) {
                "which in this model means the routed experts too, and those take no adapters"
            } else if modules.iter().all(|projection| alone.rank_and_scale(&projection.module).is_none()) {
                "which is no projection of this model"
            } else {
                continue;
            };
            let known = model.lora_targets().join(", ");
            return Err(Error::Setting(format!(
                "{} names {target:?}, {problem}; choose from {known}",
                Setting("lora_targets")
            )));
        }
        config(&targets)
    }

    /// Reads the config of the adapter in `folder`. An option that is set and not implemented is refused by name.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        Self::parse(json::read_object(&path)?).map_err(|problem| Error::file(&path, problem))
    }

    /// Writes the config into `folder`, for an adapter of `base_model`.
    pub fn write(&self, folder: &Path, base_model: &str) -> Result<()> {
        let mut options = self.options.clone();
        options.insert("task_type".into(), "CAUSAL_LM".into());
        options.insert("base_model_name_or_path".into(), base_model.into());
        options.insert("bias".into(), "none".into());
        options.insert("inference_mode".into(), true.into());
        atomic::write_json(&folder.join(FILE), &options)
    }

    /// The rank of the modules that no pattern gives another.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The alpha of the modules that no pattern gives another.
    pub fn alpha(&self) -> f64 {
        self.alpha
    }

    /// The probability that training drops an element of an adapter's input.
    pub fn dropout(&self) -> f32 {
        self.dropout
    }

    /// The rank and scale of the adapter on `module`, such as `model.layers.0.self_attn.q_proj`, if it has one.
    pub fn rank_and_scale(&self, module: &str) -> Option<(usize, f32)> {
        let module = &*self.in_peft(module);
        if self.excluded.contains(module) || !self.targets.contains(module) || !self.layer_is_chosen(module) {
            return None;
        }
        let rank = first_match(&self.rank_overrides, module).unwrap_or(self.rank);
        let alpha = first_match(&self.alpha_overrides, module).unwrap_or(self.alpha);
        let divisor = if self.rank_stabilised { (rank as f64).sqrt() } else { rank as f64 };
        Some((rank, (alpha / divisor) as f32))
    }

    /// What the adapter's file calls the tensor that [`Adapter::tensor_names`](super::Adapter::tensor_names) calls `name`.
    pub fn stored_name(&self, name: &str) -> String {
        name.strip_prefix(PEFT_PREFIX).map_or(name.into(), |name| format!("{PEFT_PREFIX}{}", self.in_peft(name)))
    }

    fn in_peft<'a>(&self, name: &'a str) -> Cow<'a, str> {
        match name.strip_prefix(TEXT) {
            Some(inner) if self.nested => format!("{NESTED}{inner}").into(),
            _ => name.into(),
        }
    }

    fn layer_is_chosen(&self, module: &str) -> bool {
        let named_in_full = matches!(&self.targets, Modules::Named(names) if names.iter().any(|name| name == module));
        let layer = module.split('.').find_map(|part| part.parse().ok());
        self.layers.is_empty() || named_in_full || layer.is_some_and(|layer| self.layers.contains(&layer))
    }

    fn parse(mut options: Object) -> Result<Self, String> {
        let kind: String = required(&options, "peft_type")?;
        if kind != "LORA" {
            return Err(format!("`peft_type` is {kind:?}, but only \"LORA\" is supported"));
        }
        if options.get("target_parameters").is_some_and(|value| !is_supported("target_parameters", value)) {
            return Err("`target_parameters` adapts routed experts or routers, which is not supported; merge this adapter with peft".into());
        }
        if let Some((key, value)) = options.iter().find(|(key, value)| !is_supported(key, value)) {
            return Err(format!("the option {key:?} = {value} is not supported; merge this adapter with peft"));
        }
        options.retain(|key, _| IMPLEMENTED.contains(&key.as_str()));
        if one_or_many::<String>(&options, "layers_pattern")?.iter().any(|name| !["", "layers"].contains(&&**name)) {
            return Err("`layers_pattern` must be \"layers\" for these models".into());
        }
        let config = Self {
            rank: required(&options, "r")?,
            alpha: required(&options, "lora_alpha")?,
            dropout: optional(&options, "lora_dropout")?.unwrap_or(0.0),
            rank_stabilised: optional(&options, "use_rslora")?.unwrap_or(false),
            targets: Modules::parse(&options, "target_modules", &["q_proj", "v_proj"])?,
            excluded: Modules::parse(&options, "exclude_modules", &[])?,
            layers: one_or_many(&options, "layers_to_transform")?,
            rank_overrides: overrides(&options, "rank_pattern")?,
            alpha_overrides: overrides(&options, "alpha_pattern")?,
            nested: false,
            options,
        };
        let mut ranks = config.rank_overrides.iter().map(|&(_, rank)| rank).chain([config.rank]);
        if let Some(rank) = ranks.find(|rank| !(1..=MAX_RANK).contains(rank)) {
            return Err(format!("the LoRA rank is {rank}, but must be from 1 to {MAX_RANK}"));
        }
        if !(0.0..1.0).contains(&config.dropout) {
            return Err(format!("the LoRA dropout is {}, but must be at least 0 and below 1", config.dropout));
        }
        Ok(config)
    }
}

impl ModelConfig {
    /// `targets`, with `all-linear` spelled out: to peft it would mean routers and routed experts too.
    pub(crate) fn resolve_lora_targets(&self, targets: &[String]) -> Vec<String> {
        if targets == ["all-linear"] { self.lora_targets() } else { targets.into() }
    }

    /// The shortest names that together cover all of its projections.
    fn lora_targets(&self) -> Vec<String> {
        let mut targets = Vec::new();
        for projection in self.all_projections() {
            let mut parts = projection.module.rsplit('.');
            let (short, parent) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
            let target = if self.names_routed_experts(short) { format!("{parent}.{short}") } else { short.into() };
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
        targets
    }

    /// Whether peft takes `target` for a name of the routed experts.
    fn names_routed_experts(&self, target: &str) -> bool {
        let former = self.family.weights.peft_names_of_experts.contains(&target);
        let routed = self.feed_forwards.iter().any(|feed_forward| feed_forward.experts().is_some());
        routed && (former || target.split('.').any(|part| part == "experts" || part == "gate_up_proj"))
    }
}

impl Modules {
    fn parse(options: &Object, key: &str, default: &[&str]) -> Result<Self, String> {
        Ok(match present(options, key) {
            None => Self::Named(default.iter().map(|&name| name.into()).collect()),
            Some(Value::String(text)) if text.eq_ignore_ascii_case("all-linear") => Self::AllLinear,
            Some(Value::String(pattern)) => Self::Matching(compile(key, &format!("^(?:{pattern})$"))?),
            Some(_) => Self::Named(required(options, key)?),
        })
    }

    fn contains(&self, module: &str) -> bool {
        match self {
            Self::AllLinear => module.contains("_proj") || module.ends_with(".per_layer_input_gate"),
            Self::Named(names) => names
                .iter()
                .filter_map(|name| module.strip_suffix(name))
                .any(|before| before.is_empty() || before.ends_with('.')),
            Self::Matching(pattern) => pattern.is_match(module).unwrap_or(false),
        }
    }
}

fn is_supported(key: &str, value: &Value) -> bool {
    // Every other option, even one that peft adds later, is off when it is empty.
    let off = [json!(null), json!(false), json!([]), json!({})].contains(value);
    off || match key {
        "task_type" => value == "CAUSAL_LM",
        "bias" => value == "none",
        // The other initialisations change the base model's weights, or the adapter's maths.
        "init_lora_weights" => value == true || ["gaussian", "eva", "orthogonal"].iter().any(|name| value == name),
        _ => IMPLEMENTED.contains(&key) || HARMLESS.contains(&key),
    }
}

fn overrides<T: serde::de::DeserializeOwned>(options: &Object, key: &str) -> Result<Vec<(Regex, T)>, String> {
    let patterns: Object = optional(options, key)?.unwrap_or_default();
    let parse = |pattern| Ok((compile(key, &format!(r"^(?:.*\.)?(?:{pattern})$"))?, required(&patterns, pattern)?));
    patterns.keys().map(String::as_str).map(parse).collect()
}

fn first_match<T: Copy>(overrides: &[(Regex, T)], module: &str) -> Option<T> {
    overrides.iter().find(|(pattern, _)| pattern.is_match(module).unwrap_or(false)).map(|&(_, value)| value)
}

fn compile(key: &str, pattern: &str) -> Result<Regex, String> {
    Regex::new(pattern).map_err(|cause| format!("`{key}` holds a faulty regular expression: {cause}"))
}
