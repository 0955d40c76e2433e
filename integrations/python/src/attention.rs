//! Attention's two passes.

use lanefuse::{Attention, Sequences, Tensor};
use pyo3::prelude::*;

use crate::device::{Device, View, exception, run};

/// What both passes take.
#[derive(FromPyObject)]
pub struct Arguments(
    /// The queries, the keys and the values.
    [View; 3],
    /// The sinks.
    Option<View>,
    /// The offsets of the queries and of the keys, and the most queries and keys in a sequence.
    Option<([View; 2], usize, usize)>,
    /// The scale.
    f32,
    /// The left window and the right one.
    (Option<usize>, Option<usize>),
    /// The soft cap.
    Option<f32>,
);

impl Arguments {
    fn run(
        &self,
        python: Python,
        device: &Device,
        pass: impl FnOnce(Attention) -> lanefuse::Result<()> + Send,
    ) -> PyResult<()> {
        let Self(inputs, sinks, packing, scale, (left, right), soft_cap) = self;
        let [queries, keys, values] = device.tensors(inputs)?;
        let sinks = sinks.as_ref().map(|sinks| device.tensor(sinks)).transpose()?;
        let sequences = packing.as_ref().map(|(offsets, max_queries, max_keys)| {
            let [of_queries, of_keys] = device.tensors(offsets)?;
            Sequences::from_offsets(&of_queries, &of_keys, *max_queries, *max_keys).map_err(exception)
        });
        let sequences = sequences.transpose()?;

        let attention = Attention::new(&queries, &keys, &values).scale(*scale).soft_cap(*soft_cap).natural_log(true);
        let attention = attention.left_window(*left).right_window(*right).sinks(sinks.as_ref());
        let attention = sequences.as_ref().map_or(attention, |sequences| attention.sequences(sequences));
        run(python, || pass(attention))
    }
}

/// `results` are the output and the log sums.
#[pyfunction]
pub fn attention_forward(python: Python, device: &Device, arguments: Arguments, results: [View; 2]) -> PyResult<()> {
    let [out, log_sums] = device.tensors(&results)?;
    arguments.run(python, device, |attention| attention.forward(&out, &log_sums))
}

/// `saved` are the output, the log sums and the output's gradient. `gradients` are those of the queries, the keys and the
/// values.
#[pyfunction]
pub fn attention_backward(
    python: Python,
    device: &Device,
    arguments: Arguments,
    saved: [View; 3],
    gradients: [View; 3],
    of_sinks: Option<View>,
) -> PyResult<()> {
    let [out, log_sums, out_gradient] = device.tensors(&saved)?;
    let [of_queries, of_keys, of_values] = &device.tensors(&gradients)?;
    let of_sinks: Option<Tensor> = of_sinks.map(|view| device.tensor(&view)).transpose()?;
    arguments.run(python, device, |attention| match &of_sinks {
        Some(of_sinks) => {
            attention.backward_with_sinks(&out, &log_sums, &out_gradient, [of_queries, of_keys, of_values, of_sinks])
        }
        None => attention.backward(&out, &log_sums, &out_gradient, [of_queries, of_keys, of_values]),
    })
}
