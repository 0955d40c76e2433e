//! `trainer_state.json`: transformers' account of a run, and under `lanefuse` what it takes to go on with it.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::digest;
use super::dpo::Rewards;
use super::log::LogEntry;
use super::settings::Settings;
use crate::formats::{atomic, json};
use crate::{Error, Result, Setting};

const FILE: &str = "trainer_state.json";
/// Version 1 lacks the members that have a default here, and means those defaults.
const VERSION: u64 = 2;
/// Counts the changes to how rows become tokens and labels.
const LABELLING: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct State {
    pub global_step: usize,
    pub max_steps: usize,
    pub epoch: f64,
    /// The step of the best checkpoint, which is never removed, and its evaluation loss.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub best_global_step: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub best_metric: Option<f64>,
    pub log_history: Vec<LogEntry>,
    #[serde(rename = "lanefuse")]
    pub own: Own,
}

/// The data's order, dropout and rounding all follow from the seed and the step, so there is no random state to store.
#[derive(Debug, Serialize, Deserialize)]
pub struct Own {
    version: u64,
    pub settings: Settings,
    /// Of the tokens and labels that are trained on.
    pub data_digest: String,
    /// The rules by which those were made. The first release did not store them, and they count as 0.
    #[serde(default)]
    labelling: u32,
    /// The date that the chat template wrote into the rows, if it writes one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub date: Option<String>,
    /// Of the model that the run started from.
    pub model_digest: String,
    /// That model, as it was named, if it is a GGUF file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gguf_file: Option<String>,
    /// Of the weights of the adapter that the run started from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter_checksum: Option<u32>,
    /// Of the evaluation rows, and the step from which they have been these.
    #[serde(default)]
    pub eval_digest: String,
    #[serde(default)]
    eval_since: usize,
    /// The checkpoints that were written only because each was the best so far. They go when a better one comes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub saved_as_best: Vec<usize>,
    /// Another number would round differently.
    pub pass_tokens: usize,
    /// The losses of the steps since the last entry of the log.
    pub unlogged_losses: Vec<f64>,
    /// In preference training, their rewards.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unlogged_rewards: Vec<Rewards>,
    /// The name and bytes of each tensor in the optimiser's file, in order.
    pub optimizer: Vec<(String, usize)>,
    /// The CRC-32 of each file of tensors. Only a checkpoint has any.
    pub checksums: BTreeMap<String, u32>,
}

impl State {
    pub fn new(settings: Settings, data_digest: String, model_digest: String) -> Self {
        let own = Own {
            version: VERSION,
            settings,
            data_digest,
            labelling: LABELLING,
            date: None,
            model_digest,
            gguf_file: None,
            adapter_checksum: None,
            eval_digest: String::new(),
            eval_since: 0,
            saved_as_best: vec![],
            pass_tokens: 0,
            unlogged_losses: vec![],
            unlogged_rewards: vec![],
            optimizer: vec![],
            checksums: BTreeMap::new(),
        };
        Self {
            global_step: 0,
            max_steps: 0,
            epoch: 0.0,
            best_global_step: None,
            best_metric: None,
            log_history: Vec::new(),
            own,
        }
    }

    /// The evaluations that can be compared: those on the rows that the run has now.
    pub fn evaluations(&self) -> impl Iterator<Item = &LogEntry> {
        self.log_history.iter().filter(|entry| entry.eval_loss.is_some() && entry.step >= self.own.eval_since)
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let state: Value =
            serde_json::from_str(&json::read_text(&path)?).map_err(|cause| Error::file(&path, damaged(cause)))?;
        match state["lanefuse"]["version"].as_u64() {
            Some(1..=VERSION) => serde_json::from_value(state).map_err(damaged),
            Some(version) => {
                Err(format!("has format version {version}, and this release reads up to {VERSION}; update lanefuse"))
            }
            None => Err(format!(
                "was not written by lanefuse, so the run cannot be resumed; pass its folder as {} instead",
                Setting("model")
            )),
        }
        .map_err(|problem| Error::file(&path, problem))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        atomic::write_json(&folder.join(FILE), self)
    }

    /// Refuses a folder that is no checkpoint, or whose tensors are not the ones that were written.
    pub fn check_files(&self, folder: &Path) -> Result<()> {
        if self.own.checksums.is_empty() {
            let problem = format!(
                "is a run's result, without its optimiser; resume from a checkpoint-N in it, or pass it as {}",
                Setting("model")
            );
            return Err(Error::file(folder, problem));
        }
        for (name, &checksum) in &self.own.checksums {
            let path = folder.join(name);
            if !path.exists() {
                return Err(Error::file(&path, damaged("it is missing")));
            }
            if digest::of_file(&path)? != checksum {
                return Err(Error::file(&path, damaged("its checksum differs")));
            }
        }
        Ok(())
    }

    /// Takes over what the run that is `asked` for may change, and refuses it if it is another run than the one that was
    /// saved. With `rows_have_changed`, the first release would have made other rows of its files.
    pub fn adopt(&mut self, folder: &Path, asked: &Own, rows_have_changed: bool) -> Result<()> {
        let own = &mut self.own;
        let (rows, asked_rows) = (own.settings.rows_per_step(), asked.settings.rows_per_step());
        let has_ranks = own.settings.world_size.max(asked.settings.world_size) > 1;
        if rows == asked_rows || has_ranks {
            own.settings.world_size = asked.settings.world_size;
            own.settings.per_device_train_batch_size = asked.settings.per_device_train_batch_size;
            own.settings.gradient_accumulation_steps = asked.settings.gradient_accumulation_steps;
        }
        if own.data_digest != asked.data_digest && own.labelling < LABELLING && rows_have_changed {
            tracing::warn!(
                "the release that wrote this checkpoint tokenised or labelled these rows differently. The run goes on \
                 with today's, and cannot check that the data is the same as it was"
            );
            own.data_digest.clone_from(&asked.data_digest);
        }
        (own.version, own.labelling) = (VERSION, LABELLING);
        own.date.clone_from(&asked.date);
        let has_other_evaluation = own.eval_digest != asked.eval_digest;
        if has_other_evaluation {
            (own.eval_digest, own.eval_since) = (asked.eval_digest.clone(), self.global_step + 1);
        }
        let (saved, given) = (json!(self.own.settings), json!(asked.settings));
        let differences = saved.as_object().into_iter().flatten().filter(|&(name, value)| *value != given[name]);
        let mut differences: Vec<_> = differences
            .map(|(name, value)| format!("{} was {value} and is now {}", Setting(name), given[name]))
            .collect();
        if has_ranks && rows != asked_rows {
            let [batch, accumulation] = ["per_device_train_batch_size", "gradient_accumulation_steps"].map(Setting);
            differences
                .push(format!("a step had {rows} rows and now has {asked_rows} (ranks x {batch} x {accumulation})"));
        }
        if self.own.data_digest != asked.data_digest {
            let [data, length, split] = ["data", "max_length", "eval_split"].map(Setting);
            differences.push(format!("the rows differ ({data}, {length}, {split} or the tokenizer)"));
        }
        if self.own.model_digest != asked.model_digest {
            differences.push(format!("{} is not the model that it started from", Setting("model")));
        }
        if self.own.adapter_checksum != asked.adapter_checksum {
            differences.push(format!("it started from another {}, or from none", Setting("adapter")));
        }
        if has_other_evaluation && self.best_global_step.is_some() {
            differences.push(format!("its best checkpoint was chosen on other rows ({})", Setting("eval_data")));
        }
        if differences.is_empty() {
            return Ok(());
        }
        Err(Error::file(
            folder,
            format!("is a checkpoint of another run: {}. Repeat that run's settings", differences.join("; ")),
        ))
    }
}

fn damaged(cause: impl std::fmt::Display) -> String {
    format!("the checkpoint is damaged ({cause}); give {} an earlier one", Setting("resume_from_checkpoint"))
}
