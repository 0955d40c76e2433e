//! `down(activation(gate(x)) * up(x))`, with the gate and up projections as one product.

use lanefuse::internal::{GatedWeights, NormedInput};
use lanefuse::{Activation, GatedActivation, Tensor};

use super::builder::Builder;
use super::linear::{self, Linear};
use super::pass::Pass;
use super::tensors::empty_like;
use crate::Result;
use crate::architecture::WeightRole;

pub struct Dense {
    gate_up: Linear,
    activation: Activation,
    down: Linear,
}

pub struct Record {
    /// The first product's record and output. Decoding can do without them.
    gate_up: Option<(linear::Record, Tensor)>,
    down: linear::Record,
}

impl Record {
    pub fn keep_for_backward(&mut self) {
        self.down.keep_for_backward();
    }
}

impl Dense {
    pub fn new(
        builder: &mut Builder,
        layer: usize,
        gate_up: &[WeightRole],
        down: WeightRole,
        activation: Activation,
    ) -> Result<Self> {
        Ok(Self {
            gate_up: Linear::new(builder, layer, gate_up)?,
            activation,
            down: Linear::new(builder, layer, &[down])?,
        })
    }

    /// Its weights, if it uses nothing but two quantised matrices in `pass`.
    pub fn quantised(&self, pass: &Pass) -> Option<GatedWeights<'_>> {
        Some(GatedWeights {
            gates: self.gate_up.bare_quantised(pass)?,
            ups: None,
            downs: self.down.bare_quantised(pass)?,
        })
    }

    pub fn record(&self, input: NormedInput, pass: &Pass) -> Result<Record> {
        let is_decoding = !pass.is_training() && input.input.shape()[0] == 1;
        let Some(matrix) = self.gate_up.bare_quantised(pass).filter(|_| is_decoding) else {
            return self.activate(self.gate_up.forward_normed(input, pass)?, pass);
        };
        let gated = empty_like(input.input, &[1, matrix.rows() / 2])?;
        matrix.apply_gated(input, self.activation, &gated)?;
        Ok(Record { gate_up: None, down: self.down.record(gated, pass)? })
    }

    /// The same, for an input that others share.
    pub fn record_shared(&self, input: Tensor, pass: &Pass) -> Result<Record> {
        self.activate(self.gate_up.forward(input, pass, None)?, pass)
    }

    fn activate(&self, (gates_and_ups, gate_up): (Tensor, linear::Record), pass: &Pass) -> Result<Record> {
        let [gates, ups] = split_columns(&gates_and_ups)?;
        let gated = empty_like(&ups, ups.shape())?;
        GatedActivation::new(self.activation, &gates, &ups).run(&gated)?;
        Ok(Record { gate_up: Some((gate_up, gates_and_ups)), down: self.down.record(gated, pass)? })
    }

    pub fn output(&self, record: &Record, residual: Option<&Tensor>) -> Result<Tensor> {
        self.down.output(&record.down, residual)
    }

    pub fn backward(&self, record: Record, output_gradient: &Tensor) -> Result<Tensor> {
        // The gates and ups are overwritten with their own gradient.
        let Record { gate_up: Some((gate_up, gates_and_ups)), down } = record else {
            unreachable!("training keeps them")
        };
        let (in_place, gated_gradient) = (split_columns(&gates_and_ups)?, self.down.backward(down, output_gradient)?);
        GatedActivation::new(self.activation, &in_place[0], &in_place[1])
            .backward(&gated_gradient, in_place.each_ref())?;
        drop(gated_gradient);
        self.gate_up.backward(gate_up, &gates_and_ups)
    }
}

/// The first half of each row, and the second.
pub fn split_columns(matrix: &Tensor) -> Result<[Tensor; 2]> {
    let width = matrix.shape()[1] / 2;
    Ok([matrix.narrow(1, 0, width)?, matrix.narrow(1, width, width)?])
}
