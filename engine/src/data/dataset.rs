//! Loads a whole file of rows as examples.

use std::path::Path;

use rayon::prelude::*;

use super::labels::{Labelled, Labeller};
use super::source::{self, Record};
use super::{Example, Report};
use crate::text::{ChatTemplate, Tokenizer};
use crate::{Error, Result};

/// Rows are tokenised in parallel, a batch at a time, so that only their tokens pile up and never their text.
const BATCH_ROWS: usize = 4096;
const BATCH_BYTES: usize = 8 << 20;

/// A tokenised dataset.
#[derive(Debug)]
#[non_exhaustive]
pub struct Dataset {
    /// The rows that have a label, in the file's order.
    pub examples: Vec<Example>,
    /// What became of the rows.
    pub report: Report,
    /// The chat template that the rows were written with, which is the one to prompt and save the trained model with.
    pub template: Option<ChatTemplate>,
}

impl Dataset {
    /// Reads a file of JSON, JSON Lines or Parquet, and cuts each row to `max_length` tokens.
    pub fn load(path: &Path, tokenizer: &Tokenizer, max_length: usize) -> Result<Self> {
        let labeller = Labeller::new(tokenizer, None);
        let plain = match labeller.template_without_thinking() {
            Some(template) if is_chat_without_reasoning(path, &labeller)? => Some(template),
            _ => None,
        };
        let mut dataset = Self::load_with_template(path, tokenizer, plain.as_ref(), max_length)?;
        dataset.report.think_block_removed = plain.is_some();
        Ok(dataset)
    }

    /// As [`load`](Self::load), with `template` (or else the model's own) exactly as it is. Evaluation data takes the
    /// template of the training data.
    pub fn load_with_template(
        path: &Path,
        tokenizer: &Tokenizer,
        template: Option<&ChatTemplate>,
        max_length: usize,
    ) -> Result<Self> {
        let labeller = Labeller::new(tokenizer, template);
        let template = template.or(tokenizer.template().ok()).cloned();
        let mut dataset = Self { examples: Vec::new(), report: Report::default(), template };
        let mut tokenise = |batch: Vec<Record>| {
            let label = |record: Record| {
                labeller.label(&record.parse(path)?).map_err(|cause| record.position.error(path, cause.to_string()))
            };
            let rows: Vec<Result<Labelled>> = batch.into_par_iter().map(label).collect();
            rows.into_iter().try_for_each(|row| row.map(|row| dataset.push(row, max_length)))
        };
        let (mut batch, mut batch_bytes) = (Vec::new(), 0);
        let read = source::read(path, &mut |record| {
            batch_bytes += record.bytes;
            batch.push(record);
            if batch.len() < BATCH_ROWS && batch_bytes < BATCH_BYTES {
                return Ok(());
            }
            batch_bytes = 0;
            tokenise(std::mem::take(&mut batch))
        });
        // In this order, the first faulty row is the one that is reported.
        tokenise(batch).and(read)?;

        match dataset.report {
            Report { rows: 1.., .. } => Ok(dataset),
            Report { rows_cut_before_reply: 1.., longest_row, .. } => Err(format!(
                "no token is labelled: every row is cut before its first reply. Raise --max-length from {max_length}; \
                 the longest row has {longest_row} tokens"
            )),
            Report { rows_without_reply: 1.., .. } => {
                Err("no token is labelled: no row has an assistant turn or any text to learn".into())
            }
            _ => Err("has no rows".into()),
        }
        .map_err(|problem: String| Error::file(path, problem))
    }

    fn push(&mut self, Labelled { mut example, reasoning_left_out }: Labelled, max_length: usize) {
        let report = &mut self.report;
        let length = example.tokens.len();
        report.longest_row = report.longest_row.max(length);
        match example.labelled.iter().position(|&labelled| labelled) {
            None => report.rows_without_reply += 1,
            Some(first) if first >= max_length => report.rows_cut_before_reply += 1,
            Some(_) => {
                example.tokens.truncate(max_length);
                example.tokens.shrink_to_fit();
                example.labelled.truncate(max_length);
                example.labelled.shrink_to_fit();
                report.rows += 1;
                report.rows_cut += usize::from(length > max_length);
                report.tokens += example.tokens.len();
                report.labelled_tokens += example.labelled_tokens();
                report.reasoning_left_out += reasoning_left_out;
                self.examples.push(example);
            }
        }
    }
}

fn is_chat_without_reasoning(path: &Path, labeller: &Labeller) -> Result<bool> {
    let (mut any_chat, mut any_reasoning) = (false, false);
    source::read(path, &mut |record| {
        if let Some(chat) = labeller.chat_of(&record.parse(path)?) {
            any_chat = true;
            any_reasoning |= chat.replies().any(|reply| reply.reasoning().is_some());
        }
        Ok(())
    })?;
    Ok(any_chat && !any_reasoning)
}
