//! The HIP runtime, lanefuse's kernels, and the launch.

use std::collections::BTreeSet;
use std::path::Path;

use lanefuse::internal::hip::{is_integrated, is_supported};

use super::{Examination, gibibytes};
use crate::commands::doctor::facts::{Card, HIP, HSA, Platform};
use crate::commands::doctor::finding::Severity::{Fault, Warning};
use crate::commands::doctor::finding::{Layer, Problem};
use crate::commands::doctor::gpus::{least_runtime, rivals_a_card, target_name};
use crate::commands::doctor::probe::{Opened, Runtime};

impl<'a> Examination<'a> {
    pub(super) fn runtime(&mut self) {
        let probe = self.probe;
        // The one that has devices, or else the one that came closest.
        let runtime = probe.runtimes.iter().rev().max_by_key(|runtime| (runtime.devices.is_ok(), runtime.version));
        self.describe_runtime(runtime);
        let expects_gpu = self.wanted_card().is_some()
            || self.facts.setting.platform == Platform::Wsl && !self.launched_without_hip();
        self.installs(runtime);

        if let Some(end) = &probe.failed_start {
            self.find(Problem::BrokenRuntime, Fault, self.with_last_words([end.clone()]));
        } else if let Some(runtime) = runtime {
            if expects_gpu {
                self.card_in_runtime(runtime);
            }
            self.choice();
        } else if expects_gpu {
            self.no_runtime();
        }
    }

    fn describe_runtime(&mut self, runtime: Option<&Runtime>) {
        let Some(runtime) = runtime else {
            let state = if self.probe.failed_start.is_some() { "started" } else { "was found" };
            return self.note(Layer::Runtime, format!("no HIP runtime {state}"));
        };
        self.note(Layer::Runtime, sight(runtime));
        for device in self.devices() {
            let (kind, memory) = (if device.integrated { ", integrated" } else { "" }, gibibytes(device.memory as u64));
            self.note(
                Layer::Runtime,
                format!("hip:{} is {}, {}, {memory}{kind}", device.ordinal, device.name, device.target),
            );
            self.works(Layer::Runtime);
        }
        for variable in &self.facts.visibility {
            self.note(Layer::Runtime, format!("{variable} is set"));
        }
    }

    fn no_runtime(&mut self) {
        let is_runtime = |path: &&Path| !is_named(path, HSA);
        let present = self.facts.libraries.iter().map(AsRef::as_ref).filter(is_runtime);
        let mut evidence =
            Vec::from_iter(present.map(|path| format!("{} is there, but was not loaded", path.display())));
        // Where there is no such file, Linux's loader names no other.
        let is_absent = |reason: &str| reason.starts_with("cannot open shared object");
        if evidence.is_empty() {
            let tried = BTreeSet::from_iter(self.probe.unloadable.iter().map(|(path, _)| match path.parent() {
                Some(folder) if folder != Path::new("") => folder.display().to_string(),
                _ => "the loader's path".into(),
            }));
            let evidence = format!("no amdhip64 library is in {}", Vec::from_iter(tried).join(" or "));
            self.find(Problem::NoRuntime, self.unless_launched(), [evidence]);
        } else {
            let complaint = self.probe.unloadable.iter().find(|(_, reason)| !is_absent(reason));
            evidence.extend(complaint.map(|(path, reason)| format!("{}: {reason}", path.display())));
            self.find(Problem::BrokenRuntime, Fault, evidence);
        }
    }

    /// Several installs side by side are fine, and Windows always has them. Harm is done when one's HIP runs on
    /// another's HSA, and is near when the distribution's stands beside AMD's, since both are on the loader's path.
    fn installs(&mut self, runtime: Option<&Runtime>) {
        let found = &self.facts.libraries;
        let mapped = Vec::from_iter(runtime.iter().flat_map(|runtime| &runtime.mapped));
        let folders = BTreeSet::from_iter(found.iter().filter_map(|path| path.parent()));
        let loaded = |name| mapped.iter().find(|path| is_named(path, name)).and_then(|path| path.parent());
        let has_own_hsa = |folder| found.iter().any(|path| path.parent() == Some(folder) && is_named(path, HSA));
        let crossed = loaded(HIP).zip(loaded(HSA)).is_some_and(|(hip, hsa)| hip != hsa && has_own_hsa(hip));
        let rivals = ["/usr", "/opt"].iter().all(|place| folders.iter().any(|folder| folder.starts_with(place)));

        let state = |path| if mapped.contains(&path) { "loaded" } else { "found" };
        let all = BTreeSet::from_iter(found.iter().chain(mapped.iter().copied()));
        let listing = all.into_iter().map(|path| format!("{}: {}", state(path), path.display()));
        if crossed || rivals {
            let harmless = self.launched() || !crossed && (self.has_fault() || !self.devices().is_empty());
            let evidence = if harmless { listing.collect() } else { self.with_last_words(listing) };
            self.find(Problem::MixedInstalls, if harmless { Warning } else { Fault }, evidence);
        } else if folders.len() > 1 || self.facts.setting.platform == Platform::Windows {
            listing.for_each(|line| self.note(Layer::Runtime, line));
        }
    }

    /// Whether the runtime sees the card that should be used, and if not, why.
    fn card_in_runtime(&mut self, runtime: &Runtime) {
        let (card, devices) = (self.wanted_card(), self.devices());
        let wants_discrete =
            card.is_some_and(|card| !card.is_integrated() && card.gfx.as_deref().is_some_and(is_supported));
        let is_seen = devices.iter().any(|device| !wants_discrete || !is_integrated(&device.target));

        // On Windows a runtime that lists the card knows it, whatever its number.
        let is_known = is_seen && self.facts.setting.platform == Platform::Windows;
        let need @ (major, minor) = least_runtime(card.and_then(|card| card.gfx.as_deref()).filter(|_| !is_known));
        if runtime.version.is_some_and(|version| version < need) {
            let label = card.map_or("the GPU".into(), Card::label);
            let evidence = [format!("{label} needs HIP {major}.{minor} or later"), sight(runtime)];
            self.find(Problem::OldRuntime, if is_seen { self.unless_launched() } else { Fault }, evidence);
        }
        if is_seen || self.has_fault() {
            return;
        }
        let unseen = format!("{} is present", card.map_or("/dev/dxg".into(), Card::label));
        let variables = self.facts.visibility.iter().map(|variable| format!("{variable} is set"));
        let evidence = [unseen, sight(runtime)].into_iter().chain(variables);
        match devices.first() {
            _ if self.facts.visibility.is_empty() => {
                self.find(Problem::UnseenCard, Fault, self.with_last_words(evidence))
            }
            None => self.find(Problem::HiddenCard, self.unless_launched(), evidence),
            Some(device) => self.find(
                Problem::IntegratedPicked,
                if rivals_a_card(&device.target) { Warning } else { Fault },
                evidence,
            ),
        };
    }

    /// With kernels for both, only `--device` puts an integrated GPU before a card.
    fn choice(&mut self) {
        let Some(Ok(Opened { name, description, target: Some(target) })) = &self.probe.opened else { return };
        let usable = |gfx: &str| self.facts.built.contains(&gfx);
        let card = self.devices().iter().find(|device| !device.integrated && usable(&device.target));
        if let Some(card) = card.filter(|_| name.starts_with("hip") && is_integrated(target) && !rivals_a_card(target))
        {
            let evidence = [format!("--device names {description}"), format!("hip:{} is {}", card.ordinal, card.name)];
            self.find(Problem::IntegratedPicked, Warning, evidence);
        }
    }

    pub(super) fn kernels(&mut self) {
        let built = if self.facts.built.is_empty() { "no GPU".into() } else { self.facts.built.join(", ") };
        self.note(Layer::Kernels, format!("built for {built}"));
        let real = self.wanted_card().and_then(|card| card.gfx.as_deref());
        let best = self
            .devices()
            .iter()
            .max_by_key(|device| (is_supported(&device.target), !device.integrated, device.memory));
        let best = best.filter(|_| !self.launched_without_hip());
        let Some(gfx) = real.or(best.map(|device| device.target.as_str())) else { return };

        if let Some(text) = self.facts.gfx_override.as_deref().filter(|_| real.is_some_and(is_supported)) {
            let parts = text.split('.').map(|part| part.trim().parse().ok()).collect::<Option<Vec<u64>>>();
            let claimed = parts.and_then(|parts| parts.try_into().ok()).map(target_name);
            if claimed.as_deref() != Some(gfx) {
                let claimed = claimed.as_deref().unwrap_or("no target");
                let evidence = format!("HSA_OVERRIDE_GFX_VERSION={text} names {claimed}, but the GPU is {gfx}");
                self.find(Problem::GfxOverride, self.unless_launched(), [evidence]);
            }
        }
        if self.facts.built.contains(&gfx) {
            self.works(Layer::Kernels);
        } else if is_supported(gfx) {
            let evidence = format!("the GPU is {gfx}, and the kernels are built for {built}");
            self.find(Problem::NoKernels, Fault, [evidence]).subject = Some(gfx.into());
        } else if real.is_none() {
            self.find(
                Problem::UnsupportedCard,
                self.unless_launched(),
                [format!("the best GPU that HIP sees is {gfx}")],
            );
        }
    }

    pub(super) fn launch(&mut self) {
        match (&self.probe.opened, &self.probe.launch) {
            (Some(Ok(device)), Some(Ok(case))) => {
                self.note(Layer::Launch, format!("{case} gives the right result on {}", device.description));
                self.works(Layer::Launch);
            }
            (Some(Ok(device)), Some(Err(failures))) => {
                self.note(Layer::Launch, format!("failed on {}", device.description));
                // Each variant fails alike.
                self.find(Problem::LaunchFailed, Fault, self.with_last_words(failures.iter().take(2).cloned()));
            }
            (Some(Err(reason)), _) if !self.has_fault() => {
                let evidence = self.with_last_words(reason.lines().take(1).map(String::from));
                self.find(Problem::CannotOpen, Fault, evidence);
            }
            (Some(Ok(_)), None) => self.note(Layer::Launch, "not tried: commands would run on the CPU"),
            _ => self.note(Layer::Launch, "not tried: the device does not open"),
        }
    }

    fn with_last_words(&self, evidence: impl IntoIterator<Item = String>) -> Vec<String> {
        evidence
            .into_iter()
            .chain(self.probe.last_words.iter().map(|line| format!("the runtime said: {line}")))
            .collect()
    }
}

fn is_named(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix))
}

/// What the runtime is, and what it sees.
fn sight(Runtime { path, version, devices, mapped }: &Runtime) -> String {
    let version = version.map(|(major, minor)| format!(" {major}.{minor}")).unwrap_or_default();
    // A bare name does not tell which install it was.
    let file = mapped.iter().find(|file| path.is_relative() && is_named(file, &path.to_string_lossy())).unwrap_or(path);
    match devices {
        Ok(devices) => {
            let targets = Vec::from_iter(devices.iter().map(|device| device.target.as_str()));
            format!("HIP{version} ({}) sees {}", file.display(), targets.join(", "))
        }
        Err(reason) => format!("HIP{version} ({}) loads, but {reason}", file.display()),
    }
}
