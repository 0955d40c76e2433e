//! Fine-tuning: the trainer's loop, with a callback.

use std::ops::ControlFlow;
use std::path::PathBuf;

use lanefuse::Device;

use crate::data::{DataFiles, Dataset};
use crate::files::ModelFolder;
use crate::loader::{load_training_data, start_training};
use crate::train::{Job, Length, MAX_LENGTHS, Ranks, Resume, Rows, Saving, Settings, date_of_run, defaults};
use crate::{Error, Result, Setting};

/// A fine-tuning run: of all weights, or with [`lora_r`](Self::lora_r) of a LoRA adapter.
///
/// It has the defaults of `lanefuse train` and writes the same files, so either can resume the other's run. It uses AdamW
/// with a rate that falls to zero in a straight line, and writes a checkpoint every 500 steps and at the last.
///
/// ```no_run
/// use std::ops::ControlFlow;
///
/// use lanefuse_engine::{FineTune, LanguageModel};
///
/// let device = lanefuse::Device::open("auto")?;
/// FineTune::new("Qwen/Qwen3-0.6B", "rows.jsonl", "my-adapter").lora_r(16).learning_rate(2e-4).run(&device, |step| {
///     println!("step {} of {}: loss {:.3}", step.step, step.total_steps, step.loss);
///     ControlFlow::Continue(())
/// })?;
/// let tuned = LanguageModel::open(&device, "my-adapter")?;
/// # Ok::<(), lanefuse_engine::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct FineTune {
    model: PathBuf,
    data: PathBuf,
    output_dir: PathBuf,
    lora_r: Option<usize>,
    learning_rate: f64,
    num_train_epochs: f64,
    max_steps: Option<usize>,
    per_device_train_batch_size: usize,
    max_length: usize,
    seed: u64,
    resume_from_checkpoint: bool,
}

/// What [`FineTune::run`] tells its callback after each step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainingStep {
    /// The steps that are done, with this one and those before a resumption.
    pub step: usize,
    /// The steps of the whole run.
    pub total_steps: usize,
    /// The mean cross-entropy of the tokens that this step learnt to predict, from before its update.
    pub loss: f64,
}

/// How [`FineTune::run`] ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TrainingEnd {
    /// All steps are done, and the output folder has the result.
    Finished,
    /// The callback stopped the run. The output folder has checkpoints, but no result.
    #[non_exhaustive]
    Stopped {
        /// The folder of the last step's checkpoint, which opens as a model too.
        checkpoint: PathBuf,
    },
}

impl FineTune {
    /// Describes a run, without reading anything yet.
    ///
    /// - `model` is a transformers folder, a hub id or, for LoRA only, a GGUF file.
    /// - `data` is a file of JSON, JSON Lines or Parquet, whose rows have `messages`, or `prompt` and `completion`, or
    ///   `text`. Of a conversation, only the assistant's turns are learnt.
    /// - `output_dir` is a new or empty folder. It gets the model as transformers saves it or, with LoRA, the adapter as
    ///   peft does and the merged model in `merged/`. A GGUF file, or a folder in MXFP4, gets no merged model.
    pub fn new(model: impl Into<PathBuf>, data: impl Into<PathBuf>, output_dir: impl Into<PathBuf>) -> Self {
        Self {
            model: model.into(),
            data: data.into(),
            output_dir: output_dir.into(),
            lora_r: None,
            learning_rate: defaults::LEARNING_RATE,
            num_train_epochs: defaults::NUM_TRAIN_EPOCHS,
            max_steps: None,
            per_device_train_batch_size: defaults::PER_DEVICE_TRAIN_BATCH_SIZE,
            max_length: defaults::MAX_LENGTH,
            seed: defaults::SEED,
            resume_from_checkpoint: false,
        }
    }

    /// Trains adapters of this rank, and not the weights. They go on the layers' projections, other than routed experts',
    /// and their alpha is twice the rank.
    pub fn lora_r(self, rank: usize) -> Self {
        Self { lora_r: Some(rank), ..self }
    }

    /// The first step's rate. The default is 5e-5.
    pub fn learning_rate(self, learning_rate: f64) -> Self {
        Self { learning_rate, ..self }
    }

    /// The passes over the data. The default is 3.
    pub fn num_train_epochs(self, num_train_epochs: f64) -> Self {
        Self { num_train_epochs, ..self }
    }

    /// Trains for this many steps, in place of [`num_train_epochs`](Self::num_train_epochs).
    pub fn max_steps(self, steps: usize) -> Self {
        Self { max_steps: Some(steps), ..self }
    }

    /// The rows that a step learns from. They need not fit in memory together. The default is 8.
    pub fn per_device_train_batch_size(self, rows: usize) -> Self {
        Self { per_device_train_batch_size: rows, ..self }
    }

    /// Rows are cut to this many tokens. The default is 1,024.
    pub fn max_length(self, tokens: usize) -> Self {
        Self { max_length: tokens, ..self }
    }

    /// Seeds the order of the rows, the adapters and rounding. The default is 42.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether to go on from the output folder's latest checkpoint, if it has one. A checkpoint of another model, other
    /// data or other settings is refused; only the run's length may differ.
    pub fn resume_from_checkpoint(self, resume: bool) -> Self {
        Self { resume_from_checkpoint: resume, ..self }
    }

    /// Trains on `device`, in bf16 on a GPU and in f32 on the CPU, and calls `on_step` after each step.
    ///
    /// If that returns [`ControlFlow::Break`], the run writes a checkpoint and stops. To go on, run it again with
    /// [`resume_from_checkpoint`](Self::resume_from_checkpoint).
    pub fn run(
        &self,
        device: &Device,
        mut on_step: impl FnMut(&TrainingStep) -> ControlFlow<()>,
    ) -> Result<TrainingEnd> {
        let settings = self.settings(device)?;
        let length = self.max_steps.map_or(Length::Epochs(self.num_train_epochs), Length::Steps).validate()?;
        let model = ModelFolder::open(&self.model)?;
        let resume = self.resume_from_checkpoint.then_some(&Resume::Latest);
        let Dataset { examples, template, has_changed, .. } = load_training_data(
            &DataFiles::find(&[&self.data], &[])?,
            &model,
            &model.tokenizer()?.on_date(date_of_run(&self.output_dir, resume)),
            self.max_length,
            settings.objective,
        )?;
        let job = Job {
            device,
            ranks: Ranks::default(),
            model: &model,
            adapter: None,
            rows: &Rows { training: examples, evaluation: Vec::new() },
            rows_have_changed: has_changed,
            template: template.as_ref(),
            settings: &settings,
            length,
            checkpointing: defaults::GRADIENT_CHECKPOINTING,
            memory: None,
            logging_steps: defaults::LOGGING_STEPS,
            eval_steps: 0,
            tensorboard: false,
            saving: Saving::Steps(defaults::SAVE_STEPS),
            save_total_limit: 0,
            load_best_model_at_end: false,
            no_merge: false,
        };
        // What an earlier model has left in the device's cache would not count as free.
        device.release_cache();
        let mut trainer = start_training(job, &self.output_dir, resume)?;
        while let Some(progress) = trainer.step()? {
            let (step, total_steps) = trainer.steps();
            if on_step(&TrainingStep { step, total_steps, loss: progress.loss }).is_break() {
                return Ok(TrainingEnd::Stopped { checkpoint: trainer.save_checkpoint()? });
            }
        }
        trainer.finish()?;
        Ok(TrainingEnd::Finished)
    }

    fn settings(&self, device: &Device) -> Result<Settings> {
        let Self { lora_r, learning_rate, per_device_train_batch_size, max_length, seed, .. } = *self;
        if lora_r == Some(0) {
            let setting = Setting("lora_r");
            return Err(Error::Setting(format!(
                "{setting} is 0, but must be at least 1; leave it out to train all weights"
            )));
        }
        if !MAX_LENGTHS.contains(&max_length) {
            let (setting, least, most) = (Setting("max_length"), MAX_LENGTHS.start(), MAX_LENGTHS.end());
            return Err(Error::Setting(format!("{setting} is {max_length}, but must be from {least} to {most}")));
        }
        let usual = defaults::settings(device, lora_r.unwrap_or(0));
        let settings = Settings { learning_rate, per_device_train_batch_size, seed, ..usual };
        settings.validate().map(|()| settings)
    }
}
