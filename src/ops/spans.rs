//! Packed sequences as the recurrent ops see them: where each lies, and which state it starts from and leaves.

use std::collections::HashSet;
use std::ops::Range;

use crate::checker::{Checker, ensure};
use crate::params::recurrent::{CHUNK_TOKENS, Run, TokenChunk, TokenRows};
use crate::runtime::rowwise::MAX_ROWS;
use crate::{DType, Device, Result, Tensor};

/// Draft tokens are computed one after another, so their number is limited.
const MAX_DRAFT_TOKENS: usize = 256;
/// Below this, stepping through the tokens is less work than a chunk that is mostly padding.
const FEWEST_CHUNKED: usize = 16;

/// The tokens that one sequence has in a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// How many there are.
    pub tokens: usize,
    /// Its row of the state tensors, which no other span may have. Training has none.
    pub state: Option<usize>,
    /// Whether it starts from that row, and not from zeros.
    pub resumes: bool,
    /// The row gets the state after this many of the tokens. The later ones, at most 256, are draft tokens. This is
    /// ignored if the span has no row.
    pub kept: usize,
}

impl Span {
    /// A whole sequence, of which no state is kept.
    pub fn whole(tokens: usize) -> Self {
        Self { tokens, state: None, resumes: false, kept: tokens }
    }
}

/// Spans that lie one after another along the token axis. Make it once for all layers.
#[derive(Clone)]
pub struct Spans {
    tokens: usize,
    /// The rows that a state tensor needs.
    states: usize,
    /// A run for each span.
    pub(super) whole: Runs,
    /// The same tokens in two parts: those for the delta rule's chunks, and those that it steps through afterwards.
    pub(super) chunked: Runs,
    pub(super) stepped: Runs,
    on_device: Tensor,
}

/// Runs and their chunks, and the word of the device's table at which each list starts.
#[derive(Clone, Default)]
pub(super) struct Runs {
    pub runs: Vec<Run>,
    pub chunks: Vec<TokenChunk>,
    starts: [usize; 2],
}

impl Spans {
    /// Checks the spans, and puts their tables on the device.
    pub fn new(device: &Device, spans: &[Span]) -> Result<Self> {
        Self::with_indices(device, spans, &[]).map(|(spans, _)| spans)
    }

    /// The same, in one upload with a pass's other indices, which come back as a vector on the device.
    pub fn with_indices(device: &Device, spans: &[Span], indices: &[u32]) -> Result<(Self, Tensor)> {
        let check = Checker("spans");
        check.at_most("the number of spans", spans.len(), MAX_ROWS)?;
        let [mut whole, mut chunked, mut stepped]: [Runs; 3] = Default::default();
        let (mut first, mut rows) = (0usize, HashSet::new());
        for (index, &Span { tokens, state, resumes, kept }) in spans.iter().enumerate() {
            check.at_most("the number of tokens", first.saturating_add(tokens), MAX_ROWS)?;
            let kept = if let Some(row) = state {
                check.at_most("a state's row", row, MAX_ROWS)?;
                ensure!(check, rows.insert(row), "two spans have state {row}");
                ensure!(check, kept <= tokens, "span {index} keeps {kept} tokens, but has {tokens}");
                check.at_most("the number of tokens that are not kept", tokens - kept, MAX_DRAFT_TOKENS)?;
                kept
            } else {
                ensure!(check, !resumes, "span {index} resumes, but has no state");
                tokens
            };
            let [start, tokens, kept] = [first, tokens, kept].map(|count| count as i32);
            let row = state.map_or(-1, |row| row as i32);
            let run = Run { first: start, tokens, state: row, kept, resumes: resumes.into(), first_chunk: 0 };
            whole.push(run);
            if state.is_some() && (kept as usize) < FEWEST_CHUNKED {
                stepped.push(run);
            } else {
                chunked.push(Run { tokens: kept, ..run });
                if kept < tokens {
                    stepped.push(Run { first: start + kept, tokens: tokens - kept, kept: 0, resumes: 1, ..run });
                }
            }
            first += tokens as usize;
        }
        let mut words = Vec::new();
        [&mut whole, &mut chunked, &mut stepped].into_iter().for_each(|runs| runs.append_to(&mut words));
        let (states, own) = (rows.iter().max().map_or(0, |row| row + 1), words.len());
        words.extend(indices);
        let all = Tensor::from_slice(device, &[words.len()], &words)?;
        let spans = Self { tokens: first, states, whole, chunked, stepped, on_device: all.narrow(0, 0, own)? };
        Ok((spans, all.narrow(0, own, indices.len())?))
    }

    pub(super) fn on_device(&self) -> &Tensor {
        &self.on_device
    }

    /// The device addresses of `runs`, which is one of this value's three lists, and of its chunks.
    pub(super) fn tables(&self, runs: &Runs) -> (*const Run, *const TokenChunk) {
        let [runs, chunks] = runs.starts.map(|word| self.on_device.pointer::<u32>().wrapping_add(word).cast_const());
        (runs.cast(), chunks.cast())
    }

    pub(super) fn check_tokens(&self, check: Checker, name: &str, tokens: usize) -> Result<()> {
        ensure!(check, tokens == self.tokens, "{name} has {tokens} tokens, but the spans have {}", self.tokens);
        Ok(())
    }

    /// Sees to it that each span's state is a row of `states`, with this shape.
    pub(super) fn check_states(
        &self,
        check: Checker,
        name: &str,
        states: Option<&Tensor>,
        row: [usize; 2],
    ) -> Result<()> {
        let Some(states) = states else {
            ensure!(check, self.states == 0, "a span has a state, but there is no {name}");
            return Ok(());
        };
        let [rows, _, _] = check.rank(name, states)?;
        check.chunked_as(name, states, DType::F32, [rows, row[0], row[1]])?;
        check.contiguous(name, states)?;
        ensure!(check, self.states <= rows, "a span has state {}, but {name} has {rows} rows", self.states - 1);
        Ok(())
    }

    pub(super) fn check_stateless(&self, check: Checker) -> Result<()> {
        ensure!(check, self.states == 0, "a span has a state, but only whole sequences have a backward pass");
        Ok(())
    }
}

impl Runs {
    /// Even an empty run has a chunk, which writes its state.
    fn push(&mut self, run: Run) {
        let (index, first_chunk) = (self.runs.len() as i32, self.chunks.len() as i32);
        for done in (0..run.tokens.max(i32::from(run.state >= 0))).step_by(CHUNK_TOKENS as usize) {
            let tokens = (run.tokens - done).min(CHUNK_TOKENS as i32);
            self.chunks.push(TokenChunk { first: run.first + done, tokens, run: index });
        }
        self.runs.push(Run { first_chunk, ..run });
    }

    fn append_to(&mut self, words: &mut Vec<u32>) {
        let of_run = |run: &Run| [run.first, run.tokens, run.state, run.kept, run.resumes, run.first_chunk];
        self.starts[0] = words.len();
        words.extend(self.runs.iter().flat_map(of_run).map(i32::cast_unsigned));
        self.starts[1] = words.len();
        words.extend(
            self.chunks.iter().flat_map(|chunk| [chunk.first, chunk.tokens, chunk.run]).map(i32::cast_unsigned),
        );
    }
}

impl Run {
    pub(super) fn range(&self) -> Range<usize> {
        self.first as usize..(self.first + self.tokens) as usize
    }

    pub(super) fn row(&self) -> Option<usize> {
        self.state.try_into().ok()
    }

    /// The row that it starts from.
    pub(super) fn resumed_row(&self) -> Option<usize> {
        self.row().filter(|_| self.resumes != 0)
    }
}

impl TokenRows {
    pub(super) fn of<'a>(tensor: impl Into<Option<&'a Tensor>>) -> Self {
        let tensor = tensor.into();
        Self { start: Tensor::pointer_or_null(tensor), stride: tensor.map_or(0, |tensor| tensor.step(0)) }
    }
}
