//! The flags of speculative decoding, with llama-server's names and values.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{ArgAction, Args, ValueEnum};
use lanefuse_engine::generate::Speculation;

use super::split::GpuLayers;

#[derive(Args, Clone)]
pub struct SpeculationFlags {
    /// What drafts tokens, which changes no reply; a list may have several [default: a draft model, if one is given]
    #[arg(long, value_enum, value_delimiter = ',', action = ArgAction::Set, value_name = "TYPE")]
    spec_type: Vec<SpecType>,
    /// The same as --spec-type ngram-simple
    #[arg(long, hide = true)]
    spec_default: bool,
    /// A small model with the same tokens, for speculative decoding
    #[arg(long, visible_alias = "spec-draft-model", aliases = ["spec-draft-hf", "hf-repo-draft"], value_name = "MODEL")]
    pub model_draft: Option<PathBuf>,
    /// Its layers on the GPU [default: all]
    #[arg(long, aliases = ["gpu-layers-draft", "spec-draft-ngl"], value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = GpuLayers::parse)]
    pub n_gpu_layers_draft: Option<GpuLayers>,
    /// The fewest draft tokens that are worth running the draft model for
    #[arg(long, visible_alias = "spec-draft-n-min", alias = "draft-n-min", value_name = "N", default_value_t = 0)]
    draft_min: usize,
    /// The most draft tokens in a step [default: 16 with a draft model, otherwise 15]
    #[arg(long, visible_alias = "spec-draft-n-max", aliases = ["draft", "draft-n"], value_name = "N")]
    draft_max: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum SpecType {
    /// Nothing but a draft model, if one is given
    None,
    /// The model that --model-draft names
    DraftSimple,
    /// What followed the last tokens earlier in the context
    NgramSimple,
    /// llama-server's other methods with n-grams, all of which are ngram-simple here
    #[value(aliases = ["ngram-map-k", "ngram-map-k4v", "ngram-cache"])]
    NgramMod,
    /// Heads that were trained to draft for one model, which are refused.
    #[value(hide = true, alias = "draft-eagle3")]
    DraftMtp,
}

impl SpeculationFlags {
    pub fn uses_ngrams(&self) -> bool {
        self.spec_default || self.has(SpecType::NgramSimple) || self.has(SpecType::NgramMod)
    }

    /// Whether anything drafts tokens.
    pub fn is_on(&self) -> bool {
        self.model_draft.is_some() || self.uses_ngrams()
    }

    /// The fewest and the most draft tokens in a step. It refuses what is not built.
    pub fn draft_tokens(&self) -> Result<[usize; 2]> {
        ensure!(
            !self.has(SpecType::DraftMtp),
            "--spec-type draft-mtp and draft-eagle3 are not supported: use ngram-simple, or a whole model with --model-draft"
        );
        let [min, max] = match self.model_draft {
            Some(_) => [self.draft_min, self.draft_max.unwrap_or(Speculation::MAX_WITH_DRAFT)],
            None if self.uses_ngrams() => [0, self.draft_max.unwrap_or(Speculation::MAX_WITH_NGRAMS)],
            None => [0, 0],
        };
        Speculation::check_lengths(min, max)?;
        Ok([min, max])
    }

    /// Says where a flag does something other than in llama-server.
    pub fn explain(&self) {
        if self.has(SpecType::NgramMod) {
            tracing::info!("every --spec-type with n-grams is the same method here, ngram-simple");
        }
        if self.model_draft.is_none() && self.has(SpecType::DraftSimple) {
            tracing::info!("--spec-type draft-simple has no effect without --model-draft");
        }
        if self.model_draft.is_none() && self.draft_min > 0 {
            tracing::info!("--draft-min has no effect without --model-draft");
        }
    }

    fn has(&self, wanted: SpecType) -> bool {
        self.spec_type.contains(&wanted)
    }
}
