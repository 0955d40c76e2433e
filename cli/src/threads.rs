//! `--threads`, which every command that runs a model takes.

use anyhow::Result;
use clap::Args;

#[derive(Args, Clone)]
pub struct Threads {
    /// The CPU's threads; -1 for one on each core
    #[arg(long, short, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..=1024))]
    threads: i64,
}

impl Threads {
    /// This must come before any work is shared among threads.
    pub fn start(&self) -> Result<()> {
        if let Ok(threads @ 1..) = usize::try_from(self.threads) {
            rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?;
        }
        Ok(())
    }
}
