//! Tokenises a long text a window at a time, since the tokenizer takes well over 100 times its input in memory.
//!
//! A token depends only on the text near it. So windows overlap, and one takes over from the last at a run of tokens on
//! which both agree.

use super::Tokenizer;
use crate::{Error, Result, cancel};

const WINDOW_BYTES: usize = 128 << 10;
/// The distance from that run to either window's edge.
const MARGIN_BYTES: usize = 4 << 10;
const AGREEING_TOKENS: usize = 8;
/// In a long run of one character, only some starts of the next window give the same tokens.
const STARTS_TRIED: usize = 8;

/// A text's tokens, unless there are too many.
#[derive(Debug, PartialEq, Eq)]
pub enum Encoded {
    /// All of them.
    Whole(Vec<u32>),
    /// About how many it has. Only its start was tokenised.
    TooLong(usize),
}

/// A token, and the bytes of the whole text that it stands for.
#[derive(Clone, Copy, PartialEq)]
struct Placed {
    id: u32,
    start: usize,
    end: usize,
}

impl Tokenizer {
    /// The ids of [`encode`](Self::encode) or, without `is_plain`, of [`encode_rendered`](Self::encode_rendered), in
    /// little memory. It may give up once there are more than `limit`.
    pub fn encode_within(&self, text: &str, is_plain: bool, limit: usize) -> Result<Encoded> {
        if text.len() <= WINDOW_BYTES {
            return if is_plain { self.encode(text) } else { self.encode_rendered(text) }.map(Encoded::Whole);
        }
        let [mut ids, closing] = if is_plain && !self.is_opened(text) { self.frame()? } else { Default::default() };
        let (mut window, mut end) = self.window(text, 0)?;
        while end < text.len() {
            cancel::check()?;
            let handover = window.partition_point(|token| token.start < end - MARGIN_BYTES).saturating_sub(1);
            if ids.len() + handover > limit {
                return Ok(Encoded::TooLong(((ids.len() + handover) as f64 * text.len() as f64 / end as f64) as usize));
            }
            ids.extend(window[..handover].iter().map(|token| token.id));
            (window, end) = self.next_window(text, &window, handover)?;
        }
        ids.extend(window.iter().map(|token| token.id).chain(closing));
        Ok(Encoded::Whole(ids))
    }

    /// The tokens of a later window, from the one that `last` has at `handover`, and where that window ends.
    fn next_window(&self, text: &str, last: &[Placed], handover: usize) -> Result<(Vec<Placed>, usize)> {
        let failed =
            || Error::Tokenizer(format!("the text has a run of over {} KiB that it cannot split", WINDOW_BYTES >> 11));
        let run = last.get(handover..).filter(|run| !run.is_empty()).ok_or_else(failed)?;
        let run = &run[..run.len().min(AGREEING_TOKENS)];
        let starts =
            last[..handover].iter().rev().map(|token| token.end).filter(|end| end + MARGIN_BYTES <= run[0].start);
        // The tokens of one character's bytes have the same place, and may have the same id.
        let twins = last[..handover].iter().rev().take_while(|token| token.start == run[0].start).count();
        for start in starts.take(STARTS_TRIED) {
            let (mut window, end) = self.window(text, start)?;
            let at = window.partition_point(|token| token.start < run[0].start) + twins;
            if window.get(at..).is_some_and(|rest| rest.starts_with(run)) {
                return Ok((window.split_off(at), end));
            }
        }
        Err(failed())
    }

    fn window(&self, text: &str, start: usize) -> Result<(Vec<Placed>, usize)> {
        let (start, end) = (text.floor_char_boundary(start), text.floor_char_boundary(start + WINDOW_BYTES));
        let encoding = self.encode_with_offsets(&text[start..end], false)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok((tokens.map(|(&id, (from, to))| Placed { id, start: start + from, end: start + to }).collect(), end))
    }

    /// The tokens that go before and after plain text.
    pub(crate) fn frame(&self) -> Result<[Vec<u32>; 2]> {
        let encoding = self.encode_with_offsets("a", true)?;
        let (ids, is_added) = (encoding.get_ids(), encoding.get_special_tokens_mask());
        let before = is_added.iter().take_while(|&&added| added == 1).count();
        let after = is_added[before..].iter().rev().take_while(|&&added| added == 1).count();
        Ok([ids[..before].into(), ids[ids.len() - after..].into()])
    }
}
