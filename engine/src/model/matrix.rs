//! A weight matrix, dense or quantised, and the ways in which a model uses one.

use lanefuse::{Embedding, LinearCrossEntropy, Matmul, QuantMatmul, QuantMatrix, Tensor};

use super::tensors::empty_like;
use super::weight::Weight;
use crate::Result;

/// It has a row for each output. Cloning it shares its memory.
#[derive(Clone)]
pub enum Matrix {
    Dense(Weight),
    /// Never trained.
    Quantised(Box<QuantMatrix>),
    /// One whose columns are in another order than its input's. Never trained.
    Permuted(Box<Matrix>, ColumnOrder),
}

/// The input's columns are `[outer, inner, rest]`, and the matrix's are `[inner, outer, rest]`.
#[derive(Clone, Copy)]
pub struct ColumnOrder {
    pub outer: usize,
    pub inner: usize,
}

impl ColumnOrder {
    /// Some rows with their columns in the input's order, as `[rows, outer, inner, rest]`.
    fn split(self, rows: &Tensor) -> Result<Tensor> {
        Ok(rows.unflatten(1, rows.shape()[1] / (self.outer * self.inner))?.unflatten(1, self.inner)?)
    }

    /// A copy of some rows in the matrix's order.
    fn apply(self, rows: &Tensor) -> Result<Tensor> {
        Ok(self.split(rows)?.transpose(1, 2)?.to_dtype(rows.dtype())?.reshape(rows.shape())?)
    }

    fn undo(self, rows: &Tensor, out: &Tensor) -> Result<()> {
        let inverse = Self { outer: self.inner, inner: self.outer };
        Ok(self.split(out)?.copy_from(&inverse.split(rows)?.transpose(1, 2)?)?)
    }
}

impl Matrix {
    pub fn shape(&self) -> [usize; 2] {
        match self {
            Self::Dense(weight) => [0, 1].map(|axis| weight.value.shape()[axis]),
            Self::Quantised(matrix) => [matrix.rows(), matrix.columns()],
            Self::Permuted(matrix, _) => matrix.shape(),
        }
    }

    /// The weight, if it is trained.
    pub fn trained(&self) -> Option<&Weight> {
        match self {
            Self::Dense(weight) if weight.gradient.is_some() => Some(weight),
            _ => None,
        }
    }

    pub fn quantised(&self) -> Option<&QuantMatrix> {
        if let Self::Quantised(matrix) = self { Some(matrix) } else { None }
    }

    /// `out = input @ self' + bias + addend`
    pub fn apply(&self, input: &Tensor, bias: Option<&Tensor>, addend: Option<&Tensor>, out: &Tensor) -> Result<()> {
        Ok(match self {
            Self::Dense(weight) => product(input, &weight.value.t()?, bias, addend, out),
            Self::Quantised(matrix) => QuantMatmul::new(input, matrix).bias(bias).addend(addend).run(out),
            Self::Permuted(matrix, order) => return matrix.apply(&order.apply(input)?, bias, addend, out),
        }?)
    }

    /// `out = gradient @ self + addend`
    pub fn apply_transposed(&self, gradient: &Tensor, addend: Option<&Tensor>, out: &Tensor) -> Result<()> {
        Ok(match self {
            Self::Dense(weight) => product(gradient, &weight.value, None, addend, out),
            Self::Quantised(matrix) => QuantMatmul::input_gradient(gradient, matrix).addend(addend).run(out),
            Self::Permuted(matrix, order) => {
                let permuted = addend.map_or_else(|| empty_like(out, out.shape()), |addend| order.apply(addend))?;
                matrix.apply_transposed(gradient, addend.and(Some(&permuted)), &permuted)?;
                return order.undo(&permuted, out);
            }
        }?)
    }

    /// The loss, with this matrix as the output head.
    pub fn cross_entropy<'a>(&'a self, hidden: &'a Tensor, targets: &'a Tensor) -> LinearCrossEntropy<'a> {
        match self {
            Self::Dense(weight) => LinearCrossEntropy::new(hidden, &weight.value, targets),
            Self::Quantised(matrix) => LinearCrossEntropy::quantised(hidden, matrix, targets),
            Self::Permuted(..) => unreachable!("no head is permuted"),
        }
    }

    pub fn gather_rows(&self, indices: &Tensor, out: &Tensor) -> Result<()> {
        Ok(match self {
            Self::Dense(weight) => Embedding::new(&weight.value, indices).run(out),
            Self::Quantised(matrix) => Embedding::quantised(matrix, indices).run(out),
            Self::Permuted(..) => unreachable!("no embedding is permuted"),
        }?)
    }
}

fn product(
    a: &Tensor,
    b: &Tensor,
    bias: Option<&Tensor>,
    addend: Option<&Tensor>,
    out: &Tensor,
) -> lanefuse::Result<()> {
    let product = Matmul::new(a, b);
    let product = bias.map_or(product, |bias| product.bias(bias));
    addend.map_or(product, |addend| product.addend(addend)).run(out)
}
