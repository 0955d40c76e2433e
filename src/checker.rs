//! Errors that name the op whose arguments are wrong.

use crate::Error;

/// Returns an `InvalidArgument` with the message unless the condition holds.
macro_rules! ensure {
    ($checker:expr, $condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($checker.invalid(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;

/// Holds the op's name.
#[derive(Clone, Copy)]
pub struct Checker(pub &'static str);

impl Checker {
    pub fn invalid(self, reason: String) -> Error {
        Error::InvalidArgument { op: self.0, reason }
    }

    pub fn unsupported(self, reason: String) -> Error {
        Error::Unsupported { op: self.0, reason }
    }
}
