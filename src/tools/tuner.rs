//! Runs the search on a real GPU, and keeps what it finds in the user's table.

use std::path::Path;
use std::time::Duration;

use super::search::{Finding, Trials, search};
use super::{Timing, Workload, has_true_clock, pin_variant};
use crate::checker::Checker;
use crate::dispatch::table::{Row, Source};
use crate::dispatch::user_table::UserTable;
use crate::dispatch::{Decision, user_table_path};
use crate::{Device, Error, Result};

const CHECK: Checker = Checker("autotune");
const WARM_UP: Duration = Duration::from_millis(20);
const ROUNDS: usize = 11;

/// The workloads that fall into one row of a table.
struct Bucket {
    /// With the variant that the shipped table picks for the first workload.
    row: Row,
    default: &'static str,
    legal: Vec<&'static str>,
    workloads: Vec<Workload>,
}

/// Tunes one row of the user's table for each item that is taken from it. The table is saved after every row, so
/// stopping early loses nothing.
pub struct Tuner {
    device: Device,
    table: UserTable,
    date: String,
    buckets: std::vec::IntoIter<Bucket>,
}

impl Tuner {
    /// Refuses any device but a real GPU. The rows come in the order of the workloads, and are marked with `date`.
    pub fn new(device: &Device, workloads: &[Workload], date: &str) -> Result<Self> {
        let Some(gpu) = device.gpu() else {
            return Err(CHECK.unsupported("the CPU has no variants to tune; name a GPU, such as `hip`".to_string()));
        };
        if !has_true_clock(device) {
            let reason = format!("{device} is not real hardware, so its times must not fill a table; tune on a GPU");
            return Err(CHECK.unsupported(reason));
        }
        let path = user_table_path(gpu.build.target, gpu.properties.compute_units).ok_or_else(|| {
            CHECK.unsupported("there is no home folder; name a folder for the table in LANEFUSE_DISPATCH".to_string())
        })?;
        let buckets = buckets(device, workloads)?.into_iter();
        Ok(Self { device: device.clone(), table: UserTable::new(path), date: date.into(), buckets })
    }

    /// The user's table.
    pub fn path(&self) -> &Path {
        self.table.path()
    }

    fn tune(&mut self, bucket: Bucket) -> Result<Finding> {
        let finding = search(&mut self.device, &bucket.workloads, &bucket.legal, bucket.default);
        pin_variant(&self.device, None);
        let finding = finding?;
        if let (Some(winner), Some(gpu)) = (finding.winner, self.device.gpu()) {
            let right = finding.microseconds.iter().filter(|(variant, _)| !finding.wrong.contains_key(*variant));
            let microseconds = right.map(|(&variant, &time)| (variant.into(), time)).collect();
            let source =
                Source::Measured { device: gpu.properties.name.clone(), date: self.date.clone(), microseconds };
            self.table.insert(Row { variant: winner.into(), source, ..bucket.row })?;
        }
        Ok(finding)
    }
}

impl Iterator for Tuner {
    type Item = Result<Finding>;

    fn next(&mut self) -> Option<Self::Item> {
        let bucket = self.buckets.next()?;
        Some(self.tune(bucket))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.buckets.size_hint()
    }
}

impl ExactSizeIterator for Tuner {}

/// Leaves out the workloads that only one variant can run.
fn buckets(device: &Device, workloads: &[Workload]) -> Result<Vec<Bucket>> {
    // The user's table is ignored, so an earlier run's winner must beat the shipped default again.
    let untuned = device.dry_twin();
    if let Some(gpu) = untuned.gpu() {
        gpu.dispatcher.lock().unwrap().reset()?;
    }
    let mut buckets: Vec<Bucket> = Vec::new();
    for &workload in workloads {
        let Some(Decision { key, variant, legal, .. }) = workload.decision(&untuned)? else { continue };
        let row = Row::around(&key, variant);
        match buckets.iter_mut().find(|bucket| bucket.row.covers_the_same(&row)) {
            Some(bucket) if bucket.workloads.contains(&workload) => {}
            Some(bucket) if bucket.legal == legal && bucket.default == variant => bucket.workloads.push(workload),
            // The default or the legal variants differ within this bucket, so the workload gets a row for its exact
            // lengths.
            Some(_) => {
                let row = Row { min: key.lengths.into(), max: key.lengths.into(), ..row };
                buckets.push(Bucket { row, default: variant, legal, workloads: vec![workload] });
            }
            None => buckets.push(Bucket { row, default: variant, legal, workloads: vec![workload] }),
        }
    }
    buckets.retain(|bucket| bucket.legal.len() > 1);
    Ok(buckets)
}

impl Trials for Device {
    /// The variants take turns, so that a clock that drifts with the heat treats all alike.
    fn time(&mut self, workload: Workload, variants: &[&'static str]) -> Result<Vec<Timing>> {
        let mut job = workload.prepare(self)?;
        let mut series = Vec::new();
        for &variant in variants {
            pin_variant(self, Some(variant));
            series.push((variant, job.warm_up(WARM_UP)?.0, Vec::new()));
        }
        for _ in 0..ROUNDS {
            for (variant, runs, seconds) in &mut series {
                pin_variant(self, Some(variant));
                seconds.push(job.sample(*runs)?);
            }
        }
        pin_variant(self, None);
        Ok(series.into_iter().map(|(_, _, seconds)| Timing::of(seconds)).collect())
    }

    fn fault(&mut self, workload: Workload, variant: &'static str) -> Result<Option<String>, Error> {
        let case = workload.case(variant).ok_or_else(|| CHECK.unsupported(format!("{workload} has no reference")))?;
        let failure = case.run(self).failures.into_iter().next();
        // If the device is lost, stop here, or the variants that come after would all seem wrong.
        self.synchronize()?;
        Ok(failure)
    }
}

#[cfg(all(test, simulator))]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn workloads_share_a_row_only_if_they_share_its_default() {
        let device = Device::open("sim:gfx1151").unwrap();
        let rows = [600, 1000, 1000, 250, 130];
        let workloads = rows.map(|m| Workload::matmul(DType::BF16, "nt", [m, 512, 512]));
        let found = buckets(&device, &workloads).unwrap();
        let found = found.iter().map(|bucket| (bucket.row.min[0], bucket.row.max[0], bucket.workloads.len()));
        assert_eq!(Vec::from_iter(found), [(513, 1024, 2), (129, 256, 1), (130, 130, 1)]);
    }

    #[test]
    fn each_legal_variant_can_be_checked_and_an_illegal_one_cannot_pass() {
        let mut device = Device::open("sim:gfx1031").unwrap();
        let [attention, _] = Workload::attention(DType::F16, [6, 2], 64, 20);
        for workload in [Workload::matmul(DType::BF16, "nt", [2, 5000, 64]), attention] {
            for variant in workload.decision(&device).unwrap().unwrap().legal {
                assert_eq!(device.fault(workload, variant).unwrap(), None);
            }
        }
        assert!(device.fault(attention, "mma").unwrap().is_some());
    }
}
