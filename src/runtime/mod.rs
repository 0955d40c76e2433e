//! What an op is made of, the runner that puts one on a device, and the copies that every op may need.

mod check;
mod communicator;
pub(crate) mod copy;
pub(crate) mod counter_random;
mod downloader;
pub(crate) mod host;
pub(crate) mod host_matrix;
pub(crate) mod maths;
pub(crate) mod plan;
pub(crate) mod rowwise;
mod transfer;
mod upload_ring;
mod watchdog;

pub(crate) use self::check::Operands;
pub use self::communicator::{Communicator, Traffic};
pub use self::downloader::{Download, Downloader};
pub(crate) use self::host::Host;
pub(crate) use self::plan::Plan;
use self::plan::Step;
pub use self::upload_ring::UploadRing;
use crate::checker::Checker;
use crate::device::Executor;
use crate::device::workers::apart_from_callers_tasks;
use crate::{Device, Result};

/// An operation's arguments. `Device::run` calls `plan` or `cpu` only once the operands and `check` have passed.
pub(crate) trait Op: Sync {
    const NAME: &'static str;

    /// Every tensor that the op touches. The runner sees to it that they are on its device, and that what is written
    /// overlaps nothing else.
    fn operands(&self) -> Operands<'_>;

    /// Refuses every shape, type and stride with which `plan` or `cpu` could leave the tensors.
    fn check(&self, check: Checker) -> Result<()>;

    fn plan(&self, plan: &mut Plan) -> Result<()>;

    fn cpu(&self, host: &Host) -> Result<()>;
}

impl Device {
    /// Checks an op and runs it. Its whole plan is made first, so an op that fails has launched nothing.
    pub(crate) fn run<O: Op>(&self, op: &O) -> Result<()> {
        let checker = Checker(O::NAME);
        checker.operands(self, &op.operands())?;
        op.check(checker)?;
        let Some(gpu) = self.gpu() else {
            let Executor::Cpu = self.executor() else { return Ok(()) };
            let lock = self.lock();
            let host = Host::new(&lock);
            return apart_from_callers_tasks(|| op.cpu(&host));
        };
        let mut plan = Plan::new(self, gpu, checker);
        op.plan(&mut plan)?;
        let Executor::Gpu(driver) = self.executor() else { return Ok(()) };
        let lock = self.lock();
        plan.steps().iter().try_for_each(|step| match step {
            Step::Clear(tensor) => tensor.clear(&lock),
            Step::Launch { module, kernel, grid, params, cost } => {
                // From this `lanefuse selftest` learns which kernel took the process down.
                tracing::trace!(target: "lanefuse::launch", "{}", kernel.name);
                // SAFETY: the plan has checked the argument's size, and the op's checks keep the kernel within its
                // tensors. Those and the plan's scratch are live now, and the stream orders any later use of their
                // memory after this.
                let launch =
                    || unsafe { driver.launch(module, kernel, *grid, std::ptr::from_ref(params.as_ref()).cast()) };
                self.profiled(driver, kernel.name, *cost, launch)
            }
        })
    }
}
