//! Answers many prompts through the scheduler, for `generate --prompts` and `eval --generate`.

use anyhow::Result;
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use lanefuse_engine::data::Question;
use lanefuse_engine::generate::{Answer, Answering, SamplingSettings, Vocabulary};
use lanefuse_engine::loader::CacheBudget;

use super::models::Opened;
use crate::values::count;

#[derive(Args)]
pub struct AnswerFlags {
    /// The most tokens to generate for a prompt
    #[arg(short, long = "n-predict", default_value_t = 256)]
    pub n: usize,
    /// How many of several prompts are answered at once
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = count(256))]
    parallel: usize,
}

impl AnswerFlags {
    /// A cache in which each of `questions` can have its longest answer. Where that is more than a server's usual
    /// cache, later prompts pause while it is full.
    pub fn budget(&self, opened: &Opened, questions: &[Question]) -> CacheBudget {
        let longest = questions.iter().map(|question| question.tokens.len()).max().unwrap_or(0);
        let context = longest.saturating_add(self.n.max(1)).min(opened.config().max_positions);
        let slots = self.parallel.min(questions.len());
        let total = (slots * context).min(CacheBudget::DEFAULT_CONTEXT).max(context);
        CacheBudget { slots, total, ..CacheBudget::once(context) }
    }

    /// Loads the model, and gives `accept` the answers in the order of `questions`.
    pub fn answer(
        &self,
        opened: &Opened,
        questions: &[Question],
        sampling: SamplingSettings,
        mut accept: impl FnMut(&Question, &Answer) -> Result<()>,
    ) -> Result<()> {
        let vocabulary = &Vocabulary::new(opened.tokenizer.clone());
        let answering = Answering { vocabulary, sampling, max_tokens: self.n };
        // A faulty schema shows before the long wait.
        questions.first().map(|first| answering.request(first)).transpose()?;
        let mut cut = 0;
        opened.run(self.budget(opened, questions), |scheduler| {
            let bar = progress_bar(questions.len(), "answers");
            answering.run(scheduler, questions, |question, answer| {
                cut += usize::from(answer.is_cut());
                bar.inc(1);
                bar.suspend(|| accept(question, &answer))
            })
        })?;
        if cut > 0 {
            tracing::warn!("{cut} of {} answers were cut, by --n-predict or the model's context", questions.len());
        }
        Ok(())
    }
}

/// On standard error, if that is a terminal.
pub fn progress_bar(total: usize, unit: &'static str) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}, {eta} left").expect("the template is valid");
    ProgressBar::new(total as u64).with_style(style).with_message(unit).with_finish(ProgressFinish::AndClear)
}
