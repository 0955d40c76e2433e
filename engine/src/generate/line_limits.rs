//! Ends a reply by its lines, which is how editors keep a completion of code short.

use std::time::Duration;

/// What the lines of a reply must keep to. The default is no limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct LineLimits {
    min_indent: usize,
    max_time: Option<Duration>,
    /// The spaces and tabs since the last line break, until something else follows.
    indent: Option<usize>,
}

impl LineLimits {
    /// The reply ends at a new line with fewer than `min_indent` spaces and tabs, or at a line break after `max_time`.
    pub fn new(min_indent: usize, max_time: Option<Duration>) -> Self {
        Self { min_indent, max_time, indent: None }
    }

    /// Whether the reply ends with its next `text`, which then loses the line that is indented too little.
    pub(super) fn end_at(&mut self, text: &mut String, elapsed: Duration) -> bool {
        for (at, character) in text.char_indices() {
            self.indent = match (self.indent, character) {
                (Some(indent), ' ' | '\t') => Some(indent + 1),
                (Some(indent), _) if indent < self.min_indent => {
                    text.truncate(at);
                    return true;
                }
                _ => (character == '\n').then_some(0),
            };
        }
        self.max_time.is_some_and(|most| elapsed > most) && text.contains('\n')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(mut limits: LineLimits, pieces: &[&str]) -> String {
        let mut reply = String::new();
        for (seconds, &piece) in (0..).zip(pieces) {
            let mut text = piece.into();
            let ends = limits.end_at(&mut text, Duration::from_secs(seconds));
            reply += &text;
            if ends {
                break;
            }
        }
        reply
    }

    #[test]
    fn a_reply_ends_at_a_shallow_or_a_late_line() {
        let pieces = ["a\n ", "\tb", "c", "\n", " d\n", "e"];
        assert_eq!(reply(LineLimits::default(), &pieces), pieces.concat());
        assert_eq!(reply(LineLimits::new(2, None), &pieces), "a\n \tbc\n ");
        assert_eq!(reply(LineLimits::new(0, Some(Duration::from_millis(500))), &pieces), "a\n \tbc\n");
    }
}
