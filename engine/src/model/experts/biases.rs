//! The biases of the routed experts. The activation adds those of the gates and ups, and the weighted sum those of the
//! downs, so none costs a pass over the rows.

use lanefuse::internal::Assignment;
use lanefuse::{Device, Tensor};

use crate::Result;
use crate::architecture::WeightId;
use crate::model::builder::Builder;
use crate::model::feed_forward::split_columns;
use crate::model::tensors::moved;
use crate::model::weight::Weight;

pub struct Biases {
    /// Like their matrices, they are together or apart.
    gate_up: Vec<Weight>,
    pub down: Weight,
    /// Those of the gates and those of the ups, on each device that may compute the experts.
    halves: Vec<[Tensor; 2]>,
}

impl Biases {
    /// The biases of `matrices`, of which the downs come last. They are small, and so stay on the device in any case.
    pub fn new(builder: &mut Builder, matrices: &[WeightId], host: Option<&Device>) -> Result<Self> {
        let mut gate_up = matrices.iter().map(|id| builder.weight(&[id.bias()])).collect::<Result<Vec<_>>>()?;
        let down = gate_up.pop().expect("it came last");
        let halves_on = |device: &Device| match &gate_up[..] {
            [gates, ups] => Ok([moved(gates.value.clone(), device)?, moved(ups.value.clone(), device)?]),
            both => split_columns(&moved(both[0].value.clone(), device)?),
        };
        let halves = [down.value.device()].into_iter().chain(host).map(halves_on).collect::<Result<_>>()?;
        Ok(Self { gate_up, down, halves })
    }

    pub fn of_gates_and_ups(&self, device: &Device) -> [&Tensor; 2] {
        self.halves.iter().find(|[gates, _]| gates.device() == device).expect("the experts run there").each_ref()
    }

    /// Adds the gradient of the downs' outputs to that of their biases, if those are trained.
    pub fn add_down_gradient(&self, assignment: &Assignment, rows: &Tensor) -> Result<()> {
        Ok(self.down.gradient.iter().try_for_each(|sums| assignment.add_by_expert(rows, sums))?)
    }

    /// The same for the gates and ups, which lie side by side in `rows`.
    pub fn add_gate_up_gradient(&self, assignment: &Assignment, rows: &Tensor) -> Result<()> {
        for (index, sums) in self.gate_up.iter().filter_map(|bias| bias.gradient.as_ref()).enumerate() {
            let width = sums.shape()[1];
            assignment.add_by_expert(&rows.narrow(1, index * width, width)?, sums)?;
        }
        Ok(())
    }
}
