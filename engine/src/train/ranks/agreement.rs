//! Ranks that differ in their data, settings or version would sum gradients that do not belong together.

use serde_json::{Value, json};

use super::Ranks;
use crate::train::state::Own;
use crate::train::{Job, Saving};
use crate::{Error, Result, Setting};

impl Ranks {
    /// Refuses the run unless all ranks have the same `facts`. Each key names its fact in the message.
    pub(in crate::train) fn agree(&self, facts: Value) -> Result<()> {
        difference(&self.gather(facts)?).map_or(Ok(()), |message| Err(Error::Ranks(message)))
    }

    /// Compares all that decides the numbers of `job`, or the order of its exchanges.
    pub(in crate::train) fn agree_on_job(&self, job: &Job, own: &Own) -> Result<()> {
        let saving = match job.saving {
            Saving::Never => json!("never"),
            Saving::EachEpoch => json!("each epoch"),
            Saving::Steps(steps) => json!(steps),
        };
        let mut facts = json!({
            "the digest of the rows": own.data_digest, "the digest of the evaluation rows": own.eval_digest,
            "the digest of the model": own.model_digest, "the checksum of the adapter": own.adapter_checksum,
            "the number of steps": job.total_steps(), "the interval between checkpoints": saving,
        });
        let mut settings = json!(own.settings);
        settings["shard"] = job.settings.shard.into();
        settings["eval_steps"] = job.eval_steps.into();
        settings["load_best_model_at_end"] = job.load_best_model_at_end.into();
        for (name, value) in settings.as_object().into_iter().flatten() {
            facts[Setting(name).to_string()] = value.clone();
        }
        self.agree(facts)?;
        let targets = self.gather(job.device.target().map(String::from))?;
        if !job.settings.shard && targets.iter().any(|target| *target != targets[0]) {
            tracing::warn!(
                "the ranks' GPUs are of different kinds, so rounding can make their copies of the weights drift apart; \
                 with {} they stay equal",
                Setting("shard")
            );
        }
        Ok(())
    }
}

/// How the first rank that differs from rank 0 does so.
fn difference(facts: &[Value]) -> Option<String> {
    let (rank, other) = facts.iter().enumerate().find(|(_, other)| **other != facts[0])?;
    let differing = facts[0].as_object().into_iter().flatten().filter(|&(name, value)| *value != other[name]);
    let lines =
        differing.map(|(name, value)| format!("{name} is {value} on rank 0 and {} on rank {rank}", other[name]));
    let lines = Vec::from_iter(lines).join("; ");
    Some(format!("the ranks differ: {lines}. Give each the same release, command and files"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rank_and_the_fact_that_differ_are_named() {
        let facts = ["0.1.0", "0.1.0", "0.2.0"].map(|version| json!({"the seed": 1, "the version": version}));
        assert_eq!(difference(&facts[..2]), None);
        let message = difference(&facts).unwrap();
        assert!(message.contains(r#": the version is "0.1.0" on rank 0 and "0.2.0" on rank 2. "#), "{message}");
    }
}
