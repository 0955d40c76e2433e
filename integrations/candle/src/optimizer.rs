//! AdamW and Adafactor as candle optimisers.

use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, DType, Error, InplaceOp2, Layout, Result, Var, bail};
use candle_nn::{Optimizer, ParamsAdamW};
use lanefuse::{Algorithm, Parameter};

use crate::backend::Memory;
use crate::views::{SharedDevice, check_layout};

/// Takes the place of `candle_nn::AdamW`, with the same settings. It updates each variable where it lies, in one pass.
///
/// Variables are f32 or bf16, and so are their moments. bf16 is rounded stochastically, so that updates too small for it
/// still add up. A step leaves alone a variable that has no gradient.
///
/// ```
/// # use candle_core::{Device, Var};
/// use candle_nn::{Optimizer, ParamsAdamW};
///
/// let weight = Var::new(&[1f32, -1.], &Device::Cpu)?;
/// let params = ParamsAdamW { lr: 0.25, weight_decay: 0.0, ..ParamsAdamW::default() };
/// let mut optimizer = lanefuse_candle::AdamW::new(vec![weight.clone()], params)?;
///
/// optimizer.backward_step(&weight.sqr()?.sum_all()?)?;
/// assert!((weight.to_vec1::<f32>()?[0] - 0.75).abs() < 1e-5);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct AdamW(Updater);

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(vars: Vec<Var>, ParamsAdamW { lr, beta1, beta2, eps, weight_decay }: ParamsAdamW) -> Result<Self> {
        let algorithm = lanefuse::AdamW::new().betas(beta1 as f32, beta2 as f32).epsilon(eps as f32);
        Updater::new(vars, algorithm.into(), lr, weight_decay).map(Self)
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        self.0.step(gradients)
    }

    fn learning_rate(&self) -> f64 {
        self.0.learning_rate
    }

    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.0.learning_rate = learning_rate;
    }
}

/// The settings of [`Adafactor`].
#[derive(Clone, Debug)]
pub struct ParamsAdafactor {
    /// The learning rate. The default is 0.001.
    pub lr: f64,
    /// Each step multiplies the weights by `1 - lr * weight_decay`. The default is 0.
    pub weight_decay: f64,
}

impl Default for ParamsAdafactor {
    fn default() -> Self {
        Self { lr: 1e-3, weight_decay: 0.0 }
    }
}

/// Adafactor as [`lanefuse::Adafactor::new`] defines it, whose state is only a row and a column for each matrix.
///
/// It takes the same variables as [`AdamW`], and treats them alike.
///
/// ```
/// # use candle_core::{Device, Var};
/// use candle_nn::Optimizer;
/// use lanefuse_candle::{Adafactor, ParamsAdafactor};
///
/// let weight = Var::new(&[[1f32, 1.], [1., 1.]], &Device::Cpu)?;
/// let mut optimizer = Adafactor::new(vec![weight.clone()], ParamsAdafactor { lr: 0.25, ..Default::default() })?;
///
/// optimizer.backward_step(&weight.sqr()?.sum_all()?)?;
/// assert!((weight.to_vec2::<f32>()?[0][0] - 0.75).abs() < 1e-5);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Adafactor(Updater);

impl Optimizer for Adafactor {
    type Config = ParamsAdafactor;

    fn new(vars: Vec<Var>, ParamsAdafactor { lr, weight_decay }: ParamsAdafactor) -> Result<Self> {
        Updater::new(vars, lanefuse::Adafactor::new().into(), lr, weight_decay).map(Self)
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        self.0.step(gradients)
    }

    fn learning_rate(&self) -> f64 {
        self.0.learning_rate
    }

    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.0.learning_rate = learning_rate;
    }
}

/// What both optimisers are.
#[derive(Debug)]
struct Updater {
    variables: Vec<Variable>,
    algorithm: Algorithm,
    learning_rate: f64,
    weight_decay: f32,
    /// One count for all variables, as in candle's AdamW.
    steps: u64,
}

#[derive(Debug)]
struct Variable {
    state: Vec<lanefuse::Tensor>,
    device: SharedDevice,
    var: Var,
}

impl Updater {
    fn new(vars: Vec<Var>, algorithm: Algorithm, learning_rate: f64, weight_decay: f64) -> Result<Self> {
        let mut variables: Vec<Variable> = Vec::new();
        // Integers never get a gradient.
        let is_trained = |var: &Var| var.dtype().is_float() && var.elem_count() > 0;
        for (index, var) in vars.into_iter().enumerate().filter(|(_, var)| is_trained(var)) {
            let (storage, layout) = var.storage_and_layout();
            if !layout.is_contiguous() {
                bail!("variable {index} is not contiguous");
            }
            let dtype = match var.dtype() {
                DType::F32 => lanefuse::DType::F32,
                DType::BF16 => lanefuse::DType::BF16,
                other => bail!("variable {index} is {}, but lanefuse's optimisers take f32 and bf16", other.as_str()),
            };
            check_layout(&*storage, layout)?;
            drop(storage);
            let known =
                variables.iter().map(|other| &other.device).find(|known| known.candle.same_device(var.device()));
            let device = known.map_or_else(|| SharedDevice::new(var.device()), |known| Ok(known.clone()))?;
            let parts = algorithm.state_layout(dtype, var.dims()).into_iter();
            let state = parts.map(|part| lanefuse::Tensor::zeros(&device.lanefuse, part.dtype, &[part.len]));
            variables.push(Variable {
                state: state.collect::<lanefuse::Result<_>>().map_err(Error::wrap)?,
                device,
                var,
            });
        }
        let updater = Self { variables, algorithm, learning_rate, weight_decay: weight_decay as f32, steps: 0 };
        updater.check_settings().map_err(Error::wrap)?;
        Ok(updater)
    }

    /// Takes a step on a spare number, so that lanefuse refuses bad settings now and not at the first real step.
    fn check_settings(&self) -> lanefuse::Result<()> {
        let cpu = lanefuse::Device::cpu();
        let zero = || lanefuse::Tensor::zeros(&cpu, lanefuse::DType::F32, &[1]);
        self.update(Parameter::new(&zero()?, &zero()?), 0)
    }

    /// candle makes new gradients at every step, and locks one variable at a time for writing. So each update has an
    /// optimiser of its own, over state that lasts.
    fn update(&self, parameter: Parameter, seed: u64) -> lanefuse::Result<()> {
        let mut optimizer =
            lanefuse::Optimizer::new(&[parameter.weight_decay(self.weight_decay)], self.algorithm)?.seed(seed);
        optimizer.set_steps(self.steps);
        optimizer.step(self.learning_rate as f32, None)
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        // All are checked first, so that a wrong one does not leave the step half taken.
        let mut updates = Vec::new();
        for (seed, variable @ Variable { var, .. }) in (0..).zip(&self.variables) {
            let Some(gradient) = gradients.get(var) else { continue };
            if (gradient.dims(), gradient.dtype()) != (var.dims(), var.dtype())
                || !gradient.device().same_device(var.device())
            {
                let [found, wanted] = [gradient, var]
                    .map(|of| format!("{:?} of {} on {:?}", of.dims(), of.dtype().as_str(), of.device()));
                bail!("a gradient is {found}, but its variable is {wanted}");
            }
            let gradient = gradient.contiguous()?;
            let (storage, layout) = gradient.storage_and_layout();
            check_layout(&*storage, layout)?;
            drop(storage);
            updates.push((Update { updater: self, variable, seed }, gradient));
        }
        updates.into_iter().try_for_each(|(update, gradient)| update.variable.var.inplace_op2(&gradient, &update))?;
        self.steps += 1;
        Ok(())
    }
}

/// One variable's share of a step. candle runs it with the locks of the variable and the gradient.
struct Update<'a> {
    updater: &'a Updater,
    variable: &'a Variable,
    /// Each variable has its own, or all would be rounded with the same noise.
    seed: u64,
}

impl Update<'_> {
    fn run<M: Memory>(&self, weight: &mut M, layout: &Layout, gradient: &M, gradient_layout: &Layout) -> Result<()> {
        let Variable { state, device, var } = self.variable;
        let (layout, gradient_layout) = (&as_matrices(layout), &as_matrices(gradient_layout));
        // SAFETY: both buffers are of the variable's type and device, and were checked to be contiguous and to cover their
        // layouts. They are borrowed until the views are dropped, the weight exclusively, and an optimiser only reads the
        // gradient.
        let parameter = unsafe {
            let gradient = device.view(gradient.pointer()?.cast_mut(), var.dtype(), gradient_layout)?;
            Parameter::new(&device.view(weight.pointer_mut()?, var.dtype(), layout)?, &gradient)
        };
        self.updater.update(parameter.state(state), self.seed).map_err(Error::wrap)?;
        // Marks the read and the write.
        gradient.pointer().and(weight.pointer_mut()).map(drop)
    }
}

/// A contiguous layout with all axes before the last two as one, since lanefuse takes no more than four.
fn as_matrices(layout: &Layout) -> Layout {
    match *layout.dims() {
        [ref batches @ .., rows, columns] => {
            Layout::contiguous_with_offset((batches.iter().product::<usize>(), rows, columns), layout.start_offset())
        }
        _ => layout.clone(),
    }
}

impl InplaceOp2 for Update<'_> {
    fn name(&self) -> &'static str {
        "lanefuse's optimiser"
    }

    fn cpu_fwd(
        &self,
        weight: &mut CpuStorage,
        layout: &Layout,
        gradient: &CpuStorage,
        gradient_layout: &Layout,
    ) -> Result<()> {
        self.run(weight, layout, gradient, gradient_layout)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        weight: &mut candle_core::CudaStorage,
        layout: &Layout,
        gradient: &candle_core::CudaStorage,
        gradient_layout: &Layout,
    ) -> Result<()> {
        self.run(weight, layout, gradient, gradient_layout)
    }
}
