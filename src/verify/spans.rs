//! Spans and states for the recurrent ops' cases.

use super::Check;
use crate::ops::spans::Span;
use crate::random::Random;
use crate::{DType, Result, Tensor};

/// A long span, with `short` short ones around it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SpanMix {
    pub longest: usize,
    pub short: usize,
}

impl SpanMix {
    /// The spans as a server has them, and the same tokens as whole sequences. The states' rows run backwards, and leave
    /// the first unused.
    pub fn draw(self, random: &mut Random) -> (Vec<Span>, Vec<Span>) {
        let span = |tokens, resumes, kept| Span { tokens, state: Some(0), resumes, kept };
        // These are a decoding step, draft tokens after one kept token and after none, a new sequence of only draft
        // tokens, and a span without a state.
        let kinds = [
            span(1, true, 1),
            span(3, true, 1),
            span(2, true, 0),
            span(2, false, 0),
            Span::whole(2),
            span(0, false, 0),
            span(5, false, 5),
        ];
        let mut spans: Vec<_> = kinds.into_iter().cycle().take(self.short).collect();
        let draft_tokens = random.range(0..4).min(self.longest);
        spans.insert(self.short / 2, span(self.longest, self.short % 2 == 1, self.longest - draft_tokens));
        for (index, span) in spans.iter_mut().rev().enumerate() {
            span.state = span.state.map(|_| index + 1);
        }
        let whole = spans.iter().map(|span| Span::whole(span.tokens)).collect();
        (spans, whole)
    }
}

impl Check<'_> {
    /// Random states for drawn spans. Where a span does not resume, the tensor has NaNs and the values are zeros.
    pub fn states(&mut self, spans: &[Span], row: [usize; 2], deviation: f64) -> Result<(Tensor, Vec<f64>)> {
        let (states, mut values) = self.normal(DType::F32, &[spans.len() + 1, row[0], row[1]], deviation)?;
        let (stale, size) = (self.poisoned(DType::F32, &row)?, row[0] * row[1]);
        for fresh in spans.iter().filter(|span| !span.resumes).filter_map(|span| span.state) {
            states.select(0, fresh)?.copy_from(&stale)?;
            values[fresh * size..][..size].fill(0.0);
        }
        Ok((states, values))
    }
}
