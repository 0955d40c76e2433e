//! Some chat templates print today's date. A run writes all of its rows on the date on which it began, so that they are
//! the same rows when it is resumed.

use std::path::Path;

use chrono::{Local, NaiveDate};

use super::output::{Resume, latest_checkpoint};
use super::state::State;

/// The date of the checkpoint that the run goes on from, or else today's. A checkpoint that cannot be read is refused
/// later, when the run starts.
pub fn date_of_run(output: &Path, resume: Option<&Resume>) -> NaiveDate {
    let stored = resume.and_then(|resume| {
        let folder = match resume {
            Resume::Latest => latest_checkpoint(output)?,
            Resume::From(folder) => folder.clone(),
        };
        State::read(&folder).ok()?.own.date?.parse().ok()
    });
    stored.unwrap_or_else(|| Local::now().date_naive())
}
