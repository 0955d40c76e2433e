//! `down(silu(gate(x)) * up(x))`, with the gate and up projections as one product.

use lanefuse::Tensor;
use lanefuse::internal::ops::{Activation, gated_activation, gated_activation_backward};

use super::beside;
use super::builder::Builder;
use super::linear::{self, Linear};
use super::pass::Pass;
use crate::Result;
use crate::formats::Projection;

pub struct FeedForward {
    gate_up: Linear,
    down: Linear,
}

pub struct Record {
    gate_up: linear::Record,
    gates_and_ups: Tensor,
    down: linear::Record,
}

impl Record {
    pub fn shed(&mut self) {
        self.down.shed();
    }
}

impl FeedForward {
    /// `projections` are the gate, up and down ones.
    pub fn new(builder: &mut Builder, projections: &[Projection]) -> Result<Self> {
        Ok(Self { gate_up: Linear::new(builder, &projections[..2])?, down: Linear::new(builder, &projections[2..])? })
    }

    pub fn record(&self, input: Tensor, pass: &Pass) -> Result<Record> {
        let (gates_and_ups, gate_up) = self.gate_up.forward(input, pass, None)?;
        let gated = beside(&gates_and_ups, &[gates_and_ups.shape()[0], gates_and_ups.shape()[1] / 2])?;
        gated_activation(Activation::Silu, &gates_and_ups, &gated)?;
        Ok(Record { gate_up, gates_and_ups, down: self.down.record(gated, pass)? })
    }

    pub fn output(&self, record: &Record, residual: &Tensor) -> Result<Tensor> {
        self.down.output(&record.down, Some(residual))
    }

    pub fn backward(&self, record: Record, output_gradient: &Tensor) -> Result<Tensor> {
        // The gates and ups are overwritten with their own gradient.
        let Record { gate_up, gates_and_ups: in_place, down } = record;
        gated_activation_backward(Activation::Silu, &in_place, &self.down.backward(down, output_gradient)?, &in_place)?;
        self.gate_up.backward(gate_up, &in_place)
    }
}
