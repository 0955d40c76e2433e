//! The operations. Each folder has the arguments and their checks, the launch plan, the CPU's version, an f64 reference,
//! and the cases that hold the one against the other.

pub(crate) mod check;
pub(crate) mod counter_random;
pub(crate) mod host;
pub(crate) mod host_matrix;
pub(crate) mod maths;
pub(crate) mod plan;
pub(crate) mod rowwise;
pub(crate) mod spans;

pub(crate) mod attention;
pub(crate) mod column_sum;
pub(crate) mod convolution;
pub(crate) mod copy;
pub(crate) mod cross_entropy;
pub(crate) mod decode_attention;
pub(crate) mod delta_rule;
pub(crate) mod dropout;
pub(crate) mod embedding;
pub(crate) mod fill_normal;
pub(crate) mod gated_activation;
pub(crate) mod kv_cache;
pub(crate) mod matmul;
pub(crate) mod optimizer;
pub(crate) mod quant;
pub(crate) mod rms_norm;
pub(crate) mod rope;
pub(crate) mod router;
pub(crate) mod sample;
pub(crate) mod scale;
pub(crate) mod soft_cap;
mod watchdog;

use check::{Checker, Operands};
use host::Host;
use plan::Plan;

use crate::Result;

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

/// What a dispatch table may say of an op that has variants.
pub(crate) struct Tunable {
    pub op: &'static str,
    pub variants: &'static [&'static str],
    pub layouts: &'static [&'static str],
    /// Whether it fails when it cannot take a forced path. If not, it goes on as the tables say, since a model has no other
    /// way to decode.
    pub is_strict: bool,
}

pub(crate) const TUNABLES: [Tunable; 4] =
    [matmul::TUNABLE, attention::TUNABLE, quant::TUNABLE, decode_attention::TUNABLE];

pub(crate) fn tunable(op: &str) -> Option<Tunable> {
    TUNABLES.into_iter().find(|tunable| tunable.op == op)
}
