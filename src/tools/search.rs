//! Finds the fastest correct variant for the problems that one row of a table covers.

use std::collections::BTreeMap;

use super::{Timing, Workload};
use crate::Result;

/// Two medians that differ by less than this part count as equal.
const NOISE: f64 = 0.03;

/// How the search times and checks variants.
pub(super) trait Trials {
    /// A timing for each of the variants.
    fn time(&mut self, workload: Workload, variants: &[&'static str]) -> Result<Vec<Timing>>;

    /// How the variant differs from the reference, if it does.
    fn fault(&mut self, workload: Workload, variant: &'static str) -> Result<Option<String>>;
}

/// What the search found for one row.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    /// The problems that were timed.
    pub workloads: Vec<Workload>,
    /// What the shipped table picks.
    pub default: &'static str,
    /// `None` if every variant is wrong.
    pub winner: Option<&'static str>,
    /// Each variant's median, summed over the workloads.
    pub microseconds: BTreeMap<&'static str, f64>,
    /// The variants that would have won, and how they differ from the reference.
    pub wrong: BTreeMap<&'static str, String>,
}

fn clearly_faster(first: &Timing, second: &Timing) -> bool {
    first.upper < second.lower && first.median < second.median * (1.0 - NOISE)
}

/// `variants` can run every one of the workloads, and `default` is among them.
pub(super) fn search(
    trials: &mut impl Trials,
    workloads: &[Workload],
    variants: &[&'static str],
    default: &'static str,
) -> Result<Finding> {
    let mut timings = BTreeMap::<_, Vec<_>>::new();
    for &workload in workloads {
        for (&variant, timing) in variants.iter().zip(trials.time(workload, variants)?) {
            timings.entry(variant).or_default().push(timing);
        }
    }
    let total = |variant: &str| timings[variant].iter().map(|timing| timing.median * 1e6).sum::<f64>();
    let beats_default = |variant: &str| {
        let pairs = || timings[variant].iter().zip(&timings[default]);
        pairs().any(|(its, default)| clearly_faster(its, default))
            && pairs().all(|(its, default)| its.median <= default.median * (1.0 + NOISE))
    };
    // Those that beat the default, then the default, then the rest in case the default is wrong.
    let mut ranking = variants.to_vec();
    let class = |variant: &str| (!beats_default(variant), variant != default);
    ranking.sort_by(|a, b| class(a).cmp(&class(b)).then(total(a).total_cmp(&total(b))));

    let microseconds = variants.iter().map(|&variant| (variant, (total(variant) * 100.0).round() / 100.0)).collect();
    let mut finding =
        Finding { workloads: workloads.into(), default, winner: None, microseconds, wrong: BTreeMap::new() };
    for variant in ranking {
        let fault = workloads.iter().find_map(|&workload| trials.fault(workload, variant).transpose()).transpose()?;
        let Some(fault) = fault else { return Ok(Finding { winner: Some(variant), ..finding }) };
        finding.wrong.insert(variant, fault);
    }
    Ok(finding)
}

#[cfg(test)]
mod tests {
    use super::*;

    const VARIANTS: [&str; 3] = ["default", "second", "third"];

    /// Each workload's medians in turn, with quartiles that lie `spread` from them.
    struct Scripted<'a> {
        medians: std::slice::Iter<'a, [f64; 3]>,
        spread: f64,
        wrong: &'a [&'a str],
    }

    impl Trials for Scripted<'_> {
        fn time(&mut self, _: Workload, _: &[&'static str]) -> Result<Vec<Timing>> {
            let timing = |median| Timing::of(vec![median - self.spread, median, median + self.spread]);
            Ok(self.medians.next().unwrap().map(timing).into())
        }

        fn fault(&mut self, _: Workload, variant: &'static str) -> Result<Option<String>> {
            Ok(self.wrong.contains(&variant).then(|| "NaN".into()))
        }
    }

    fn found(medians: &[[f64; 3]], spread: f64, wrong: &[&str]) -> Finding {
        let workloads = vec![Workload::Copy { bytes: 0 }; medians.len()];
        search(&mut Scripted { medians: medians.iter(), spread, wrong }, &workloads, &VARIANTS, "default").unwrap()
    }

    #[test]
    fn the_fastest_wins_and_every_timing_is_kept() {
        let finding = found(&[[100.0, 80.0, 60.0]], 1.0, &[]);
        assert_eq!(finding.winner, Some("third"));
        assert_eq!(finding.microseconds, [("default", 100e6), ("second", 80e6), ("third", 60e6)].into());
    }

    #[test]
    fn the_default_stays_within_the_noise() {
        assert_eq!(found(&[[100.0, 98.0, 200.0]], 0.0, &[]).winner, Some("default"));
        assert_eq!(found(&[[100.0, 90.0, 200.0]], 8.0, &[]).winner, Some("default"));
    }

    #[test]
    fn no_shape_of_a_row_gets_slower() {
        assert_eq!(found(&[[100.0, 20.0, 90.0], [10.0, 12.0, 10.0]], 0.1, &[]).winner, Some("third"));
    }

    #[test]
    fn a_wrong_variant_never_wins() {
        let finding = found(&[[100.0, 80.0, 60.0]], 1.0, &["third"]);
        assert_eq!((finding.winner, finding.wrong), (Some("second"), [("third", "NaN".into())].into()));
        assert_eq!(found(&[[100.0, 300.0, 200.0]], 1.0, &["default"]).winner, Some("third"));
        assert_eq!(found(&[[100.0, 80.0, 60.0]], 1.0, &VARIANTS).winner, None);
    }
}
