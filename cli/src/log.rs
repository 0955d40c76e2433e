//! Shows `tracing` events as plain lines on standard error.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::OnceLock;
use std::{fmt, io};

use anyhow::{Context, Result};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry};

static COPY: OnceLock<File> = OnceLock::new();
static RANK: OnceLock<usize> = OnceLock::new();

pub fn to_standard_error() {
    tracing_subscriber::registry().with(layer()).init();
}

/// From now on, errors name this rank of a run. Only rank 0 shows anything else.
pub fn speak_as_rank(rank: usize) {
    RANK.get_or_init(|| rank);
}

/// From now on, lines are added to the file at `path` too.
pub fn copy_to(path: &Path) -> Result<()> {
    let file = File::options().create(true).append(true).open(path);
    let file = file.with_context(|| format!("cannot write the log to {}", path.display()))?;
    COPY.get_or_init(|| file);
    Ok(())
}

pub fn layer() -> impl Layer<Registry> {
    // Its report of a failed write would go to the same closed stream, and panic.
    let layer = tracing_subscriber::fmt::layer().with_writer(|| Destinations).log_internal_errors(false);
    layer.event_format(Plain).with_filter(LevelFilter::INFO)
}

struct Destinations;

impl Write for Destinations {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let copied = COPY.get().map_or(Ok(()), |mut file| file.write_all(line));
        io::stderr().write_all(line).and(copied).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Plain {
    fn format_event(&self, context: &FmtContext<S, N>, mut line: Writer, event: &Event) -> fmt::Result {
        let level = *event.metadata().level();
        match RANK.get() {
            Some(rank) if level == Level::ERROR => write!(line, "rank {rank}: ")?,
            Some(1..) => return Ok(()),
            _ => {}
        }
        line.write_str(match level {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        })?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
