//! The routed experts, each `down(activation(gate(x)) * up(x))`, and the choice of the device that computes them.

use lanefuse::internal::{Assignment, ExpertInput, ExpertOptions, GatedWeights};
use lanefuse::{Activation, Device, GatedActivation, Tensor};

use super::biases::Biases;
use crate::Result;
use crate::architecture::{ExpertsShape, WeightRole};
use crate::model::builder::Builder;
use crate::model::feed_forward::split_columns;
use crate::model::lora::{ExpertAdapter, ExpertRecord};
use crate::model::pass::Pass;
use crate::model::stack::Stack;
use crate::model::tensors::{empty_like, moved};

/// With so many rows for the average expert, four cores take about as long to multiply as PCIe to carry all experts.
const MAX_HOST_ROWS: usize = 4;

pub struct Routed {
    /// The gates and ups together, or one after the other.
    gate_up: Vec<Stack>,
    down: Stack,
    biases: Option<Biases>,
    /// Of the gates and ups, and of the downs.
    adapters: [Option<ExpertAdapter>; 2],
    width: usize,
    activation: Activation,
    /// The CPU, if the weights are in its memory, and the most rows that it computes itself.
    host: Option<(Device, usize)>,
}

/// What the experts work on, on the device that is to do it.
pub struct Job {
    input: Tensor,
    assignment: Assignment,
}

pub struct Record {
    assignment: Assignment,
    gates_and_ups: Tensor,
    /// The inputs of both products, if the weights are trained.
    inputs: Option<[Tensor; 2]>,
    adapters: [Option<ExpertRecord>; 2],
}

impl Routed {
    pub fn new(builder: &mut Builder, layer: usize, shape: ExpertsShape) -> Result<Self> {
        let roles =
            builder.config.feed_forwards[layer].parameters().into_iter().filter(|role| role.is_routed_experts());
        let ids = Vec::from_iter(roles.map(|role| role.in_layer(layer)));
        let (mut gate_up, host) = builder.experts(&ids)?;
        let biases = shape.biased.then(|| Biases::new(builder, &ids, host.as_ref())).transpose()?;
        let can_stream = gate_up.iter().all(|stack| matches!(stack, Stack::Mapped(_)));
        let host = host.map(|host| (host, if can_stream { MAX_HOST_ROWS * shape.count } else { usize::MAX }));
        let down = gate_up.pop().expect("it came last");
        let mut adapter = |role| ExpertAdapter::new(builder, layer, role);
        let adapters = [adapter(WeightRole::ExpertsGateUp)?, adapter(WeightRole::ExpertsDown)?];
        Ok(Self { gate_up, down, adapters, biases, width: shape.width, activation: shape.activation, host })
    }

    /// The weights, if all are quantised, on the device, and without adapters.
    pub fn quantised(&self) -> Option<GatedWeights<'_>> {
        if self.adapters.iter().any(Option::is_some) {
            return None;
        }
        let ups = if let Some(ups) = self.gate_up.get(1) { Some(ups.quantised()?) } else { None };
        Some(GatedWeights { gates: self.gate_up[0].quantised()?, ups, downs: self.down.quantised()? })
    }

    /// What a fused decoding step needs besides those.
    pub fn options(&self) -> ExpertOptions<'_> {
        ExpertOptions {
            activation: self.activation,
            gate_up_biases: self.biases.as_ref().map(|all| all.of_gates_and_ups(all.down.value.device())),
            down_biases: self.biases.as_ref().map(|all| &all.down.value),
            ..ExpertOptions::default()
        }
    }

    /// For work on the host, this waits for the device.
    pub fn prepare(&self, input: &Tensor, assignment: &Assignment) -> Result<Job> {
        Ok(match &self.host {
            Some((host, most_rows)) if assignment.rows() <= *most_rows => {
                Job { input: moved(input.clone(), host)?, assignment: assignment.copy_to(host)? }
            }
            _ => Job { input: input.clone(), assignment: assignment.clone() },
        })
    }

    /// The output for each of the assignment's rows, on `device`. It lacks the downs' biases.
    pub fn forward(&self, Job { input, assignment }: Job, device: &Device, pass: &Pass) -> Result<(Tensor, Record)> {
        let rows = |width| empty_like(&input, &[assignment.rows(), width]);
        let adapt = |index: usize, input: ExpertInput, output: &Tensor| {
            let adapter = self.adapters[index].as_ref().filter(|_| pass.options.uses_adapters);
            adapter.map(|adapter| adapter.add_to(&assignment, input, output)).transpose()
        };
        let gates_and_ups = rows(2 * self.width)?;
        for (stack, out) in self.with_columns(&gates_and_ups)? {
            stack.apply(&assignment, ExpertInput::Tokens(&input), &out)?;
        }
        let of_gate_up = adapt(0, ExpertInput::Tokens(&input), &gates_and_ups)?;
        let (halves, gated) = (split_columns(&gates_and_ups)?, rows(self.width)?);
        self.gated(&assignment, &halves).run(&gated)?;
        let output = rows(input.shape()[1])?;
        self.down.apply(&assignment, ExpertInput::Rows(&gated), &output)?;
        let adapters = [of_gate_up, adapt(1, ExpertInput::Rows(&gated), &output)?];
        let inputs = self.down.is_trained().then_some([input, gated]);
        Ok((moved(output, device)?, Record { assignment, gates_and_ups, inputs, adapters }))
    }

    /// Turns `rows` from the gradient of each row's output into that of its input.
    pub fn backward(&self, record: Record, rows: Tensor) -> Result<Tensor> {
        let Record { assignment, gates_and_ups, inputs, adapters } = record;
        let through_adapter = |index: usize, output_gradient: &Tensor, input_gradient: &Tensor| {
            let Some((adapter, record)) = self.adapters[index].as_ref().zip(adapters[index].as_ref()) else {
                return Ok(());
            };
            adapter.backward(&assignment, record, output_gradient, input_gradient)
        };
        if let Some([_, gated]) = &inputs {
            self.down.add_gradient(&assignment, &rows, gated)?;
        }
        let (in_place, gated_gradient) =
            (split_columns(&gates_and_ups)?, empty_like(&rows, &[assignment.rows(), self.width])?);
        self.down.apply_transposed(&assignment, &rows, None, &gated_gradient)?;
        through_adapter(1, &rows, &gated_gradient)?;
        self.gated(&assignment, &in_place).backward(&gated_gradient, in_place.each_ref())?;
        if let Some(biases) = &self.biases {
            biases.add_down_gradient(&assignment, &rows)?;
            biases.add_gate_up_gradient(&assignment, &gates_and_ups)?;
        }

        // `rows` has served, and holds first the inputs and then their gradients.
        let parts = self.with_columns(&gates_and_ups)?;
        if let Some([input, _]) = &inputs {
            assignment.spread(input, &rows)?;
            parts.iter().try_for_each(|(stack, gradient)| stack.add_gradient(&assignment, gradient, &rows))?;
        }
        for (index, (stack, gradient)) in parts.iter().enumerate() {
            stack.apply_transposed(&assignment, gradient, (index > 0).then_some(&rows), &rows)?;
        }
        through_adapter(0, &gates_and_ups, &rows)?;
        Ok(rows)
    }

    fn gated<'a>(&'a self, assignment: &'a Assignment, [gates, ups]: &'a [Tensor; 2]) -> GatedActivation<'a> {
        let biases = self.biases.as_ref().map(|biases| biases.of_gates_and_ups(gates.device()));
        GatedActivation::new(self.activation, gates, ups).expert_biases(assignment, biases)
    }

    /// Each of the first products' weights, with its own outputs.
    fn with_columns(&self, gates_and_ups: &Tensor) -> Result<Vec<(&Stack, Tensor)>> {
        let width = 2 * self.width / self.gate_up.len();
        let columns = |index: usize| gates_and_ups.narrow(1, index * width, width);
        self.gate_up.iter().enumerate().map(|(index, stack)| Ok((stack, columns(index)?))).collect()
    }
}
