//! A quantised matrix times a few rows, in integers, with the ops that decoding fuses into it.

use super::cpu::{self, Loops, Planes};
use super::product::{Product, QuantMatmul};
use super::{GROUP, QuantMatrix, float_rows};
use crate::checker::{Checker, ensure};
use crate::ops::gated_activation::{Activation, GatedActivation};
use crate::ops::rms_norm::RmsNormLayer;
use crate::params::quant::{
    self as params, FusedNorm, NormedRow, QuantInput, QuantMatvecParams, QuantProduct, QuantRowParams,
    QuantiseInputParams,
};
use crate::runtime::maths::add;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// The longest row that fits in a block's LDS, and the longest that the block can also norm.
pub(crate) const MAX_ROW_IN_LDS: usize = params::MAX_ROW_IN_LDS as usize;
pub(super) const MAX_NORMED_ROW: usize = params::MAX_NORMED_ROW as usize;

/// A norm that has not been computed yet, so that the product which takes its output can fuse it.
#[derive(Clone, Copy)]
pub struct NormedInput<'a> {
    /// The norm of each row.
    pub norm: RmsNormLayer<'a>,
    /// `[rows, width]`
    pub input: &'a Tensor,
    /// A post norm that has not been computed yet. Whatever takes this value must first compute it into `input`.
    pub post_norm: Option<PostNorm<'a>>,
}

/// `(norm(x) + residual) * scale`, with which some models end each sublayer.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the formula says it")]
pub struct PostNorm<'a> {
    pub norm: RmsNormLayer<'a>,
    pub x: &'a Tensor,
    pub residual: &'a Tensor,
    pub scale: f32,
}

impl<'a> PostNorm<'a> {
    /// Writes it to `out`.
    pub fn run(self, out: &Tensor) -> Result<()> {
        self.norm.of(self.x).run_onto(self.residual, self.scale, out)
    }

    /// Adds the operands of an op's `input`, which the op writes if there is a post norm.
    pub(super) fn add_operands(post_norm: Option<Self>, input: &'a Tensor, operands: Operands<'a>) -> Operands<'a> {
        let Some(Self { norm, x, residual, .. }) = post_norm else { return operands.reads("input", input) };
        let operands = operands.reads("the post norm's weight", norm.weight).reads("x", x);
        operands.reads("residual", residual).writes("input", input)
    }

    pub(super) fn check(self, check: Checker, dtype: DType, shape: [usize; 2]) -> Result<()> {
        check.chunked_as("x", self.x, dtype, shape)?;
        check.chunked_as("residual", self.residual, dtype, shape)?;
        self.norm.check(check, self.x).map(drop)
    }
}

impl NormedInput<'_> {
    /// Computes the output with the norms' own kernels.
    pub fn compute(self) -> Result<Tensor> {
        self.post_norm.map_or(Ok(()), |post_norm| post_norm.run(self.input))?;
        let normed = Tensor::empty(self.input.device(), self.input.dtype(), self.input.shape())?;
        self.norm.of(self.input).run(&normed)?;
        Ok(normed)
    }

    /// Whether the matvec can do the norms.
    pub fn can_fuse(self) -> bool {
        self.input.device().gpu().is_some() && matches!(self.input.shape(), [1, ..=MAX_NORMED_ROW])
    }

    pub(super) fn params(self) -> NormedRow {
        let of = |norm: RmsNormLayer| FusedNorm { weight: norm.weight.pointer(), offset: norm.offset, eps: norm.eps };
        let plain = NormedRow { norm: of(self.norm), post_norm: of(self.norm), ..NormedRow::of(self.input) };
        self.post_norm.map_or(plain, |PostNorm { norm, x, residual, scale }| NormedRow {
            x: x.pointer(),
            residual: residual.pointer(),
            stream: self.input.pointer(),
            post_norm: of(norm),
            stream_scale: scale,
            ..plain
        })
    }
}

impl NormedRow {
    /// Without any norm.
    fn of(row: &Tensor) -> Self {
        let norm = FusedNorm { weight: std::ptr::null(), offset: 0.0, eps: 0.0 };
        Self {
            x: row.pointer(),
            residual: row.pointer(),
            stream: std::ptr::null_mut(),
            norm,
            post_norm: norm,
            stream_scale: 1.0,
        }
    }
}

impl QuantMatrix {
    /// The norms and then a [`QuantMatmul`]. For one row on a GPU they are one launch, with the bits of the norms' own
    /// kernel and the matvec.
    #[doc(hidden)]
    pub fn apply_normed(&self, normed: NormedInput, bias: Option<&Tensor>, out: &Tensor) -> Result<()> {
        if !normed.can_fuse() {
            return QuantMatmul::new(&normed.compute()?, self).bias(bias).run(out);
        }
        let product = Product { matrix: self, input: normed.input, bias, addend: None, out, transposed: false };
        out.device().run(&Matvec { product, normed: Some(normed), gate: None })
    }

    /// The same without a bias, followed by a gated activation. The first half of each row's outputs are the gates, and
    /// the second half are the ups. `out` has the input's type.
    #[doc(hidden)]
    pub fn apply_gated(&self, normed: NormedInput, gate: Activation, out: &Tensor) -> Result<()> {
        let (check, half, input) = (Checker(Matvec::NAME), self.rows / 2, normed.input);
        ensure!(check, self.rows.is_multiple_of(2), "gates and ups come in pairs, but there are {} rows", self.rows);
        let [rows, _] = check.rank("input", input)?;
        check.chunked_as("out", out, input.dtype(), [rows, half])?;
        if normed.can_fuse() {
            let product = Product { matrix: self, input, bias: None, addend: None, out, transposed: false };
            return out.device().run(&Matvec { product, normed: Some(normed), gate: Some(gate) });
        }
        let both = Tensor::empty(input.device(), input.dtype(), &[rows, self.rows])?;
        self.apply_normed(normed, None, &both)?;
        GatedActivation::new(gate, &both.narrow(1, 0, half)?, &both.narrow(1, half, half)?).run(out)
    }
}

/// Scratch memory for rows in 8 bits.
pub(super) fn rounded_rows(plan: &mut Plan, rows: usize, groups: usize) -> Result<QuantInput> {
    Ok(QuantInput {
        codes: plan.scratch(DType::U8, &[rows, groups, GROUP])?.pointer(),
        summaries: plan.scratch(DType::U32, &[rows, groups, 2])?.pointer(),
    })
}

/// Plans the rounding of whole groups of floats to 8 bits.
pub(super) fn round_input(input: &Tensor, plan: &mut Plan) -> Result<QuantInput> {
    let (rows, groups) = (input.shape()[0], input.shape()[1] / GROUP);
    let (input, out) = (plan.with_wide_rows(input)?, rounded_rows(plan, rows, groups)?);
    let (kernel, params) = (
        plan.kernel("quantise_input")?,
        QuantiseInputParams { input: float_rows(&input), out, groups_per_row: groups as u32 },
    );
    plan.moves_bytes(input.bytes() + input.len());
    plan.launch(kernel, [rows, input.shape()[1].div_ceil(kernel.tile[1]), 1], params)?;
    Ok(out)
}

/// It has norms or a gate only where they can be fused.
pub(super) struct Matvec<'a> {
    product: Product<'a>,
    normed: Option<NormedInput<'a>>,
    gate: Option<Activation>,
}

impl<'a> Matvec<'a> {
    pub fn plain(product: Product<'a>) -> Self {
        Self { product, normed: None, gate: None }
    }

    fn gates(&self) -> usize {
        self.gate.map_or(0, |_| self.product.matrix.rows / 2)
    }

    fn plan_one_row(&self, plan: &mut Plan, product: QuantProduct) -> Result<()> {
        let (kernel, input) = (plan.kernel("quant_matvec1")?, plan.with_wide_rows(self.product.input)?);
        // Every block rounds the whole input row, so few blocks are best: one for each compute unit, or the least
        // multiple of that which can hold the sums.
        let ([teams, most_pairs], pairs) = (kernel.tile, self.product.matrix.rows.div_ceil(2));
        let blocks = pairs.div_ceil(most_pairs).next_multiple_of(plan.compute_units()).min(pairs);
        let params = QuantRowParams {
            product,
            input: self.normed.map_or_else(|| NormedRow::of(&input), NormedInput::params),
            float_id: float_rows(&input).float_id,
            gates: self.gates() as u32,
            curve: self.gate.unwrap_or(Activation::Silu).curve(),
            blocks: blocks as u32,
            rounds: pairs.div_ceil(blocks * teams) as u32,
        };
        plan.moves([&self.product.matrix.storage, &input, self.product.out]);
        plan.launch(kernel, [blocks, 1, 1], params)
    }
}

impl Op for Matvec<'_> {
    const NAME: &'static str = Product::NAME;

    fn operands(&self) -> Operands<'_> {
        let operands =
            self.product.all_but_input().reads("the norm's weight", self.normed.map(|normed| normed.norm.weight));
        PostNorm::add_operands(self.normed.and_then(|normed| normed.post_norm), self.product.input, operands)
    }

    fn check(&self, check: Checker) -> Result<()> {
        self.product.check_with_width(check, self.product.matrix.rows - self.gates())?;
        let Some(NormedInput { norm, input, post_norm }) = self.normed else { return Ok(()) };
        let (dtype, shape) = norm.check(check, input)?;
        post_norm.map_or(Ok(()), |post_norm| post_norm.check(check, dtype, shape))
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let Product { matrix, input, bias, addend, out, .. } = self.product;
        if out.is_empty() {
            return Ok(());
        }
        let rows = input.shape()[0];
        let product = QuantProduct {
            weights: matrix.params(),
            out: float_rows(out),
            bias: float_rows(bias),
            addend: float_rows(addend),
            rows: rows as u32,
        };
        if rows == 1 && matrix.columns <= MAX_ROW_IN_LDS && addend.is_none_or(|addend| addend.dtype() == input.dtype())
        {
            return self.plan_one_row(plan, product);
        }
        let (kernel, params) =
            (plan.kernel("quant_matvec4")?, QuantMatvecParams { product, input: round_input(input, plan)? });
        plan.moves([&matrix.storage, out]);
        plan.launch(kernel, [rows.div_ceil(kernel.tile[0]) * matrix.rows.div_ceil(kernel.tile[1]), 1, 1], params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let Product { matrix, input, bias, addend, out, .. } = self.product;
        if out.is_empty() {
            return Ok(());
        }
        let sums = cpu::matvec(Loops::fastest(matrix.quant_type), Planes::of(matrix, host), &host.floats(input));
        let (bias, addend) = (bias.map(|bias| host.floats(bias)), addend.map(|addend| host.rows(addend)));
        host.write_rows(out, |row, values| {
            match addend {
                Some(addend) => addend.read(row, values),
                None => values.fill(0.0),
            }
            match input.shape()[0] {
                1 => add(values, &sums),
                rows => values.iter_mut().zip(sums[row..].iter().step_by(rows)).for_each(|(value, sum)| *value += sum),
            }
            add(values, bias.as_deref().unwrap_or_default());
        });
        Ok(())
    }
}
