//! Products with quantised experts, which lie one below the other in a matrix or stay in a file's map.

mod decode;
mod mapped;

use std::ops::Range;

use rayon::prelude::*;

pub use self::decode::{ExpertLayer, ExpertOptions, GatedWeights};
pub use self::mapped::{Blocks, MappedExperts};
use super::cpu::{self, Loops, Planes};
use super::matvec::round_input;
use super::product::check_output;
use super::tiled::Tiled;
use super::{QuantMatrix, float_rows};
use crate::checker::{Checker, ensure};
use crate::dispatch::tunables::VECTOR;
use crate::ops::matmul::output::Output;
use crate::ops::router::Assignment;
use crate::params::experts::ExpertMatvecParams;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

const CHECK: Checker = Checker("expert_matmul");

/// What experts are applied to.
#[derive(Clone, Copy, Debug)]
pub enum ExpertInput<'a> {
    /// It has a row for each token.
    Tokens(&'a Tensor),
    /// It has a row for each row of the assignment.
    Rows(&'a Tensor),
}

impl QuantMatrix {
    /// `out[row] = input[row, or its token] @ expert'`, where the matrix holds the assignment's experts one below the other.
    ///
    /// `out` has dense rows, and the input's float type or f32. A GPU rounds as in a `QuantMatmul`, and the
    /// CPU always rounds the input.
    #[doc(hidden)]
    pub fn apply_experts(&self, assignment: &Assignment, input: ExpertInput, out: &Tensor) -> Result<()> {
        let product = ExpertMatmul { assignment, input, addend: None, out, transposed: false };
        self.resident(assignment)?.apply(product)
    }

    /// `out[row] = gradient[row] @ expert + addend[row]`, with the weights rounded to the gradient's type.
    ///
    /// `addend` is like `out`, and may be `out` itself. The rest is as for [`apply_experts`](Self::apply_experts).
    #[doc(hidden)]
    pub fn apply_experts_transposed(
        &self,
        assignment: &Assignment,
        gradient: &Tensor,
        addend: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()> {
        let product = ExpertMatmul { assignment, input: ExpertInput::Rows(gradient), addend, out, transposed: true };
        let weights = self.resident(assignment)?;
        if out.device().gpu().is_some() {
            return weights.apply(product);
        }
        CHECK.operands(out.device(), &product.operands().reads("the matrix", &self.storage))?;
        product.check([weights.outputs, self.columns])?;
        self.apply_experts_transposed_in_slabs(assignment, gradient, addend, out)
    }

    fn resident(&self, assignment: &Assignment) -> Result<Resident<'_>> {
        let (rows, experts) = (self.rows, assignment.experts);
        ensure!(
            CHECK,
            rows > 0 && rows.is_multiple_of(experts),
            "{rows} rows cannot be shared among {experts} experts"
        );
        Ok(Resident { matrix: self, experts: 0..experts, outputs: rows / experts })
    }
}

/// Everything but the weights.
#[derive(Clone, Copy)]
struct ExpertMatmul<'a> {
    assignment: &'a Assignment,
    input: ExpertInput<'a>,
    addend: Option<&'a Tensor>,
    out: &'a Tensor,
    transposed: bool,
}

impl<'a> ExpertMatmul<'a> {
    fn input(self) -> &'a Tensor {
        let (ExpertInput::Tokens(input) | ExpertInput::Rows(input)) = self.input;
        input
    }

    fn row_tokens(self) -> Option<&'a Tensor> {
        matches!(self.input, ExpertInput::Tokens(_)).then_some(&self.assignment.row_tokens)
    }

    fn operands(self) -> Operands<'a> {
        let inputs = Operands::default().reads("the assignment", &self.assignment.storage).reads("input", self.input());
        inputs.reads_or_is("addend", self.addend, self.out).writes("out", self.out)
    }

    /// For experts of `[rows, columns]` weights.
    fn check(self, [expert_rows, columns]: [usize; 2]) -> Result<()> {
        let (inputs, outputs) = if self.transposed { (expert_rows, columns) } else { (columns, expert_rows) };
        let (input, out, rows) = (self.input(), self.out, self.assignment.rows());
        CHECK.dtype("input", input, &DType::FLOATS)?;
        CHECK.is(
            "input",
            input,
            input.dtype(),
            &[self.row_tokens().map_or(rows, |_| self.assignment.tokens), inputs],
        )?;
        check_output(CHECK, input, self.addend, out, [rows, outputs])
    }

    /// Writes the output rows of `experts`, with one task for each expert. `matvec` is like [`cpu::matvec`], for one
    /// expert.
    fn on_cpu(self, host: &Host, experts: Range<usize>, matvec: impl Fn(usize, &[f32]) -> Vec<f32> + Sync) {
        let (input, out) = (host.rows(self.input()), host.rows(self.out));
        let offsets = host.elements::<u32>(&self.assignment.offsets);
        let tokens = self.row_tokens().map(|tokens| host.elements::<u32>(tokens));
        let rows_of = |expert: usize| offsets[expert] as usize..offsets[expert + 1] as usize;
        let busy: Vec<_> = experts.filter(|&expert| !rows_of(expert).is_empty()).collect();
        busy.into_par_iter().for_each(|expert| {
            let (rows, mut values) = (rows_of(expert), vec![0.0; rows_of(expert).len() * input.width]);
            for (row, values) in rows.clone().zip(values.chunks_mut(input.width)) {
                input.read(tokens.as_ref().map_or(row, |tokens| tokens[row] as usize), values);
            }
            let sums = matvec(expert, &values);
            for (at, row) in rows.clone().enumerate() {
                let sums: Vec<_> = sums[at..].iter().copied().step_by(rows.len()).collect();
                // SAFETY: a row belongs to one expert, and each expert goes to one task.
                unsafe { out.write(row, &sums) };
            }
        });
    }
}

/// Some experts, in the first rows of a matrix.
struct Resident<'a> {
    matrix: &'a QuantMatrix,
    experts: Range<usize>,
    outputs: usize,
}

impl Resident<'_> {
    fn apply(&self, product: ExpertMatmul) -> Result<()> {
        product.out.device().run(&Multiply { weights: self, product })
    }
}

struct Multiply<'a> {
    weights: &'a Resident<'a>,
    product: ExpertMatmul<'a>,
}

impl Multiply<'_> {
    fn plan_matvec(&self, plan: &mut Plan) -> Result<()> {
        let (Resident { matrix, experts, outputs }, ExpertMatmul { assignment, out, .. }) =
            (self.weights, self.product);
        let kernel = plan.kernel("expert_matvec")?;
        let params = ExpertMatvecParams {
            weights: matrix.params(),
            input: round_input(self.product.input(), plan)?,
            out: float_rows(out),
            row_tokens: Tensor::pointer_or_null(self.product.row_tokens()),
            row_experts: assignment.row_experts.pointer(),
            first_expert: experts.start as u32,
            experts: experts.len() as u32,
            outputs: *outputs as u32,
            input_rows: self.product.input().shape()[0] as u32,
        };
        plan.moves_bytes(matrix.bytes_of_rows(assignment.rows().min(experts.len()) * outputs));
        plan.launch(kernel, [assignment.rows(), outputs.div_ceil(kernel.tile[1]), 1], params)
    }
}

impl Op for Multiply<'_> {
    const NAME: &'static str = CHECK.0;

    fn operands(&self) -> Operands<'_> {
        self.product.operands().reads("the matrix", &self.weights.matrix.storage)
    }

    fn check(&self, _: Checker) -> Result<()> {
        self.product.check([self.weights.outputs, self.weights.matrix.columns])
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let (Resident { matrix, experts, .. }, ExpertMatmul { assignment, addend, out, transposed, .. }) =
            (self.weights, self.product);
        if out.is_empty() {
            return Ok(());
        }
        let (input, row_tokens) = (self.product.input(), self.product.row_tokens());
        let (output, experts) = (Output { out, scale: 1.0, bias: None, addend }, Some((assignment, experts.clone())));
        let tiled = Tiled { matrix, input, row_tokens, output, transposed, experts };
        match tiled.choose(plan)? {
            VECTOR => self.plan_matvec(plan),
            variant => tiled.plan(plan, variant),
        }
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let Resident { matrix, experts, outputs } = self.weights;
        let (loops, planes) = (Loops::fastest(matrix.quant_type), Planes::of(matrix, host));
        self.product.on_cpu(host, experts.clone(), |expert, input| {
            cpu::matvec(loops, planes.rows((expert - experts.start) * outputs, *outputs), input)
        });
        Ok(())
    }
}
