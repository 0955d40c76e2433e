//! Attention for single queries over a paged cache.

pub mod cases;
mod cpu;
mod reference;

use super::check::{Checker, Operands, ensure};
use super::kv_cache::{KvCache, MAX_TOKENS, PAGE_TOKENS, check_heads, check_indices, heads_view};
use super::{Host, Op, Plan};
use crate::params::kv_cache::{DecodeAttentionParams, DecodeCombineParams, SplitResults};
use crate::{DType, Result, Tensor};

/// The keys are split until there are this many blocks for each compute unit.
const BLOCKS_PER_COMPUTE_UNIT: usize = 8;
const MAX_HEADS: usize = 1 << 16;

/// `out = softmax(cap(scale * q . K)) V` for each query, over the tokens that its sequence has in the cache.
///
/// An index on the device that lies past its end counts as the last: a page, a sequence or a position.
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct DecodeAttention<'a> {
    /// `[tokens, heads, head]` of any float type. Each run of `heads / kv_heads` shares a head of the cache.
    pub queries: &'a Tensor,
    /// It must already hold the queries' own tokens.
    pub cache: &'a KvCache,
    /// `[sequences, pages]` of u32. Only the pages of tokens that a query sees are looked up.
    pub page_tables: &'a Tensor,
    /// `[tokens]` of u32: each query's row of `page_tables`.
    pub sequences: &'a Tensor,
    /// `[tokens]` of u32: a query sees its sequence's tokens `0..=position`.
    pub positions: &'a Tensor,
    /// A bound on every `position + 1`, which sizes the grid.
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
    const NAME: &'static str = "decode_attention";

    fn operands(&self) -> Operands<'_> {
        let DecodeAttention { queries, cache, page_tables, sequences, positions, .. } = self.args;
        let inputs = cache.as_input().reads("queries", queries).reads("page_tables", page_tables);
        inputs.reads("sequences", sequences).reads("positions", positions).writes("out", self.out)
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
        check_indices(check, "sequences", self.args.sequences, tokens)?;
        check_indices(check, "positions", self.args.positions, tokens)?;
        check.rank::<2>("page_tables", page_tables)?;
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
        if self.out.is_empty() {
            return Ok(());
        }
        let (args, cache) = (&self.args, self.args.cache);
        let (tokens, heads, group) = (self.out.shape()[0], self.out.shape()[1], args.group());
        let kernel = plan.kernel(&format!("decode_attention_x{}", group.next_power_of_two().clamp(2, 16)))?;
        let combine = plan.kernel("decode_attention_combine")?;
        let ([block_heads, step], [_, max_splits]) = (kernel.tile, combine.tile);

        let across = tokens * group.div_ceil(block_heads);
        let wanted = (BLOCKS_PER_COMPUTE_UNIT * plan.compute_units()).div_ceil(across * cache.heads);
        let tokens_per_split = args.span().div_ceil(wanted.clamp(1, max_splits)).next_multiple_of(step);
        let splits = args.span().div_ceil(tokens_per_split);
        let mut scratch = |width| match splits {
            1 => Ok(std::ptr::null_mut()),
            _ => plan.scratch(DType::F32, &[tokens, heads, splits, width]).map(|tensor| tensor.pointer()),
        };
        let results = SplitResults { sums: scratch(cache.head)?, statistics: scratch(2)?, splits: splits as i32 };

        let out = heads_view(self.out);
        let params = DecodeAttentionParams {
            cache: cache.view(),
            queries: heads_view(args.queries),
            out,
            results,
            page_tables: args.page_tables.pointer(),
            sequences: args.sequences.pointer(),
            positions: args.positions.pointer(),
            table_stride: args.page_tables.strides()[0] as i64,
            last_sequence: u32::try_from(args.page_tables.shape()[0] - 1).unwrap_or(u32::MAX),
            last_position: args.length_limit() as u32 - 1,
            group: group as i32,
            window: args.span() as i32,
            tokens_per_split: tokens_per_split as i32,
            scale: args.scale,
            soft_cap: args.soft_cap.unwrap_or(0.0),
        };
        plan.launch(kernel, [across, cache.heads, splits], params)?;
        if splits > 1 {
            let params = DecodeCombineParams { results, out, heads: heads as i32, head: cache.head as i32 };
            plan.launch(combine, [tokens * heads, 1, 1], params)?;
        }
        Ok(())
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        if !self.out.is_empty() {
            cpu::attend(host, &self.args, self.out);
        }
        Ok(())
    }
}
