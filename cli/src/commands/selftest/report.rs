//! What an owner pastes into a bug report.

use std::collections::BTreeMap;
use std::env::consts::{ARCH, OS};
use std::time::Duration;
use std::{fmt, fs};

use serde::Serialize;

use super::supervisor::{Results, Verdict};
use super::worker::Setting;

#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    system: String,
    #[serde(flatten)]
    setting: Setting,
    /// The flags that narrow or widen the test.
    options: Vec<String>,
    seconds: f64,
    pub passed: bool,
    /// `None` if only some kernels were meant to run.
    unlaunched: Option<Vec<String>>,
    abandoned: Option<String>,
    cases: Vec<Verdict>,
}

impl Report {
    pub fn new(results: Results, expects_every_kernel: bool, options: Vec<String>, time: Duration) -> Self {
        let Results { setting, verdicts: cases, unlaunched, abandoned } = results;
        let unlaunched = unlaunched.filter(|_| expects_every_kernel && setting.target.is_some() && abandoned.is_none());
        let passed = cases.iter().all(|case| case.failures.is_empty())
            && abandoned.is_none()
            && unlaunched.as_ref().is_none_or(Vec::is_empty);
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let (version, system) = (env!("CARGO_PKG_VERSION"), format!("{OS} {ARCH} {release}").trim_end().into());
        Self { version, system, setting, options, seconds: time.as_secs_f64(), passed, unlaunched, abandoned, cases }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Setting { device, free_bytes, runtime, .. } = &self.setting;
        writeln!(formatter, "{}", format!("lanefuse {} selftest {}", self.version, self.options.join(" ")).trim_end())?;
        writeln!(formatter, "system:  {}", self.system)?;
        let free = free_bytes.map(|bytes| format!(", {:.1} GiB free", bytes as f64 / f64::from(1 << 30)));
        writeln!(formatter, "device:  {device}{}", free.unwrap_or_default())?;
        if let Some(runtime) = runtime {
            writeln!(formatter, "runtime: {runtime}")?;
        }

        let mut by_op = BTreeMap::<_, Vec<_>>::new();
        for case in &self.cases {
            by_op.entry(super::op(&case.name)).or_default().push(case);
        }
        writeln!(formatter, "\n{:24} passed  failed  worst error of the tolerance", "op")?;
        for (op, cases) in by_op {
            let failed = cases.iter().filter(|case| !case.failures.is_empty()).count();
            let worst = cases.iter().map(|case| case.worst).fold(0.0, f64::max);
            writeln!(formatter, "{op:24} {:6}  {failed:6}  {:.0}%", cases.len() - failed, worst * 100.0)?;
        }
        writeln!(formatter)?;

        for Verdict { name, failures, faulted, kernel, .. } in
            self.cases.iter().filter(|case| !case.failures.is_empty())
        {
            writeln!(formatter, "{} {name}", if *faulted { "FAULT" } else { "FAILED" })?;
            let kernel = kernel.as_ref().map(|kernel| format!("the last kernel launched was {kernel}"));
            failures.iter().chain(&kernel).try_for_each(|line| writeln!(formatter, "  {line}"))?;
        }
        match self.unlaunched.as_deref() {
            None => {}
            Some([]) => writeln!(formatter, "Every kernel of this target ran.")?,
            Some(kernels) => writeln!(formatter, "NOT RUN to the end of any case: {}", kernels.join(", "))?,
        }
        if let Some(reason) = &self.abandoned {
            writeln!(formatter, "The remaining cases did not run: {reason}")?;
        }
        let result = if self.passed { "passed" } else { "FAILED" };
        writeln!(formatter, "{result}: {} cases in {:.0} s", self.cases.len(), self.seconds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_never_ran_fails_the_whole_test_only() {
        let report = |expects_every_kernel| {
            let setting = Setting { target: Some("gfx1151".into()), ..Setting::default() };
            let results = Results { setting, unlaunched: Some(vec!["idle".into()]), ..Results::default() };
            Report::new(results, expects_every_kernel, Vec::new(), Duration::ZERO)
        };
        assert!(!report(true).passed && report(true).to_string().contains("any case: idle"));
        assert!(report(false).passed);
    }
}
