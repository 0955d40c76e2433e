//! RoPE and the write to the cache, in one launch.

use super::{KvCache, check_heads, check_indices};
use crate::checker::Checker;
use crate::ops::rope::NormedRope;
use crate::params::kv_cache::RopeAndWriteParams;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{Result, Tensor};

/// What happens to a layer's queries, keys and values between their product and attention.
#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    /// The rotation of the queries and the keys. Its `query_heads` is ignored.
    pub rope: NormedRope<'a>,
    /// The weight of an RMSNorm of each head of the values, and what is added to it.
    pub value_norm: Option<(&'a Tensor, f32)>,
}

impl KvCache {
    /// Rotates the queries into `out`, which may be the same view, and [writes](Self::write) the rotated keys and the
    /// values. The bits are those of the separate ops.
    #[doc(hidden)]
    pub fn write_rotated(&self, rotation: Rotation, inputs: [&Tensor; 3], slots: &Tensor, out: &Tensor) -> Result<()> {
        let (Rotation { rope, value_norm }, check) = (rotation, Checker(WriteRotated::NAME));
        check.rank::<2>("table", rope.table)?;
        let no_angles = rope.table.narrow(1, 0, 0)?;
        // Each part counts all of its heads as queries.
        let part = |name, heads: &Tensor, norm: Option<_>| -> Result<_> {
            Ok(NormedRope {
                query_heads: check.rank::<3>(name, heads)?[1],
                norms: norm.map(|weight| (weight, weight)),
                ..rope
            })
        };
        let ((query_norm, key_norm), (weight, offset)) = (rope.norms.unzip(), value_norm.unzip());
        let of_values =
            NormedRope { table: &no_angles, norm_offset: offset.unwrap_or(0.0), ..part("values", inputs[2], weight)? };
        let parts = [part("queries", inputs[0], query_norm)?, part("keys", inputs[1], key_norm)?, of_values];
        let op = WriteRotated { cache: self, parts, inputs, slots, out };
        if self.device().gpu().is_some() { self.device().run(&op) } else { op.run_apart() }
    }
}

struct WriteRotated<'a> {
    cache: &'a KvCache,
    parts: [NormedRope<'a>; 3],
    inputs: [&'a Tensor; 3],
    slots: &'a Tensor,
    out: &'a Tensor,
}

impl WriteRotated<'_> {
    fn run_apart(&self) -> Result<()> {
        let check = Checker(Self::NAME);
        check.operands(self.cache.device(), &self.operands())?;
        self.check(check)?;
        let turned = |part: usize| {
            let input = self.inputs[part];
            let out = Tensor::empty(input.device(), input.dtype(), input.shape())?;
            self.parts[part].forward(input, &out).map(|()| out)
        };
        let values = if self.parts[2].norms.is_some() { turned(2)? } else { self.inputs[2].clone() };
        self.cache.write(&turned(1)?, &values, self.slots)?;
        self.parts[0].forward(self.inputs[0], self.out)
    }
}

impl Op for WriteRotated<'_> {
    const NAME: &'static str = "rope_and_cache_write";

    fn operands(&self) -> Operands<'_> {
        let [queries, keys, values] = self.inputs;
        let operands = self.parts[2].adding_to(self.parts[1].adding_to(self.parts[0].adding_to(Operands::default())));
        let operands = operands.reads_or_is("queries", queries, self.out).reads("keys", keys).reads("values", values);
        let operands = operands.reads("slots", self.slots).writes("out", self.out);
        self.cache.tensors().fold(operands, |all, tensor| all.writes("the cache", tensor))
    }

    fn check(&self, check: Checker) -> Result<()> {
        let ([queries, keys, values], KvCache { heads, head, .. }) = (self.inputs, self.cache);
        let [tokens, query_heads, _] = check.rank("queries", queries)?;
        check_heads(check, "queries", queries, [tokens, query_heads, *head])?;
        self.parts[0].check(check, "out", self.out, Some(queries))?;
        for (name, input, rope) in [("keys", keys, self.parts[1]), ("values", values, self.parts[2])] {
            check.is(name, input, queries.dtype(), &[tokens, *heads, *head])?;
            rope.check(check, name, input, None)?;
        }
        check_indices(check, "slots", self.slots, tokens)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let kernel = plan.kernel_for(Self::NAME, self.out.dtype())?;
        let outs = [self.out, self.inputs[1], self.inputs[2]];
        let parts = [0, 1, 2].map(|part| self.parts[part].params(kernel, self.inputs[part], outs[part]).0);
        let blocks = parts.iter().map(|part| part.query_blocks as usize).max().unwrap_or(0);
        plan.moves(self.inputs.into_iter().chain([self.out]));
        plan.moves_bytes(self.cache.bytes_of_tokens(self.slots.len()));
        plan.launch(
            kernel,
            [blocks, 3, 1],
            RopeAndWriteParams { cache: self.cache.view(), parts, slots: self.slots.pointer() },
        )
    }

    fn cpu(&self, _: &Host) -> Result<()> {
        unreachable!("the CPU runs the ops apart")
    }
}
