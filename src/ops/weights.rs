//! A matrix of weights for the ops that take floats and quantised blocks alike.

use super::quant::{QuantMatmul, QuantMatrix};
use crate::checker::Checker;
use crate::{Matmul, Result, Tensor};

#[derive(Clone, Copy, Debug)]
pub enum Weights<'a> {
    Floats(&'a Tensor),
    Quantised(&'a QuantMatrix),
}

impl<'a> Weights<'a> {
    pub fn memory(self) -> &'a Tensor {
        match self {
            Self::Floats(tensor) => tensor,
            Self::Quantised(matrix) => matrix.storage(),
        }
    }

    pub fn shape(self, check: Checker, name: &str) -> Result<[usize; 2]> {
        match self {
            Self::Floats(tensor) => check.rank(name, tensor),
            Self::Quantised(matrix) => Ok([matrix.rows(), matrix.columns()]),
        }
    }

    /// `out = input @ self.T`
    pub fn apply(self, input: &Tensor, out: &Tensor) -> Result<()> {
        match self {
            Self::Floats(tensor) => Matmul::new(input, &tensor.t()?).run(out),
            Self::Quantised(matrix) => QuantMatmul::new(input, matrix).run(out),
        }
    }

    /// `out = gradient @ self`
    pub fn apply_transposed(self, gradient: &Tensor, out: &Tensor) -> Result<()> {
        match self {
            Self::Floats(tensor) => Matmul::new(gradient, tensor).run(out),
            Self::Quantised(matrix) => QuantMatmul::input_gradient(gradient, matrix).run(out),
        }
    }
}
