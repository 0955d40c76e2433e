//! The output folder and the checkpoints in it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::tensorboard::is_folder_of_events;
use crate::formats::atomic;
use crate::system::lock_folder;
use crate::{Error, Result, Setting};

const CHECKPOINT_PREFIX: &str = "checkpoint-";
/// Is there while a run without checkpoints writes its result, to show whose files are left if it is killed.
const UNFINISHED: &str = ".lanefuse-unfinished";

/// Which checkpoint to go on from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resume {
    /// The output folder's latest. If it has none yet, the run starts from the beginning.
    Latest,
    /// This folder.
    From(PathBuf),
}

pub struct OutputFolder {
    pub path: PathBuf,
    /// Keeps a second run out, and goes with the process.
    lock: Option<File>,
    /// Whether the folder did not exist when it was inspected.
    is_new: bool,
}

impl OutputFolder {
    /// Changes nothing, and returns the checkpoint to go on from too. Earlier work may be in the folder only if this run
    /// resumes it.
    pub fn inspect(path: &Path, resume: Option<&Resume>) -> Result<(Self, Option<PathBuf>)> {
        let mut folder = Self { path: path.into(), lock: None, is_new: !path.exists() };
        folder.lock()?;
        let checkpoints = folder.checkpoints()?;
        let start = match resume {
            Some(Resume::From(checkpoint)) => Some(checkpoint.clone()),
            Some(Resume::Latest) => checkpoints.last().map(|(_, path)| path.clone()),
            None => None,
        };
        let real = |path: &Path| fs::canonicalize(path).map_err(Error::io("open the checkpoint", path));
        let real_start = start.as_deref().map(real).transpose()?;
        let resumes_here = checkpoints.iter().any(|(_, own)| real(own).ok() == real_start);
        let starts_again = resume.is_some() && checkpoints.is_empty() && path.join(UNFINISHED).exists();
        if !resumes_here && !starts_again {
            folder.refuse_earlier_work()?;
        }
        Ok((folder, start))
    }

    /// For a rank that only reads it.
    pub fn unclaimed(path: &Path) -> Self {
        Self { path: path.into(), lock: None, is_new: false }
    }

    /// Makes the folder and takes it over, so that a place that cannot be written shows before any work is done.
    pub fn claim(&mut self) -> Result<()> {
        let failed = Error::io("write to", &self.path);
        fs::create_dir_all(&self.path).and_then(|()| tempfile::tempfile_in(&self.path)).map_err(failed)?;
        if self.is_new {
            // Another run may have come, or come and gone, while this one's model was downloaded.
            self.lock()?;
            self.refuse_earlier_work()?;
        }
        atomic::remove_partial_writes(&self.path)
    }

    fn lock(&mut self) -> Result<()> {
        self.lock = match self.lock.take().map_or_else(|| lock_folder(&self.path), Ok) {
            Err(fs::TryLockError::WouldBlock) => {
                return Err(Error::file(
                    &self.path,
                    format!("another run is writing here; choose another {}", Setting("output_dir")),
                ));
            }
            // The folder may not exist yet, and not every file system locks.
            locked => locked.ok(),
        };
        Ok(())
    }

    /// Hidden files, such as a file manager's or an unfinished write, are no work, and no output has such a name. Nor are
    /// the events of a run that was killed before its first checkpoint.
    fn refuse_earlier_work(&self) -> Result<()> {
        let is_no_work =
            |name: &String| name.starts_with('.') || name == "lost+found" || is_folder_of_events(&self.path.join(name));
        if self.names()?.iter().all(is_no_work) {
            return Ok(());
        }
        let cannot_resume = self.checkpoints()?.is_empty() && !self.path.join(UNFINISHED).exists();
        let or_resume = if cannot_resume {
            String::new()
        } else {
            format!(", or go on with {}", Setting("resume_from_checkpoint"))
        };
        Err(Error::file(
            &self.path,
            format!("is not empty; choose another {}, or empty it{or_resume}", Setting("output_dir")),
        ))
    }

    /// Comes before the result's files are written.
    pub fn begin_result(&self) -> Result<()> {
        if self.checkpoints()?.is_empty() { atomic::write_bytes(&self.path.join(UNFINISHED), b"") } else { Ok(()) }
    }

    /// Comes after the last of them.
    pub fn end_result(&self) -> Result<()> {
        let path = self.path.join(UNFINISHED);
        if path.exists() { fs::remove_file(&path).map_err(Error::io("remove", &path)) } else { Ok(()) }
    }

    pub fn checkpoint(&self, step: usize) -> PathBuf {
        checkpoint_in(&self.path, step)
    }

    /// Each with its step, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<(usize, PathBuf)>> {
        let step = |name: &String| name.strip_prefix(CHECKPOINT_PREFIX)?.parse().ok();
        let mut steps: Vec<usize> = self.names()?.iter().filter_map(step).collect();
        // A copy named `checkpoint-007` is the user's own.
        steps.retain(|&step| self.checkpoint(step).is_dir());
        steps.sort_unstable();
        steps.dedup();
        Ok(steps.into_iter().map(|step| (step, self.checkpoint(step))).collect())
    }

    /// Of the checkpoints up to `step`, keeps `count`: the latest ones and the `best`. As in transformers, the very latest
    /// stays beside the best even if that makes two. Later ones are from before a resumption, and stay.
    pub fn keep_only(&self, count: usize, step: usize, best: Option<usize>) -> Result<()> {
        let mut steps = Vec::from_iter(self.checkpoints()?.into_iter().map(|(saved, _)| saved));
        steps.retain(|&saved| saved <= step);
        let excess = steps.len().saturating_sub(count);
        steps.pop();
        steps.into_iter().filter(|&saved| Some(saved) != best).take(excess).for_each(|old| self.remove_checkpoint(old));
        Ok(())
    }

    /// Removes the checkpoint of `step`, if there is one.
    pub fn remove_checkpoint(&self, step: usize) {
        let path = self.checkpoint(step);
        // On Windows a checkpoint that somebody is trying out cannot be removed, which is no reason to end the run.
        if path.is_dir()
            && let Err(error) = atomic::remove_folder(&path)
        {
            tracing::warn!("{error}");
        }
    }

    fn names(&self) -> Result<Vec<String>> {
        if !self.path.exists() {
            return Ok(Vec::new());
        }
        let names =
            |entries: fs::ReadDir| entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect();
        fs::read_dir(&self.path).and_then(names).map_err(Error::io("list", &self.path))
    }
}

/// Where the output folder `folder` has the checkpoint of `step`.
pub fn checkpoint_in(folder: &Path, step: usize) -> PathBuf {
    folder.join(format!("{CHECKPOINT_PREFIX}{step}"))
}

/// The latest checkpoint in the output folder `folder`, if one can be found.
pub fn latest_checkpoint(folder: &Path) -> Option<PathBuf> {
    Some(OutputFolder::unclaimed(folder).checkpoints().ok()?.pop()?.1)
}
