//! What can go wrong.

use std::path::PathBuf;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. Each message names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device does not exist, or its runtime cannot be loaded.
    #[error("cannot open device `{device}`: {reason}")]
    #[non_exhaustive]
    DeviceUnavailable {
        /// The name that was asked for.
        device: String,
        /// The cause and the remedy.
        reason: String,
    },

    /// A shape, type, stride or device does not suit the operation. Nothing was changed.
    #[error("{op}: {reason}")]
    #[non_exhaustive]
    InvalidArgument {
        /// The operation.
        op: &'static str,
        /// Which argument is wrong, and how.
        reason: String,
    },

    /// The arguments make sense but lie past a limit of the kernels. Nothing was changed.
    #[error("{op}: {reason}")]
    #[non_exhaustive]
    Unsupported {
        /// The operation.
        op: &'static str,
        /// The limit.
        reason: String,
    },

    /// The path or variant that was forced cannot run this operation on this device.
    #[error("{requested} cannot run {problem} on {target}; the variants that can are {}", legal.join(", "))]
    #[non_exhaustive]
    IllegalOverride {
        /// What was forced.
        requested: String,
        /// The operation and its shape.
        problem: String,
        /// The device's target.
        target: &'static str,
        /// The variants that could have run.
        legal: Vec<&'static str>,
    },

    /// The device, or the limit set on it, has too little memory.
    #[error("out of memory on {device}: {} more are needed, with {} in use{}", size(*.requested), size(*.in_use),
        .limit.map(|limit| format!(" of {}", size(limit))).unwrap_or_default())]
    #[non_exhaustive]
    OutOfMemory {
        /// The device's name.
        device: String,
        /// The bytes of the allocation that failed.
        requested: usize,
        /// The bytes that tensors held at the time.
        in_use: usize,
        /// The device's memory, or the limit if that is less; `None` for the CPU without a limit.
        limit: Option<usize>,
    },

    /// A dispatch table cannot be read or written.
    #[error("dispatch table {}: {reason}", path.display())]
    #[non_exhaustive]
    Table {
        /// The file.
        path: PathBuf,
        /// The cause and the remedy.
        reason: String,
    },

    /// The GPU's runtime reported an error. After a kernel's fault the device is unusable until the process restarts.
    #[error("{call} failed with error {code}: {description}")]
    #[non_exhaustive]
    Driver {
        /// What was being done.
        call: String,
        /// The runtime's own code.
        code: i32,
        /// The runtime's own words for it.
        description: String,
    },
}

fn size(bytes: usize) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mebibytes if mebibytes < 1024.0 => format!("{mebibytes:.1} MiB"),
        mebibytes => format!("{:.2} GiB", mebibytes / 1024.0),
    }
}
