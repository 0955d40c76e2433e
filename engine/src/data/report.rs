//! What became of a dataset's rows.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use crate::Setting;

/// Counts that describe a loaded dataset. It displays as a few lines for the user.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Rows that are trained on.
    pub rows: usize,
    /// Their tokens.
    pub tokens: usize,
    /// Those of the tokens that are labelled.
    pub labelled_tokens: usize,
    /// Tokens in the longest row, before it was cut.
    pub longest_row: usize,
    /// Rows that were cut to the maximum length, and kept.
    pub rows_cut: usize,
    /// Rows that were dropped because the cut came before their first label.
    pub rows_cut_before_reply: usize,
    /// Rows that were dropped because they have nothing to learn: no assistant turn, or no text.
    pub rows_without_reply: usize,
    /// Replies whose reasoning the chat template does not write.
    pub reasoning_left_out: usize,
    /// Rows whose system prompt the chat template does not write.
    pub system_left_out: usize,
    /// Conversations that became several rows, because the chat template rewrites earlier turns.
    pub conversations_split: usize,
    /// Whether the template's empty think block was taken out, because no row has reasoning.
    pub think_block_removed: bool,
    /// Whether the template was changed to think by default and to write the thoughts, because rows have reasoning.
    pub thinking_turned_on: bool,
    /// The columns that hold something and were not read; a turn's members as `messages.name`. At most 32.
    pub ignored_columns: BTreeSet<String>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rows, tokens, labelled_tokens, longest_row, .. } = *self;
        let percent = 100.0 * labelled_tokens as f64 / tokens.max(1) as f64;
        let noun = if rows == 1 { "row" } else { "rows" };
        write!(f, "{rows} {noun}, {tokens} tokens, {labelled_tokens} labelled ({percent:.0}%), longest {longest_row}")?;
        let length = Setting("max_length");
        let notes = [
            (&*format!("rows cut to {length}"), self.rows_cut),
            (&*format!("rows dropped, as {length} cuts them before any reply"), self.rows_cut_before_reply),
            ("rows dropped, as they have no reply or text", self.rows_without_reply),
            ("replies whose reasoning the chat template leaves out", self.reasoning_left_out),
            ("rows whose system prompt the chat template leaves out", self.system_left_out),
            ("conversations split, as the chat template rewrites earlier turns", self.conversations_split),
        ];
        for (note, count) in notes.into_iter().filter(|&(_, count)| count > 0) {
            write!(f, "\n{note}: {count}")?;
        }
        if self.think_block_removed {
            write!(f, "\nno row has reasoning, so the chat template's empty think block is taken out")?;
        }
        if self.thinking_turned_on {
            write!(f, "\nrows have reasoning, so the chat template is changed to ask for thoughts and to write them")?;
        }
        if !self.ignored_columns.is_empty() {
            let names = Vec::from_iter(self.ignored_columns.iter().map(|name| name.escape_debug().to_string()));
            write!(f, "\nignored columns: {}", names.join(", "))?;
        }
        Ok(())
    }
}
