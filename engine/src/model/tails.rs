//! The tokens that must go through the layers which share earlier ones' keys and values.
//!
//! Those layers are the last, and write to no cache. So a token leaves no trace in them unless its logits are wanted, and
//! most of a prompt can stop before them.

use super::cache::Run;

/// The end of each run, from its first wanted token on.
pub struct Tails<'a> {
    /// Without the runs that have no wanted token.
    pub runs: Vec<Run<'a>>,
    /// Where their tokens are among those of the whole runs.
    pub rows: Vec<u32>,
    /// Where the wanted tokens are among theirs.
    pub wanted: Vec<u32>,
}

impl<'a> Tails<'a> {
    /// `wanted` counts the tokens of all runs in order. Gives none if no token could be left out.
    pub fn of(whole: &[Run<'a>], wanted: &[u32]) -> Option<Self> {
        let (mut runs, mut rows, mut start) = (Vec::new(), Vec::new(), 0);
        for run in whole {
            let own = start..start + run.tokens.len() as u32;
            if let Some(&first) = wanted.iter().filter(|&at| own.contains(at)).min() {
                let skipped = (first - start) as usize;
                runs.push(Run {
                    cached: run.cached + skipped,
                    tokens: &run.tokens[skipped..],
                    draft_tokens: 0,
                    ..*run
                });
                rows.extend(first..own.end);
            }
            start = own.end;
        }
        let wanted = wanted.iter().map(|at| rows.partition_point(|row| row < at) as u32).collect();
        (rows.len() < start as usize).then_some(Self { runs, rows, wanted })
    }
}
