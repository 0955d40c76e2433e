//! The gated delta rule: linear attention whose state decays, and is corrected towards each token's value.

mod cpu;
mod plan;
mod step;

use super::spans::Spans;
use crate::checker::{Checker, ensure};
use crate::params::recurrent::MAX_DELTA_HEAD;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};
pub use step::DeltaNetStep;

const HEAD_MULTIPLE: usize = 16;
const MAX_HEADS: usize = 4096;

/// The heads of a delta rule. Value head `h` uses key head `h / (value_heads / key_heads)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaHeads {
    /// The number of query heads, which is also the number of key heads.
    pub key_heads: usize,
    /// A multiple of `key_heads`.
    pub value_heads: usize,
    /// The size of a query and of a key: a multiple of 16, up to 128.
    pub key_dim: usize,
    /// The size of a value: the same.
    pub value_dim: usize,
}

impl DeltaHeads {
    /// How many elements a token's queries, keys and values have together.
    pub fn channels(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// How many elements a token's values have, which is also the width of its output.
    pub fn value_width(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// Refuses heads that the kernels cannot take.
    pub fn check(self) -> Result<()> {
        let (check, Self { key_heads, value_heads, key_dim, value_dim }) = (Checker(Forward::NAME), self);
        ensure!(
            check,
            value_heads > 0 && value_heads.is_multiple_of(key_heads),
            "{value_heads} value heads cannot share {key_heads} key heads evenly"
        );
        check.at_most("the number of value heads", value_heads, MAX_HEADS)?;
        for (what, size) in [("a key's size", key_dim), ("a value's size", value_dim)] {
            let whole = size > 0 && size.is_multiple_of(HEAD_MULTIPLE);
            ensure!(check, whole, "{what} must be a positive multiple of {HEAD_MULTIPLE}, but is {size}");
            check.at_most(what, size, MAX_DELTA_HEAD as usize)?;
        }
        Ok(())
    }

    pub(crate) fn key_width(self) -> usize {
        self.key_heads * self.key_dim
    }

    pub(crate) fn per_key(self) -> usize {
        self.value_heads / self.key_heads
    }
}

/// For each value head and token, with `q` and `k` scaled to length one and `q` then divided by `sqrt(key_dim)`:
///
/// ```text
/// S *= exp(-exp(a_log) * softplus(a + dt_bias))
/// S += k (sigmoid(b) * (v - S'k))'
/// out = S'q
/// ```
#[derive(Clone, Copy)]
pub struct DeltaRule<'a> {
    /// How the columns divide.
    pub heads: DeltaHeads,
    /// `[tokens, channels]`: all queries, then all keys, then all values.
    pub qkv: &'a Tensor,
    /// `[tokens, 2 * value_heads]`: each head's `b`, and then each one's `a`. Its rows may start anywhere.
    pub gates: &'a Tensor,
    /// `[value_heads]`
    pub a_log: &'a Tensor,
    /// `[value_heads]`
    pub dt_bias: &'a Tensor,
    /// The sequences that the tokens belong to.
    pub spans: &'a Spans,
}

/// Where a [`DeltaRule`]'s gradients go. Each is shaped like its input.
#[derive(Clone, Copy)]
pub struct DeltaGradients<'a> {
    /// This gradient is overwritten.
    pub qkv: &'a Tensor,
    /// This gradient is overwritten.
    pub gates: &'a Tensor,
    /// The gradients of `a_log` and `dt_bias`, which are added to.
    pub weights: Option<(&'a Tensor, &'a Tensor)>,
}

impl DeltaRule<'_> {
    /// `memory` is `[states, value_heads, key_dim * value_dim]` in f32, and `out` is `[tokens, value_width]`.
    pub fn forward(self, memory: Option<&Tensor>, out: &Tensor) -> Result<()> {
        out.device().run(&Forward { rule: self, memory, out })
    }

    /// Needs nothing of the forward pass. No span may have a state.
    pub fn backward(self, out_gradient: &Tensor, gradients: DeltaGradients) -> Result<()> {
        out_gradient.device().run(&Backward { rule: self, out_gradient, gradients })
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .reads("qkv", self.qkv)
            .reads("gates", self.gates)
            .reads("a_log", self.a_log)
            .reads("dt_bias", self.dt_bias)
            .reads("spans", self.spans.on_device())
    }

    fn check(self, check: Checker) -> Result<(DType, usize)> {
        self.heads.check()?;
        let (dtype, [tokens, _]) = (self.qkv.dtype(), check.chunked("qkv", self.qkv)?);
        check.is("qkv", self.qkv, dtype, &[tokens, self.heads.channels()])?;
        self.spans.check_tokens(check, "qkv", tokens)?;
        self.check_scalars(check, "gates", self.gates, &[tokens, 2 * self.heads.value_heads])?;
        self.check_scalars(check, "a_log", self.a_log, &[self.heads.value_heads])?;
        self.check_scalars(check, "dt_bias", self.dt_bias, &[self.heads.value_heads])?;
        Ok((dtype, tokens))
    }

    /// For a tensor that the kernels reach an element at a time.
    fn check_scalars(self, check: Checker, name: &str, tensor: &Tensor, shape: &[usize]) -> Result<()> {
        check.is(name, tensor, self.qkv.dtype(), shape)?;
        check.dense_rows(name, tensor)
    }
}

struct Forward<'a> {
    rule: DeltaRule<'a>,
    memory: Option<&'a Tensor>,
    out: &'a Tensor,
}

impl Op for Forward<'_> {
    const NAME: &'static str = "delta_rule";

    fn operands(&self) -> Operands<'_> {
        self.rule.operands().writes("memory", self.memory).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let ((dtype, tokens), heads) = (self.rule.check(check)?, self.rule.heads);
        self.rule.spans.check_states(
            check,
            "memory",
            self.memory,
            [heads.value_heads, heads.key_dim * heads.value_dim],
        )?;
        check.chunked_as("out", self.out, dtype, [tokens, heads.value_width()])
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        plan::forward(self, plan)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        cpu::forward(self, host)
    }
}

struct Backward<'a> {
    rule: DeltaRule<'a>,
    out_gradient: &'a Tensor,
    gradients: DeltaGradients<'a>,
}

impl Op for Backward<'_> {
    const NAME: &'static str = "delta_rule_backward";

    fn operands(&self) -> Operands<'_> {
        let (a_log, dt_bias) = self.gradients.weights.unzip();
        self.rule
            .operands()
            .reads("out_gradient", self.out_gradient)
            .writes("qkv's gradient", self.gradients.qkv)
            .writes("gates' gradient", self.gradients.gates)
            .writes("a_log's gradient", a_log)
            .writes("dt_bias's gradient", dt_bias)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let (rule, (dtype, tokens)) = (self.rule, self.rule.check(check)?);
        rule.spans.check_stateless(check)?;
        check.chunked_as("out_gradient", self.out_gradient, dtype, [tokens, rule.heads.value_width()])?;
        check.chunked_as("qkv's gradient", self.gradients.qkv, dtype, [tokens, rule.heads.channels()])?;
        rule.check_scalars(check, "gates' gradient", self.gradients.gates, rule.gates.shape())?;
        let Some((a_log, dt_bias)) = self.gradients.weights else { return Ok(()) };
        rule.check_scalars(check, "a_log's gradient", a_log, rule.a_log.shape())?;
        rule.check_scalars(check, "dt_bias's gradient", dt_bias, rule.dt_bias.shape())
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        plan::backward(self, plan)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        cpu::backward(self, host)
    }
}
