//! peft's `adapter_config.json`.

use std::borrow::Cow;
use std::path::Path;

use fancy_regex::Regex;
use serde_json::{Value, json};

use super::adapter::PEFT_PREFIX;
use super::checkpoint::{NESTED, TEXT};
use crate::architecture::{ModelConfig, WeightRole};
use crate::formats::atomic;
use crate::formats::json::{self, Object, one_or_many, optional, present, required};
use crate::{Error, Result, Setting};

pub(super) const FILE: &str = "adapter_config.json";

const MAX_RANK: usize = 1 << 16;

const IMPLEMENTED: [&str; 14] = [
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
    "target_parameters",
    "modules_to_save",
    "ensure_weight_tying",
];

/// Options that are notes, or that act only through another option which is checked.
const HARMLESS: [&str; 10] = [
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "peft_version",
    "inference_mode",
    "runtime_config",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    // peft turns this off again for the plain linear layers that these models have.
    "fan_in_fan_out",
];

/// The modules of which an adapter may hold a trained copy.
pub(super) const SAVABLE: [&str; 2] = ["embed_tokens", "lm_head"];

/// Which matrices have a LoRA adapter, of what rank and scale, and which are trained in full.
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
    /// peft's `target_parameters`, by which it adapts routed experts.
    parameters: Modules,
    saved: Modules,
    /// Whether the copy of a tied embedding is the head too.
    keeps_tying: bool,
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

    /// The same with some of peft's options set.
    pub(super) fn with(self, options: impl IntoIterator<Item = (&'static str, Value)>) -> Result<Self> {
        let options = self.options.into_iter().chain(options.into_iter().map(|(key, value)| (key.into(), value)));
        Ok(Self { nested: self.nested, ..Self::parse(options.collect()).map_err(Error::Setting)? })
    }

    /// Reads the config of the adapter in `folder`. An option that is set and not implemented is refused by name.
    pub fn read(folder: &Path) -> Result<Self> {
        if folder.is_file() {
            let problem = format!("is a file, but an adapter is the folder that holds {FILE}");
            return Err(Error::file(
                folder,
                format!("{problem}. A GGUF adapter can only be served, with {}", Setting("lora")),
            ));
        }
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
        Some(self.size_of(module))
    }

    /// The same for a parameter, such as `model.layers.0.mlp.experts.down_proj`. peft applies no exclusions to those.
    pub(super) fn parameter_rank_and_scale(&self, parameter: &str) -> Option<(usize, f32)> {
        let parameter = &*self.in_peft(parameter);
        self.parameters.contains(parameter).then(|| self.size_of(parameter))
    }

    fn size_of(&self, name: &str) -> (usize, f32) {
        let rank = first_match(&self.rank_overrides, name).unwrap_or(self.rank);
        let alpha = first_match(&self.alpha_overrides, name).unwrap_or(self.alpha);
        let divisor = if self.rank_stabilised { (rank as f64).sqrt() } else { rank as f64 };
        (rank, (alpha / divisor) as f32)
    }

    /// Whether the adapter holds a trained copy of `model`'s embedding or head, whichever `role` says.
    pub(crate) fn saves(&self, model: &ModelConfig, role: WeightRole) -> bool {
        let is_listed =
            |role: WeightRole| self.saved.contains(&self.in_peft(model.name(role.into()).trim_end_matches(".weight")));
        if model.tied && self.keeps_tying {
            return is_listed(WeightRole::Embedding) || is_listed(WeightRole::Head);
        }
        is_listed(role)
    }

    /// Whether `model`'s head is still its embedding with this adapter. As in peft, a copy of either parts the two,
    /// unless `ensure_weight_tying` is set.
    pub(crate) fn leaves_tied(&self, model: &ModelConfig) -> bool {
        let is_copied = self.saves(model, WeightRole::Embedding) || self.saves(model, WeightRole::Head);
        model.tied && (self.keeps_tying || !is_copied)
    }

    /// What the adapter's file calls the tensor that [`Adapter::tensor_names`](super::Adapter::tensor_names) calls `name`.
    pub fn stored_name(&self, name: &str) -> String {
        name.strip_prefix(PEFT_PREFIX).map_or(name.into(), |name| format!("{PEFT_PREFIX}{}", self.in_peft(name)))
    }

    pub(super) fn in_peft<'a>(&self, name: &'a str) -> Cow<'a, str> {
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
        if let Some((key, value)) = options.iter().find(|(key, value)| !is_supported(key, value)) {
            return Err(format!("the option {key:?} = {value} is not supported; merge this adapter with peft"));
        }
        options.retain(|key, _| IMPLEMENTED.contains(&key.as_str()));
        if one_or_many::<String>(&options, "layers_pattern")?.iter().any(|name| !["", "layers"].contains(&&**name)) {
            return Err("`layers_pattern` must be \"layers\" for these models".into());
        }
        let [parameters, saved] = ["target_parameters", "modules_to_save"].map(|key| optional(&options, key));
        let [parameters, saved]: [Vec<String>; 2] = [parameters?, saved?].map(Option::unwrap_or_default);
        if let Some(name) = saved.iter().find(|name| !SAVABLE.contains(&last_part(name))) {
            let known = SAVABLE.join(" and ");
            return Err(format!("`modules_to_save` names {name:?}, but only {known} are supported; merge with peft"));
        }
        let usual_targets: &[_] = if parameters.is_empty() { &["q_proj", "v_proj"] } else { &[] };
        let config = Self {
            rank: required(&options, "r")?,
            alpha: required(&options, "lora_alpha")?,
            dropout: optional(&options, "lora_dropout")?.unwrap_or(0.0),
            rank_stabilised: optional(&options, "use_rslora")?.unwrap_or(false),
            targets: Modules::parse(&options, "target_modules", usual_targets)?,
            excluded: Modules::parse(&options, "exclude_modules", &[])?,
            parameters: Modules::Named(parameters),
            saved: Modules::Named(saved),
            keeps_tying: optional(&options, "ensure_weight_tying")?.unwrap_or(false),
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
            Self::Named(names) => names.iter().any(|name| is_named(module, name)),
            Self::Matching(pattern) => pattern.is_match(module).unwrap_or(false),
        }
    }
}

/// Whether `name` is all of `module`'s name, or its last parts.
pub(super) fn is_named(module: &str, name: &str) -> bool {
    module.strip_suffix(name).is_some_and(|before| before.is_empty() || before.ends_with('.'))
}

pub(super) fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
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
