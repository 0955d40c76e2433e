//! From facts to findings. The rules are pure, and go up the layers, so that each can leave alone what a lower fault
//! already explains.

mod collectives;
mod hardware;
mod software;

use std::collections::BTreeMap;

use lanefuse::internal::hip::{Properties, is_supported};

use super::facts::{Card, Facts};
use super::finding::{Finding, Layer, Problem, Severity};
use super::log;
use super::probe::Probe;

#[derive(Default)]
pub struct Diagnosis {
    pub layers: BTreeMap<Layer, Seen>,
    pub findings: Vec<Finding>,
}

/// What was seen of a layer, whether or not anything is wrong with it.
#[derive(Default)]
pub struct Seen {
    pub notes: Vec<String>,
    /// Whether it is known to work. Without a finding, the alternative is that it could not be tried.
    pub works: bool,
}

pub fn diagnose(facts: &Facts, probe: &Probe) -> Diagnosis {
    let mut examination = Examination { facts, probe, diagnosis: Diagnosis::default() };
    examination.cards();
    examination.driver();
    examination.permissions();
    examination.runtime();
    examination.kernels();
    examination.launch();
    examination.memory();
    examination.collectives();
    examination.kernel_log();
    examination.diagnosis
}

struct Examination<'a> {
    facts: &'a Facts,
    probe: &'a Probe,
    diagnosis: Diagnosis,
}

impl<'a> Examination<'a> {
    fn note(&mut self, layer: Layer, text: impl Into<String>) {
        self.diagnosis.layers.entry(layer).or_default().notes.push(text.into());
    }

    fn works(&mut self, layer: Layer) {
        self.diagnosis.layers.entry(layer).or_default().works = true;
    }

    /// The finding's subject is the target of the card that should be used.
    fn find(
        &mut self,
        problem: Problem,
        severity: Severity,
        evidence: impl IntoIterator<Item = String>,
    ) -> &mut Finding {
        let subject = self.wanted_card().and_then(|card| card.gfx.clone());
        self.diagnosis.findings.push(Finding { subject, ..Finding::new(problem, severity, evidence) });
        self.diagnosis.findings.last_mut().expect("it was just added")
    }

    fn has_fault(&self) -> bool {
        self.diagnosis.findings.iter().any(|finding| finding.severity == Severity::Fault)
    }

    fn launched(&self) -> bool {
        matches!(self.probe.launch, Some(Ok(_)))
    }

    fn launched_without_hip(&self) -> bool {
        self.launched() && self.probe.opened.iter().flatten().any(|device| !device.name.starts_with("hip"))
    }

    /// What may break the GPU is only a warning while it works.
    fn unless_launched(&self) -> Severity {
        if self.launched() { Severity::Warning } else { Severity::Fault }
    }

    /// The GPUs that HIP sees.
    fn devices(&self) -> &'a [Properties] {
        self.probe.runtimes.last().and_then(|runtime| runtime.devices.as_deref().ok()).unwrap_or_default()
    }

    /// The best of the cards that this process is meant to have: not one that is kept for a virtual machine, nor one
    /// that a container was not given, nor a processor's own beside another maker's card that works.
    fn wanted_card(&self) -> Option<&'a Card> {
        let Facts { cards, driver, .. } = self.facts;
        let merit = |card: &&Card| {
            let withheld = card.driver.as_deref() == Some("vfio-pci") || card.agent.is_none() && driver.hides_a_node;
            (!withheld, card.gfx.as_deref().is_some_and(is_supported), !card.is_integrated(), card.vram)
        };
        cards.iter().rev().max_by_key(merit).filter(|card| !(card.is_integrated() && self.launched_without_hip()))
    }

    /// The log of this boot tells why the driver failed, or else warns of trouble that has passed.
    fn kernel_log(&mut self) {
        let Some(text) = &self.facts.kernel_log else { return };
        let is_drivers_fault =
            |finding: &Finding| finding.problem.layer() == Layer::Driver && finding.severity == Severity::Fault;
        let driver_failed = self.diagnosis.findings.iter().any(is_drivers_fault);
        for mut finding in log::explain(text) {
            finding.severity = match finding.problem {
                Problem::GpuReset | Problem::MachineCheck | Problem::OutOfRam => Severity::Warning,
                problem if problem.layer() == Layer::Driver && driver_failed => Severity::Fault,
                _ => continue,
            };
            for evidence in &mut finding.evidence {
                (evidence.text, evidence.line) = (format!("in the kernel's log: {}", evidence.text), None);
            }
            match self.diagnosis.findings.iter_mut().find(|known| known.problem == finding.problem) {
                Some(known) => known.evidence.extend(finding.evidence),
                None => self.diagnosis.findings.push(finding),
            }
        }
    }
}

fn gibibytes(bytes: u64) -> String {
    format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))
}
