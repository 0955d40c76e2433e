//! `train`'s flags.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};
use lanefuse_engine::train::{Length, Resume, Saving, defaults};

use super::StepFlags;
use super::launch::RankFlags;
use crate::data::DataFlags;

#[derive(Args)]
#[command(args_override_self = true)]
pub struct Train {
    /// A TOML file of flags; those on the command line take precedence
    #[arg(long)]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub data: DataFlags,
    /// A new or empty folder for the result and the checkpoints
    #[arg(long)]
    pub output_dir: Option<PathBuf>,
    /// With LoRA, write the adapter alone, without the merged model
    #[arg(long)]
    pub no_merge: bool,
    /// Show a few rows with their labels, and the memory needed, without loading weights
    #[arg(long)]
    pub dry_run: bool,
    /// Passes over the data
    #[arg(long, default_value_t = defaults::NUM_TRAIN_EPOCHS, allow_negative_numbers = true)]
    num_train_epochs: f64,
    /// Train for this many steps instead; -1 for no such limit
    #[arg(long, default_value_t = -1, allow_negative_numbers = true, hide_default_value = true)]
    max_steps: i64,
    #[command(flatten)]
    pub step: StepFlags,
    #[command(flatten)]
    pub ranks: RankFlags,

    /// Rows to measure the loss on, at the start and after each epoch; repeat it for several files
    #[arg(long, overrides_with = "eval_split", help_heading = "Log and checkpoints")]
    pub eval_data: Vec<PathBuf>,
    /// Hold out this fraction of --data for that instead
    #[arg(long, help_heading = "Log and checkpoints")]
    pub eval_split: Option<f64>,
    /// Evaluate after every so many steps, and not after each epoch
    #[arg(long, value_parser = RangedU64ValueParser::<usize>::new().range(1..), help_heading = "Log and checkpoints")]
    pub eval_steps: Option<usize>,
    /// Keep the checkpoint with the lowest evaluation loss, and make it the result
    #[arg(long, help_heading = "Log and checkpoints")]
    pub load_best_model_at_end: bool,
    /// Where else the log goes; tensorboard writes event files to runs/ in --output-dir
    #[arg(long, value_enum, default_value_t = ReportTo::None, help_heading = "Log and checkpoints")]
    pub report_to: ReportTo,
    /// The steps between entries of the log
    #[arg(long, default_value_t = defaults::LOGGING_STEPS, help_heading = "Log and checkpoints")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    pub logging_steps: usize,
    /// When to write a checkpoint; Ctrl-C always writes one
    #[arg(long, value_enum, default_value_t = SaveStrategy::Steps, help_heading = "Log and checkpoints")]
    save_strategy: SaveStrategy,
    /// The steps between checkpoints
    #[arg(long, default_value_t = defaults::SAVE_STEPS, help_heading = "Log and checkpoints")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    save_steps: usize,
    /// Keep only this many checkpoints
    #[arg(long, help_heading = "Log and checkpoints")]
    pub save_total_limit: Option<usize>,
    /// Go on from this checkpoint, or from the latest in --output-dir
    #[arg(long, num_args = 0..=1, default_missing_value = "latest", value_name = "FOLDER", help_heading = "Log and checkpoints")]
    resume_from_checkpoint: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum SaveStrategy {
    No,
    Epoch,
    Steps,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ReportTo {
    None,
    Tensorboard,
}

impl Train {
    pub fn length(&self) -> Result<Length> {
        let length = match self.max_steps {
            -1 => Length::Epochs(self.num_train_epochs),
            ..-1 => bail!("--max-steps is {}, but must be at least 1", self.max_steps),
            steps => Length::Steps(steps as usize),
        };
        Ok(length.validate()?)
    }

    pub fn saving(&self) -> Saving {
        match self.save_strategy {
            SaveStrategy::No => Saving::Never,
            SaveStrategy::Epoch => Saving::EachEpoch,
            SaveStrategy::Steps => Saving::Steps(self.save_steps),
        }
    }

    pub fn resume(&self) -> Option<Resume> {
        let is_latest = |path: &PathBuf| ["latest", "true", "True"].iter().any(|word| path.as_os_str() == *word);
        self.resume_from_checkpoint
            .clone()
            .map(|path| if is_latest(&path) { Resume::Latest } else { Resume::From(path) })
    }
}
