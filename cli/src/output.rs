//! Standard output. `println!` panics when the reader has gone, so commands print through here.

use std::io::{self, Write};

use anyhow::{Context, Result};

/// Writes `text` and flushes it. A reader that has stopped reading, as `head` does, is no error.
pub fn print(text: &str) -> Result<()> {
    let mut output = io::stdout().lock();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}
