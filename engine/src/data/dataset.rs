//! Loads whole files of rows as examples.

use std::collections::BTreeSet;
use std::path::Path;

use super::labels::{Labelled, Labeller};
use super::row::Row;
use super::source::Record;
use super::{DataFiles, Example, Report, plain_text};
use crate::text::{ChatTemplate, Role, Tokenizer};
use crate::{Error, Result, Setting};

const MAX_LISTED_COLUMNS: usize = 32;

/// A tokenised dataset.
#[derive(Debug)]
#[non_exhaustive]
pub struct Dataset {
    /// The rows that have a label, in the files' order.
    pub examples: Vec<Example>,
    /// What became of the rows.
    pub report: Report,
    /// The chat template that the rows were written with, which is the one to prompt and save the trained model with.
    pub template: Option<ChatTemplate>,
    /// Whether the first release would have made other examples of the same files, which its checkpoints then name.
    pub has_changed: bool,
}

impl Dataset {
    /// Reads the rows of `files`, and cuts each row to `max_length` tokens.
    pub fn load(files: &DataFiles, tokenizer: &Tokenizer, max_length: usize) -> Result<Self> {
        let labeller = Labeller::new(tokenizer, None);
        let [plain, thinking] = [false, true].map(|has_reasoning| labeller.training_template(has_reasoning));
        let has_reasoning = if plain.is_some() || thinking.is_some() { has_reasoning(files, &labeller)? } else { None };
        let template = has_reasoning.and_then(|has_reasoning| if has_reasoning { thinking } else { plain });
        let mut dataset = Self::load_with_template(files, tokenizer, template.as_ref(), max_length)?;
        if template.is_some() {
            dataset.report.think_block_removed = has_reasoning == Some(false);
            dataset.report.thinking_turned_on = has_reasoning == Some(true);
            dataset.has_changed |= dataset.report.thinking_turned_on || !labeller.writes_empty_thoughts();
        }
        Ok(dataset)
    }

    /// As [`load`](Self::load), with `template` (or else the model's own) exactly as it is. Evaluation data takes the
    /// template of the training data.
    pub fn load_with_template(
        files: &DataFiles,
        tokenizer: &Tokenizer,
        template: Option<&ChatTemplate>,
        max_length: usize,
    ) -> Result<Self> {
        let labeller = Labeller::new(tokenizer, template);
        let template = template.or(tokenizer.template().ok()).cloned();
        let has_changed = tokenizer.is_amended || files.paths().len() > 1;
        let mut dataset = Self { examples: Vec::new(), report: Report::default(), template, has_changed };
        files.paths().iter().try_for_each(|path| dataset.add_file(files, path, tokenizer, &labeller, max_length))?;
        Ok(dataset)
    }

    fn add_file(
        &mut self,
        files: &DataFiles,
        path: &Path,
        tokenizer: &Tokenizer,
        labeller: &Labeller,
        max_length: usize,
    ) -> Result<()> {
        let before = self.report.clone();
        let label = |record: &Record| {
            let (row, mut ignored) = record.parse(path)?;
            ignored.extend(unwritten(&row, labeller).map(String::from));
            let labelled = labeller.label(&row).map_err(|cause| record.position.error(path, cause.to_string()))?;
            Ok((labelled, ignored))
        };
        match files.plain_text(path)? {
            Some(text) if text.trim().is_empty() => {}
            Some(text) => {
                let rows = plain_text::rows(&text, tokenizer, max_length)?;
                if rows.is_empty() {
                    return Err(Error::file(path, "the text is too short: a row needs at least two tokens"));
                }
                rows.into_iter()
                    .for_each(|example| self.push([Labelled { example, ..Labelled::default() }], max_length));
            }
            None => files.map_rows(path, label, |(rows, ignored)| self.add_row(rows, &ignored, max_length))?,
        }
        self.refuse_empty_file(path, &before, max_length)
    }

    /// Refuses the file that was added last if it gave no row. The report was `before` until then.
    pub(super) fn refuse_empty_file(&self, path: &Path, before: &Report, max_length: usize) -> Result<()> {
        let problem = match self.report {
            Report { rows, .. } if rows > before.rows => return Ok(()),
            Report { rows_cut_before_reply: cut, longest_row, .. } if cut > before.rows_cut_before_reply => format!(
                "no token is labelled: every row is cut before its first reply. Raise {} from {max_length}; \
                 the longest row has {longest_row} tokens",
                Setting("max_length")
            ),
            Report { rows_without_reply, .. } if rows_without_reply > before.rows_without_reply => {
                "no token is labelled: no row has an assistant turn or any text to learn".into()
            }
            _ => "has no rows".into(),
        };
        Err(Error::file(path, problem))
    }

    /// Adds what one row of a file has become.
    fn add_row(&mut self, rows: Vec<Labelled>, ignored: &BTreeSet<String>, max_length: usize) {
        self.list_ignored(ignored);
        self.report.conversations_split += usize::from(rows.len() > 1);
        rows.into_iter().for_each(|row| self.push([row], max_length));
    }

    pub(super) fn list_ignored(&mut self, ignored: &BTreeSet<String>) {
        let new = Vec::from_iter(ignored.difference(&self.report.ignored_columns).cloned());
        let free = MAX_LISTED_COLUMNS - self.report.ignored_columns.len();
        self.report.ignored_columns.extend(new.into_iter().take(free));
    }

    /// Adds a row, or drops it whole. It is one sequence, or the two of a pair.
    pub(super) fn push<const COUNT: usize>(&mut self, row: [Labelled; COUNT], max_length: usize) {
        self.has_changed |= row.iter().any(|sequence| sequence.has_changed);
        let report = &mut self.report;
        let length = row.iter().map(|sequence| sequence.example.tokens.len()).max().unwrap_or(0);
        report.longest_row = report.longest_row.max(length);
        let firsts = row.each_ref().map(|sequence| sequence.example.labelled.iter().position(|&labelled| labelled));
        if firsts.contains(&None) {
            report.rows_without_reply += 1;
        } else if firsts.iter().any(|&first| first >= Some(max_length)) {
            report.rows_cut_before_reply += 1;
        } else {
            report.rows += 1;
            report.rows_cut += usize::from(length > max_length);
            report.system_left_out += usize::from(row.iter().any(|sequence| sequence.system_left_out));
            for Labelled { mut example, reasoning_left_out, .. } in row {
                example.tokens.truncate(max_length);
                example.tokens.shrink_to_fit();
                example.labelled.truncate(max_length);
                example.labelled.shrink_to_fit();
                report.tokens += example.tokens.len();
                report.labelled_tokens += example.labelled_tokens();
                report.reasoning_left_out += reasoning_left_out;
                self.examples.push(example);
            }
        }
    }
}

/// The members that only a template would write, of a prompt and completion that are joined as plain text.
fn unwritten(row: &Row, labeller: &Labeller) -> impl Iterator<Item = &'static str> {
    let (has_system, has_tools) = match row {
        Row::Completion { chat, .. } if labeller.chat_of(row).is_none() => {
            (chat.conversation.messages[0].role == Role::System, !chat.conversation.tools.is_empty())
        }
        _ => (false, false),
    };
    has_system.then_some("system").into_iter().chain(has_tools.then_some("tools"))
}

/// Whether any conversation has reasoning; `None` if no row is a conversation.
fn has_reasoning(files: &DataFiles, labeller: &Labeller) -> Result<Option<bool>> {
    let mut found = None;
    for path in files.paths() {
        let of_row = |record: &Record| {
            let (row, _) = record.parse(path)?;
            Ok(labeller.chat_of(&row).map(|chat| chat.replies().any(|reply| reply.reasoning().is_some())))
        };
        files.map_rows(path, of_row, |of_row| found = found.max(of_row))?;
    }
    Ok(found)
}
