//! One tokenised row.

use crate::Result;
use crate::text::Tokenizer;

/// A sequence to train on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Example {
    /// The token ids.
    pub tokens: Vec<u32>,
    /// For each token, whether the model learns to predict it from those before. The first never is.
    pub labelled: Vec<bool>,
}

impl Example {
    /// With every token labelled but the first.
    pub(crate) fn labelled_throughout(tokens: Vec<u32>) -> Self {
        Self { labelled: (0..tokens.len()).map(|index| index > 0).collect(), tokens }
    }

    /// How many tokens are labelled.
    pub fn labelled_tokens(&self) -> usize {
        self.labelled.iter().filter(|&&labelled| labelled).count()
    }

    /// For each position, the token that its logits should predict, if that one is labelled.
    pub fn targets(&self) -> impl Iterator<Item = Option<u32>> {
        (1..=self.tokens.len()).map(|next| self.tokens.get(next).copied().filter(|_| self.labelled[next]))
    }

    /// Its text, with each labelled stretch between `open` and `close`.
    ///
    /// Control characters are escaped, so it is safe to print. A line feed shows as `\n`, and also ends the line.
    pub fn preview(&self, tokenizer: &Tokenizer, open: &str, close: &str) -> Result<String> {
        let mut preview = String::new();
        let mut start = 0;
        for run in self.labelled.chunk_by(|a, b| a == b) {
            let (open, close) = if run[0] { (open, close) } else { ("", "") };
            let mut stream = tokenizer.stream(&self.tokens[..start]);
            let pieces = self.tokens[start..start + run.len()].iter().map(|&id| stream.push(id));
            let text = pieces.collect::<Result<String>>()? + &stream.finish()?;
            preview += open;
            for character in text.chars() {
                match character {
                    '\n' => preview += "\\n\n",
                    // The last two ranges reorder the text around them.
                    '\0'..='\u{1f}' | '\u{7f}'..='\u{9f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                        preview.extend(character.escape_default());
                    }
                    _ => preview.push(character),
                }
            }
            preview += close;
            start += run.len();
        }
        Ok(preview)
    }
}
