//! Attention for a few queries of each sequence, over a paged cache.

mod cpu;
mod plan;

use super::kv_cache::{KvCache, MAX_TOKENS, PAGE_TOKENS, check_heads, check_indices};
use crate::checker::{Checker, ensure};
use crate::dispatch::tunables::DECODE_ATTENTION;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

pub const VARIANTS: &[&str] = DECODE_ATTENTION.variants;

const MAX_HEADS: usize = 1 << 16;
/// Kernels count a sequence's rows, which are its queries times their heads, in 31 bits.
const MAX_QUERIES: usize = 1 << 14;

/// `out = softmax(cap(scale * q . K)) V` for each query, over the tokens that its sequence has in the cache.
///
/// A sequence's queries are its last tokens, and each sees those up to its own. A page, a start or a length on the
/// device that is out of range is clamped to the last valid one.
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct DecodeAttention<'a> {
    /// `[tokens, heads, head]` of any float type. Each run of `heads / kv_heads` shares a head of the cache.
    pub queries: &'a Tensor,
    /// It must already hold the queries' own tokens.
    pub cache: &'a KvCache,
    /// `[sequences, pages]` of u32. Only the pages of tokens that a query sees are looked up.
    pub page_tables: &'a Tensor,
    /// `[sequences + 1]` of u32: where each sequence's queries start, from 0, and the last one's end.
    pub query_starts: &'a Tensor,
    /// `[sequences]` of u32: each one's tokens in the cache.
    pub lengths: &'a Tensor,
    /// A bound on one sequence's queries. The output of any beyond it is unspecified.
    pub most_queries: usize,
    /// A bound on the lengths.
    pub longest: usize,
    /// Multiplies each dot product.
    pub scale: f32,
    /// A query sees only this many tokens, of which its own is the last.
    pub window: Option<usize>,
    /// Turns each scaled score into `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
}

impl DecodeAttention<'_> {
    /// Queues the attention. `out` has the queries' shape, and any float type.
    pub fn run(self, out: &Tensor) -> Result<()> {
        out.device().run(&Attend { args: self, out })
    }

    /// One past the last position that a query can have.
    fn length_limit(&self) -> usize {
        self.longest.min(self.page_tables.shape()[1].saturating_mul(PAGE_TOKENS))
    }

    /// The most tokens that a query sees.
    fn span(&self) -> usize {
        self.length_limit().min(self.window.unwrap_or(usize::MAX))
    }

    fn group(&self) -> usize {
        self.queries.shape()[1] / self.cache.heads
    }
}

struct Attend<'a> {
    args: DecodeAttention<'a>,
    out: &'a Tensor,
}

impl Op for Attend<'_> {
    const NAME: &'static str = DECODE_ATTENTION.op;

    fn operands(&self) -> Operands<'_> {
        let DecodeAttention { queries, cache, page_tables, query_starts, lengths, .. } = self.args;
        let inputs = cache.as_input().reads("queries", queries).reads("page_tables", page_tables);
        inputs.reads("query_starts", query_starts).reads("lengths", lengths).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let DecodeAttention { queries, cache, page_tables, longest, scale, .. } = self.args;
        let ([tokens, heads, _], kv_heads) = (check.rank("queries", queries)?, cache.heads);
        check_heads(check, "queries", queries, [tokens, heads, cache.head])?;
        check_heads(check, "out", self.out, [tokens, heads, cache.head])?;
        ensure!(
            check,
            heads.is_multiple_of(kv_heads),
            "{heads} query heads cannot share the cache's {kv_heads} evenly"
        );
        check.at_most("the number of heads", heads, MAX_HEADS)?;
        check.at_most("the number of queries", tokens, MAX_TOKENS)?;
        check.at_most("most_queries", self.args.most_queries, MAX_QUERIES)?;
        let [sequences, _] = check.rank("page_tables", page_tables)?;
        check_indices(check, "query_starts", self.args.query_starts, sequences + 1)?;
        check_indices(check, "lengths", self.args.lengths, sequences)?;
        check.dtype("page_tables", page_tables, &[DType::U32])?;
        check.dense_rows("page_tables", page_tables)?;
        ensure!(check, queries.is_empty() || !page_tables.is_empty(), "there are queries, but page_tables is empty");
        ensure!(check, queries.is_empty() || longest > 0, "longest must count the query's own token, but is 0");
        check.at_most("longest", self.args.length_limit(), MAX_TOKENS)?;
        ensure!(check, scale.is_finite(), "scale must be finite, but is {scale}");
        ensure!(check, self.args.window != Some(0), "window must count the query's own token, but is 0");
        if let Some(cap) = self.args.soft_cap {
            ensure!(check, cap.is_normal() && cap > 0.0, "soft_cap must be positive and finite, but is {cap}");
        }
        Ok(())
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        if self.out.is_empty() { Ok(()) } else { plan::plan(&self.args, self.out, plan) }
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        if !self.out.is_empty() {
            cpu::attend(host, &self.args, self.out);
        }
        Ok(())
    }
}
