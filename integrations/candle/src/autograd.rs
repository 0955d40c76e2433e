//! Puts a result of lanefuse's into candle's graph, with the function that computes its inputs' gradients.

use std::sync::Mutex;

use candle_core::{CpuStorage, CudaStorage, CustomOp3, Layout, Result, Shape, Storage, Tensor, bail};

use crate::views::Output;

/// The gradient of each input that needs one.
pub type Gradients = [Option<Output>; 3];

/// Makes `result`, which the op `name` has computed from `inputs`, a tensor that candle can differentiate. `backward`
/// gets the inputs, the result and the result's gradient.
pub fn record(
    name: &'static str,
    inputs: [&Tensor; 3],
    result: Output,
    backward: impl Fn([&Tensor; 3], &Tensor, &Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    let node = Node { name, result: Mutex::new(Some(result.into_storage()?)), backward: Box::new(backward) };
    inputs[0].apply_op3(inputs[1], inputs[2], node)
}

type Backward = dyn Fn([&Tensor; 3], &Tensor, &Tensor) -> Result<Gradients> + Send + Sync;

/// A custom op whose forward pass is done already, in the same way on every device, and only hands over its result.
struct Node {
    name: &'static str,
    result: Mutex<Option<(Storage, Shape)>>,
    backward: Box<Backward>,
}

impl Node {
    fn take_result(&self) -> Option<(Storage, Shape)> {
        self.result.lock().ok()?.take()
    }
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let Some((Storage::Cpu(storage), shape)) = self.take_result() else { bail!("{} has no result", self.name) };
        Ok((storage, shape))
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let Some((Storage::Cuda(storage), shape)) = self.take_result() else { bail!("{} has no result", self.name) };
        Ok((storage, shape))
    }

    fn bwd(
        &self,
        first: &Tensor,
        second: &Tensor,
        third: &Tensor,
        result: &Tensor,
        result_gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let (name, inputs) = (self.name, [first, second, third]);
        // Outside the graph, a gradient would pass for a constant, and a second derivative would be wrong in silence.
        let in_graph = |gradient| {
            record(name, [result, result_gradient, result], gradient, move |_, _, _| {
                bail!("{name} has no second derivative")
            })
        };
        let [first, second, third] =
            (self.backward)(inputs, result, result_gradient)?.map(|gradient| gradient.map(in_graph).transpose());
        Ok((first?, second?, third?))
    }
}
