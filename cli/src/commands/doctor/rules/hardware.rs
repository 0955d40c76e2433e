//! The card, its kernel driver, the permission to use it, and memory.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use lanefuse::internal::hip::is_supported;

use super::{Examination, gibibytes};
use crate::commands::doctor::facts::{Card, DeviceFile, Facts, Lanes, Platform, Windows};
use crate::commands::doctor::finding::Severity::{Fault, Warning};
use crate::commands::doctor::finding::{Layer, Problem};
use crate::commands::doctor::gpus::faulty_display_driver;

const DXG: &str = "/dev/dxg";
const KFD: &str = "/dev/kfd";
/// Of the GPU's scheduler. Other GPUs than RDNA 3.5 count their versions apart.
const BAD_MES_FIRMWARE: u64 = 0x83;

impl Examination<'_> {
    pub(super) fn cards(&mut self) {
        let Facts { setting, cards, device_files, .. } = self.facts;
        let behind_windows = setting.platform == Platform::Wsl && device_files.contains_key(Path::new(DXG));
        if behind_windows {
            self.note(Layer::Card, "Windows shares its GPUs through /dev/dxg");
        }
        for card in cards {
            let kind = if card.is_integrated() { ", integrated" } else { "" };
            let link =
                card.link.as_ref().filter(|_| !card.is_integrated()).map(|link| format!(", {}", lanes(link.actual)));
            self.note(Layer::Card, format!("{}{kind}{}", card.label(), link.unwrap_or_default()));
            if card.agent.is_some() && !card.is_integrated() {
                self.transfers(card);
            }
        }
        match self.wanted_card() {
            Some(card)
                if card.gfx.as_deref().is_some_and(|gfx| !is_supported(gfx))
                    || card.driver.as_deref() == Some("radeon") =>
            {
                self.find(
                    Problem::UnsupportedCard,
                    self.unless_launched(),
                    [format!("the best GPU here is {}", card.label())],
                );
            }
            Some(_) => self.works(Layer::Card),
            None if behind_windows => self.works(Layer::Card),
            None if self.launched_without_hip() => self.note(Layer::Card, "another device than an AMD GPU is used"),
            None if !self.devices().is_empty() => {
                self.note(Layer::Card, "the system lists no AMD GPU, but HIP sees one")
            }
            None => {
                let evidence = match setting.platform {
                    Platform::Linux => "/sys/bus/pci/devices has no display controller or accelerator of vendor 0x1002",
                    Platform::Wsl => "this is WSL, and /dev/dxg is missing",
                    Platform::Windows => "Windows lists no display adapter of vendor 1002",
                };
                self.note(Layer::Card, "no AMD GPU");
                self.find(Problem::NoCard, Fault, [evidence.into()]);
            }
        }
    }

    fn transfers(&mut self, card: &Card) {
        // Many boards give a card half of what it can take, at little cost. A quarter shows, unless that is still more
        // than four lanes of PCIe 4.
        let rate = |lanes: Lanes| lanes.count as f64 * lanes.gigatransfers;
        if let Some(link) = card.link.as_ref().filter(|link| rate(link.actual) <= (rate(link.capable) / 4.0).min(64.0))
        {
            let evidence =
                format!("{} has {}, and could take {}", card.label(), lanes(link.actual), lanes(link.capable));
            self.find(Problem::SlowLink, Warning, [evidence]);
        }
        if let Some((visible, total)) = card.visible_vram.zip(card.vram).filter(|&(visible, total)| visible < total / 4)
        {
            let evidence = format!(
                "the processor can address {} MiB of the {} of {}",
                visible >> 20,
                gibibytes(total),
                card.label()
            );
            self.find(Problem::SmallBar, Warning, [evidence]);
        }
    }

    fn windows_settings(&mut self) {
        const DEFAULT_WATCHDOG_SECONDS: u32 = 2;
        let Some(Windows { adapters, watchdog_seconds }) = &self.facts.windows else { return };
        // Another maker's driver may have the same number.
        let versions = adapters.iter().filter(|adapter| adapter.id.to_uppercase().contains("VEN_1002"));
        for version in BTreeSet::from_iter(versions.filter_map(|adapter| adapter.driver_version.as_deref())) {
            self.note(Layer::Driver, format!("its version is {version}"));
            if let Some(release) = faulty_display_driver(version) {
                self.find(Problem::FaultyDisplayDriver, Warning, [format!("{version} is Adrenalin {release}")]);
            }
        }
        let seconds = watchdog_seconds.unwrap_or(DEFAULT_WATCHDOG_SECONDS);
        let watchdog = format!("Windows resets the GPU after {seconds} s in one launch (TdrDelay)");
        if seconds < DEFAULT_WATCHDOG_SECONDS {
            self.find(Problem::ShortWatchdog, Warning, [watchdog]);
        } else {
            self.note(Layer::Driver, watchdog);
        }
    }

    pub(super) fn driver(&mut self) {
        let Facts { setting, cards, driver, kernel_log, .. } = self.facts;
        if setting.platform != Platform::Linux {
            self.note(Layer::Driver, "Windows' display driver, which only the runtime can try");
            if !self.devices().is_empty() {
                self.works(Layer::Driver);
            }
            return self.windows_settings();
        }
        self.note(
            Layer::Driver,
            match (driver.loaded, &driver.out_of_tree) {
                (false, _) => "amdgpu is not loaded",
                (true, None) => "amdgpu is loaded",
                (true, Some(_)) => "amdgpu is loaded, in AMD's out-of-tree version",
            },
        );
        let Some(card) = self.wanted_card().filter(|_| !self.has_fault()) else { return };
        if kernel_log.is_none() {
            self.note(Layer::Driver, "the kernel's log is closed to this user: sudo dmesg | lanefuse doctor --log -");
        }
        if card.agent.is_some() || driver.hides_a_node && card.driver.as_deref() == Some("amdgpu") {
            self.works(Layer::Driver);
        } else {
            self.no_agent(card);
        }

        for card in cards.iter().filter(|card| card.gfx.as_deref().is_some_and(|gfx| gfx.starts_with("gfx115"))) {
            if card.mes_firmware.is_some_and(|version| version & 0xfff == BAD_MES_FIRMWARE) {
                self.find(
                    Problem::BadFirmware,
                    Warning,
                    [format!("{} runs MES firmware {BAD_MES_FIRMWARE:#x}", card.label())],
                );
            }
            if card.gfx.as_deref() == Some("gfx1151") && card.agent.as_ref().is_some_and(|agent| !agent.has_cwsr_size) {
                let evidence = format!("the node of {} has no cwsr_size, as in kernels before 6.18.4", card.label());
                self.find(Problem::OldKernel, Warning, [evidence]);
            }
        }
    }

    fn no_agent(&mut self, card: &Card) {
        let driver = &self.facts.driver;
        let state = match card.driver.as_deref() {
            Some("amdgpu") => "amdgpu has taken it, but /sys/class/kfd has no node for it".into(),
            Some("vfio-pci") => "vfio-pci keeps it for a virtual machine".into(),
            Some(other) => format!("the driver {other} has taken it"),
            None if driver.loaded => "amdgpu is loaded, but has not taken it".into(),
            None => "the module amdgpu is not loaded".to_string(),
        };
        let mut evidence = vec![format!("{} is on the bus; {state}", card.label())];
        let problem = match (&driver.out_of_tree, &driver.signatures_needed) {
            _ if card.driver.as_deref() == Some("vfio-pci") => Problem::BlockedDriver,
            _ if card.driver.is_none() && !driver.loaded && !driver.blockers.is_empty() => {
                evidence.extend(driver.blockers.iter().cloned());
                Problem::BlockedDriver
            }
            (Some(module), Some(reason)) if !driver.loaded => {
                evidence.extend([format!("the module is {}", module.display()), reason.clone()]);
                Problem::UnsignedDriver
            }
            _ => Problem::NoAgent,
        };
        self.find(problem, Fault, evidence);
    }

    pub(super) fn permissions(&mut self) {
        let Facts { setting, cards, device_files, .. } = self.facts;
        if setting.platform == Platform::Windows {
            self.note(Layer::Permissions, "Windows asks for none");
            return self.works(Layer::Permissions);
        }
        if self.has_fault() || setting.platform == Platform::Linux && self.wanted_card().is_none() {
            return;
        }
        let needed = match (setting.platform, self.wanted_card().and_then(|card| card.agent.as_ref())) {
            (Platform::Wsl, _) => vec![DXG.into()],
            (_, Some(agent)) => {
                // A container may have been given one GPU of several.
                let own = PathBuf::from(format!("/dev/dri/renderD{}", agent.render_minor));
                let minors = cards.iter().filter_map(|card| Some(card.agent.as_ref()?.render_minor));
                let mut others = minors.map(|minor| PathBuf::from(format!("/dev/dri/renderD{minor}")));
                let other =
                    others.find(|path| device_files.contains_key(path)).filter(|_| !device_files.contains_key(&own));
                vec![KFD.into(), other.unwrap_or(own)]
            }
            (_, None) => {
                let evidence = "the compute driver shows this process none of its GPUs".into();
                self.find(Problem::NotPassed, self.unless_launched(), [evidence]);
                return;
            }
        };
        let missing = Vec::from_iter(needed.iter().filter(|path| !device_files.contains_key(*path)));
        let closed = Vec::from_iter(device_files.iter().filter(|(path, file)| needed.contains(path) && !file.may_open));
        if !missing.is_empty() {
            self.find(
                Problem::NotPassed,
                self.unless_launched(),
                missing.iter().map(|path| format!("{} is missing", path.display())),
            );
        } else if let Some((_, first)) = closed.first() {
            let (problem, group) = why_closed(first, setting.in_container);
            let evidence = closed.iter().map(|(path, file)| {
                let (group, verb) = (group_name(file), if file.process_is_member { "is" } else { "is not" });
                format!(
                    "{} cannot be opened: its mode is {:03o} and its group {group}, which this process {verb} in",
                    path.display(),
                    file.mode
                )
            });
            self.find(problem, Fault, evidence).subject = Some(group);
        } else {
            let names = Vec::from_iter(needed.iter().map(|path| path.to_string_lossy()));
            self.note(Layer::Permissions, format!("{} can be opened", names.join(" and ")));
            self.works(Layer::Permissions);
        }
    }

    pub(super) fn memory(&mut self) {
        if let Some((total, available)) = self.facts.ram {
            let figures = format!("{} of {} of RAM are available", gibibytes(available), gibibytes(total));
            if available < (total / 20).min(2 << 30) {
                self.find(Problem::OutOfRam, Warning, [figures.clone()]);
            }
            self.note(Layer::Memory, figures);
            self.works(Layer::Memory);
        }
        let Some(card) = self.wanted_card() else { return };
        match (card.vram, card.used_vram, card.gtt) {
            (Some(vram), _, Some(gtt)) if card.is_integrated() => {
                let (vram, gtt) = (gibibytes(vram), gibibytes(gtt));
                self.note(
                    Layer::Memory,
                    format!("the GPU uses either the {vram} that the BIOS sets aside or up to {gtt} of RAM"),
                );
            }
            (Some(vram), Some(used), _) if !card.is_integrated() => {
                let figures = format!("{} of the card's {} are in use", gibibytes(used), gibibytes(vram));
                if used > vram / 10 * 9 {
                    self.find(Problem::VramTaken, Warning, [figures.clone()]);
                }
                self.note(Layer::Memory, figures);
            }
            _ => {}
        }
    }
}

/// With the group that the remedy names. A container's own names for groups mean nothing outside it.
fn why_closed(file: &DeviceFile, in_container: bool) -> (Problem, String) {
    let open_to_its_group = file.mode & 0o060 == 0o060 && matches!(file.group.as_deref(), Some("render" | "video"));
    match file {
        _ if in_container => (Problem::NoAccess, file.gid.to_string()),
        _ if !open_to_its_group => (Problem::ClosedDevice, group_name(file)),
        DeviceFile { user_is_listed: true, process_is_member: false, .. } => (Problem::StaleLogin, group_name(file)),
        _ => (Problem::NoAccess, group_name(file)),
    }
}

/// Any other name may be a user's.
fn group_name(file: &DeviceFile) -> String {
    file.group
        .clone()
        .filter(|name| ["render", "video", "root"].contains(&name.as_str()))
        .unwrap_or(file.gid.to_string())
}

fn lanes(Lanes { count, gigatransfers }: Lanes) -> String {
    format!("PCIe x{count} at {gigatransfers} GT/s")
}
