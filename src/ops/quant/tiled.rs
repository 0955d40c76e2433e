//! Plans the tiled products with quantised weights: plain or grouped for experts, and either way round.

use std::ops::Range;

use super::matvec::round_input;
use super::product::{MAX_MATVEC_ROWS, Product, VARIANTS};
use super::{QuantMatrix, float_rows};
use crate::dispatch::Key;
use crate::dispatch::tunables::VECTOR;
use crate::ops::embedding::Gather;
use crate::ops::matmul::output::{Output, Splits};
use crate::ops::router::Assignment;
use crate::params::quant::{MAX_GATHERING_ROWS, QuantInput, QuantMatmulParams};
use crate::runtime::{Op, Plan};
use crate::{KernelPath, Result, Tensor};

#[derive(Clone)]
pub(super) struct Tiled<'a> {
    pub matrix: &'a QuantMatrix,
    pub input: &'a Tensor,
    /// Which row of the input each row of the output takes, unless it is its own.
    pub row_tokens: Option<&'a Tensor>,
    pub output: Output<'a>,
    pub transposed: bool,
    /// An assignment, and the range of its experts that the matrix's first rows hold.
    pub experts: Option<(&'a Assignment, Range<usize>)>,
}

impl Tiled<'_> {
    fn sizes(&self) -> [usize; 3] {
        [self.output.out.shape()[0], self.output.out.shape()[1], self.input.shape()[1]]
    }

    /// On the tile path the plain product takes integer dot products, whatever the input's type.
    fn is_integer(&self, variant: &str) -> bool {
        !self.transposed && KernelPath::of(variant) == KernelPath::Tile
    }

    fn kernel_name(&self, variant: &str) -> String {
        match variant {
            VECTOR => "quant_matvec1".into(),
            _ if self.is_integer(variant) => format!("quant_matmul_{variant}"),
            _ => format!("quant_matmul_{variant}_{}_{}", self.input.dtype(), if self.transposed { "nn" } else { "nt" }),
        }
    }

    /// Chooses a variant, which may be the matvec. For experts, the table is looked up with the average number of rows
    /// for an expert.
    pub fn choose(&self, plan: &Plan) -> Result<&'static str> {
        let [m, n, k] = self.sizes();
        let (rows, layouts) = match &self.experts {
            None => (m, ["nt", "nn"]),
            Some((assignment, _)) => (m.div_ceil(assignment.experts), ["grouped_nt", "grouped_nn"]),
        };
        let (dtype, layout) = (self.input.dtype(), layouts[usize::from(self.transposed)]);
        let vector_fits = !self.transposed && rows <= MAX_MATVEC_ROWS;
        let variants = VARIANTS.iter().copied().filter(|&variant| vector_fits || variant != VECTOR);
        let key = Key { op: Product::NAME, dtype, layout, head: 0, lengths: [rows, n, k] };
        plan.choose(&key, variants, |variant| self.kernel_name(variant))
    }

    pub fn plan(&self, plan: &mut Plan, variant: &str) -> Result<()> {
        let ([m, n, k], kernel) = (self.sizes(), plan.kernel(&self.kernel_name(variant))?);
        let input = plan.with_wide_rows(self.input)?;
        // A kernel that gathers rows itself holds their places in registers, in 32 bits.
        let can_gather = self.is_integer(variant)
            || (kernel.tile[0] <= MAX_GATHERING_ROWS as usize
                && input.shape()[0] * input.strides()[0] * input.dtype().size() <= u32::MAX as usize);
        if let Some(indices) = self.row_tokens.filter(|_| !can_gather) {
            let rows = plan.scratch(input.dtype(), &[m, k])?;
            Gather { table: &input, ids: indices, out: &rows }.plan(plan)?;
            return Tiled { input: &rows, row_tokens: None, ..self.clone() }.plan(plan, variant);
        }
        let unused = QuantInput { codes: std::ptr::null_mut(), summaries: std::ptr::null_mut() };
        let rounded = if self.is_integer(variant) { round_input(&input, plan)? } else { unused };

        let (rows, across) = (kernel.tile[0], n.div_ceil(kernel.tile[1]));
        let (tiles, splits) = match &self.experts {
            // See `place_among_experts` in `hip/matmul/quantised.h`.
            Some((_, experts)) => ((m / rows + experts.len()) * across, Splits::new(k, 1)),
            None => {
                // k is split until each compute unit has 256 threads, or 384 for the shortest tiles.
                let (tiles, threads) = (m.div_ceil(rows) * across, if rows > 16 { 256 } else { 384 });
                (tiles, Splits::new(k, (threads / kernel.threads).max(1) * plan.compute_units() / tiles))
            }
        };
        let offsets =
            self.experts.as_ref().map(|(all, own)| all.offsets.narrow(0, own.start, own.len() + 1)).transpose()?;
        let (all, own) = self.experts.as_ref().map_or((1, 1), |(all, own)| (all.experts, own.len()));
        self.output.plan(plan, input.dtype(), splits, |plan, epilogue| {
            let params = |first_block| QuantMatmulParams {
                weights: self.matrix.params(),
                input: float_rows(&input),
                rounded,
                input_columns: input.shape()[1] as i32,
                m: m as i32,
                n: n as i32,
                k: k as i32,
                offsets: Tensor::pointer_or_null(offsets.as_ref()),
                experts: own as i32,
                row_tokens: Tensor::pointer_or_null(self.row_tokens),
                input_rows: input.shape()[0] as u32,
                depth_per_split: splits.depth as i32,
                first_block,
                epilogue,
            };
            let weight_rows = own.min(m) * if self.transposed { k } else { n };
            plan.moves_bytes(
                self.matrix.bytes_of_rows(weight_rows) + (input.bytes() + self.output.out.bytes()) / all * own,
            );
            plan.multiplies(&[m * own / all, n, k]);
            plan.launch_in_parts(kernel, [tiles, 1, splits.count], &[rows, kernel.tile[1], splits.depth], params)
        })
    }
}
