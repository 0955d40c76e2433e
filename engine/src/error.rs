//! The engine's error type. Each message stands alone: it names the place, the cause and, if there is one, the remedy.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::remedy::{Setting, Shortage};

/// A result whose error is the engine's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the engine could not do something. Its message names the cause and, if there is one, the remedy.
///
/// Its variants are not promised, and nor is the wording. The methods tell the causes that a program can act on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows what its fields hold")]
pub enum Error {
    /// The operating system refused to read or write a file.
    #[doc(hidden)]
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },

    /// A file is damaged, or asks for something that is not supported.
    #[doc(hidden)]
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },

    /// A tensor is missing, damaged or not of the expected shape.
    #[doc(hidden)]
    #[error("{}: tensor {name:?} {problem}", path.display())]
    Tensor { path: PathBuf, name: String, problem: String },

    /// A row of a dataset cannot be used.
    #[doc(hidden)]
    #[error("{}, {position}: {problem}", path.display())]
    Row { path: PathBuf, position: Position, problem: String },

    /// A model cannot be found, or lacks a part.
    #[doc(hidden)]
    #[error("model {model:?}: {problem}")]
    Model { model: String, problem: String },

    /// A setting is out of its range.
    #[doc(hidden)]
    #[error("{0}")]
    Setting(String),

    /// A run does not fit in memory.
    #[doc(hidden)]
    #[error("too little memory: {0}")]
    Memory(Box<Shortage>),

    /// The chat template is missing, is broken, or rejects a conversation.
    #[doc(hidden)]
    #[error("{0}")]
    Template(String),

    /// The tokenizer failed on some text or some ids.
    #[doc(hidden)]
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),

    /// A prompt leaves no room for a reply.
    ///
    /// Agents look for these words of llama-server's, and then shorten their history.
    #[doc(hidden)]
    #[error(
        "the request ({tokens} tokens) exceeds the available context size ({context} tokens); shorten it, or raise \
         {}",
        Setting("ctx_size")
    )]
    PromptTooLong { tokens: usize, context: usize },

    /// The engine panicked, which is a fault of its own.
    #[doc(hidden)]
    #[error("an internal error stopped this request; standard error has the details")]
    Internal,

    /// Whoever asked for the work has left.
    #[doc(hidden)]
    #[error("the request was cancelled")]
    Cancelled,

    /// Training or generation reached a number that is not finite.
    #[doc(hidden)]
    #[error("{0}")]
    Diverged(String),

    /// The processes of a run differ, or cannot reach each other.
    #[doc(hidden)]
    #[error("{0}")]
    Ranks(String),

    /// The device or a kernel failed.
    #[doc(hidden)]
    #[error(transparent)]
    Device(#[from] lanefuse::Error),
}

impl Error {
    /// Whether a prompt leaves no room for a reply in the context. A shorter one would do.
    pub fn is_prompt_too_long(&self) -> bool {
        matches!(self, Self::PromptTooLong { .. })
    }

    /// Whether a model or a run does not fit in the memory of the device or of the host.
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Memory(_) | Self::Device(lanefuse::Error::OutOfMemory { .. }))
    }

    /// For `map_err`: the error of failing to `action` (a verb, such as "read") the file at `path`.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.into(), cause }
    }

    pub(crate) fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File { path: path.into(), problem: problem.into() }
    }

    pub(crate) fn tensor(path: &Path, name: &str, problem: impl Into<String>) -> Self {
        Self::Tensor { path: path.into(), name: name.into(), problem: problem.into() }
    }
}

/// Where a row is in its file. Rows and lines count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// Its number among the rows.
    pub row: usize,
    /// The line that it starts on, in a text file.
    pub line: Option<usize>,
}

impl Position {
    pub(crate) fn error(self, path: &Path, problem: impl Into<String>) -> Error {
        Error::Row { path: path.into(), position: self, problem: problem.into() }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.line {
            Some(line) if line == self.row => write!(f, "line {line}"),
            Some(line) => write!(f, "row {} (line {line})", self.row),
            None => write!(f, "row {}", self.row),
        }
    }
}
