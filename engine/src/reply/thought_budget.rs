//! Ends a reply's thoughts once they have had their share of tokens, so that the model goes on to its answer.

use super::{Parser, Shape};

#[derive(Clone)]
pub(crate) struct ThoughtBudget {
    /// Follows the reply, to tell whether it is in its thoughts.
    parser: Parser,
    /// The bytes that the parser has yet to get, because their last character is incomplete.
    unread: Vec<u8>,
    tokens_left: usize,
    /// The tokens that end thoughts, and how many of them have been written.
    closing: Vec<u32>,
    written: usize,
}

impl ThoughtBudget {
    pub fn new(shape: &Shape, tokens: usize, closing: Vec<u32>) -> Self {
        Self { parser: Parser::new(shape), unread: Vec::new(), tokens_left: tokens, closing, written: 0 }
    }

    /// The token that must come next, if the thoughts are being ended.
    pub fn forced(&self) -> Option<u32> {
        let is_spent = self.tokens_left == 0 && self.unread.is_empty() && self.parser.can_end_thoughts();
        self.closing.get(self.written).copied().filter(|_| is_spent || self.written > 0)
    }

    /// Moves on by a token with these `bytes`.
    pub fn push(&mut self, bytes: &[u8]) {
        if self.forced().is_some() {
            // A model that starts to think again is stopped again.
            self.written = (self.written + 1) % self.closing.len();
        } else if self.parser.can_end_thoughts() {
            self.tokens_left = self.tokens_left.saturating_sub(1);
        }
        self.unread.extend(bytes);
        if !str::from_utf8(&self.unread).is_err_and(|fault| fault.error_len().is_none()) {
            self.parser.push(&String::from_utf8_lossy(&self.unread));
            self.unread.clear();
        }
    }
}
