//! One matrix for each expert, however they are held.

use lanefuse::internal::{Assignment, ExpertInput, MappedExperts};
use lanefuse::{Matmul, QuantMatrix, Tensor};

use super::tensors::empty_like;
use super::weight::Weight;
use crate::Result;

/// `[experts, outputs, inputs]` weights. Only dense ones are ever trained.
pub enum Stack {
    Dense(Weight),
    Quantised(Box<QuantMatrix>),
    Mapped(Box<MappedExperts>),
}

impl Stack {
    pub fn is_trained(&self) -> bool {
        matches!(self, Self::Dense(Weight { gradient: Some(_), .. }))
    }

    pub fn quantised(&self) -> Option<&QuantMatrix> {
        if let Self::Quantised(matrix) = self { Some(matrix) } else { None }
    }

    /// `out[row] = input[row, or its token] @ expert'`
    pub fn apply(&self, assignment: &Assignment, input: ExpertInput, out: &Tensor) -> Result<()> {
        Ok(match (self, input) {
            (Self::Dense(_), ExpertInput::Tokens(tokens)) => {
                let rows = empty_like(tokens, &[assignment.rows(), tokens.shape()[1]])?;
                assignment.spread(tokens, &rows)?;
                return self.apply(assignment, ExpertInput::Rows(&rows), out);
            }
            (Self::Dense(weight), ExpertInput::Rows(rows)) => {
                assignment.grouped(Matmul::new(rows, &weight.value.t()?)).run(out)
            }
            (Self::Quantised(matrix), _) => matrix.apply_experts(assignment, input, out),
            (Self::Mapped(experts), _) => experts.apply(assignment, input, out),
        }?)
    }

    /// `out[row] = gradient[row] @ expert + addend[row]`
    pub fn apply_transposed(
        &self,
        assignment: &Assignment,
        gradient: &Tensor,
        addend: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()> {
        Ok(match self {
            Self::Dense(weight) => {
                let product = assignment.grouped(Matmul::new(gradient, &weight.value));
                addend.into_iter().fold(product, Matmul::addend).run(out)
            }
            Self::Quantised(matrix) => matrix.apply_experts_transposed(assignment, gradient, addend, out),
            Self::Mapped(_) => unreachable!("a model with experts on the host is never trained"),
        }?)
    }

    /// Adds the gradient of `output = rows @ expert'`, if the weights are trained.
    pub fn add_gradient(&self, assignment: &Assignment, output_gradient: &Tensor, rows: &Tensor) -> Result<()> {
        let Self::Dense(Weight { gradient: Some(gradient), .. }) = self else { return Ok(()) };
        Ok(assignment.grouped(Matmul::new(&output_gradient.t()?, rows)).addend(gradient).run(gradient)?)
    }
}
