//! The AMD GPUs on the bus, and what the kernel driver says of them.

use std::path::Path;

use lanefuse::internal::hip::is_integrated;

use super::system::{System, field};
use super::windows::{Adapter, Windows};
use crate::commands::doctor::gpus::{target_name, target_of};

const AMD: u64 = 0x1002;
const NODES: &str = "/sys/class/kfd/kfd/topology/nodes";

#[derive(Default)]
pub struct Card {
    /// On the PCI bus; Windows does not give it.
    pub address: Option<String>,
    pub device_id: Option<u32>,
    pub gfx: Option<String>,
    /// The kernel driver that has taken it.
    pub driver: Option<String>,
    pub agent: Option<Agent>,
    pub link: Option<Link>,
    /// Whether other bridges than the card's own lie between it and the processor's port.
    pub is_behind_a_switch: bool,
    pub vram: Option<u64>,
    pub used_vram: Option<u64>,
    /// The part that the processor can address.
    pub visible_vram: Option<u64>,
    /// How much of the host's memory it may use.
    pub gtt: Option<u64>,
    pub mes_firmware: Option<u64>,
}

/// A GPU as the compute driver, KFD, offers it.
pub struct Agent {
    pub render_minor: u64,
    pub has_cwsr_size: bool,
}

pub struct Link {
    /// What the card gets under load.
    pub actual: Lanes,
    pub capable: Lanes,
}

#[derive(Clone, Copy)]
pub struct Lanes {
    pub count: u64,
    pub gigatransfers: f64,
}

impl Card {
    pub fn is_integrated(&self) -> bool {
        self.gfx.as_deref().is_some_and(is_integrated)
    }

    /// These sit behind switches by design.
    pub fn is_instinct(&self) -> bool {
        self.gfx.as_deref().is_some_and(|gfx| gfx.starts_with("gfx9"))
    }

    /// As in `gfx1100 at 0000:03:00.0`.
    pub fn label(&self) -> String {
        let name = self.gfx.clone().or(self.device_id.map(|id| format!("device 1002:{id:04x}")));
        let place = self.address.as_ref().map(|address| format!(" at {address}"));
        format!("{}{}", name.as_deref().unwrap_or("an AMD GPU"), place.unwrap_or_default())
    }

    fn with_id(device_id: Option<u32>) -> Self {
        Self { device_id, gfx: device_id.and_then(target_of).map(String::from), ..Self::default() }
    }
}

pub fn of_windows(windows: &Windows) -> Vec<Card> {
    let card = |adapter: &Adapter| {
        let id = u32::from_str_radix(adapter.id.to_uppercase().strip_prefix(r"PCI\VEN_1002&DEV_")?.get(..4)?, 16);
        Some(Card::with_id(id.ok()))
    };
    windows.adapters.iter().filter_map(card).collect()
}

pub fn of_linux(system: &System) -> Vec<Card> {
    // Display controllers and accelerators, but not a card's bridges and sound.
    let is_gpu = |path: &Path| {
        system.number(path.join("vendor")) == Some(AMD)
            && system.number(path.join("class")).is_some_and(|class| matches!(class >> 16, 0x03 | 0x12))
    };
    let devices = system.list("/sys/bus/pci/devices", "");
    let mut cards = Vec::from_iter(devices.iter().filter(|path| is_gpu(path)).map(|path| card(system, path)));

    let nodes = system.list(NODES, "");
    for (slot, gfx, agent) in nodes.iter().filter_map(|node| agent(&system.text(node.join("properties"))?)) {
        let index = cards.iter().position(|card| card.address.as_ref().is_some_and(|at| at.starts_with(&slot)));
        let index = index.unwrap_or_else(|| {
            // A sandbox may show the compute driver's tree but not the bus.
            cards.push(Card { address: Some(format!("{slot}0")), ..Card::default() });
            cards.len() - 1
        });
        let card = &mut cards[index];
        (card.gfx, card.agent) = (gfx.or(card.gfx.take()), Some(agent));
    }
    cards
}

/// The compute driver hides the node of a GPU that this process has not been given.
pub fn some_node_is_hidden(system: &System) -> bool {
    system.list(NODES, "").iter().any(|node| system.text(node.join("properties")).is_none())
}

fn card(system: &System, path: &Path) -> Card {
    let number = |name| system.number(path.join(name));
    let last_part = |path: &Path| Some(path.file_name()?.to_string_lossy().into_owned());
    Card {
        address: last_part(path),
        driver: system.locate(path.join("driver")).read_link().ok().and_then(|driver| last_part(&driver)),
        link: link(system, path),
        is_behind_a_switch: system.resolve(path).is_some_and(|real| {
            let vendors = real.ancestors().filter_map(|port| system.number(port.join("vendor")));
            vendors.filter(|&vendor| vendor != AMD).count() > 1
        }),
        vram: number("mem_info_vram_total"),
        used_vram: number("mem_info_vram_used"),
        visible_vram: number("mem_info_vis_vram_total"),
        gtt: number("mem_info_gtt_total"),
        mes_firmware: number("fw_version/mes_fw_version"),
        ..Card::with_id(number("device").map(|id| id as u32))
    }
}

/// A GPU's node, with its address up to the function, in which an Instinct numbers its partitions.
fn agent(properties: &str) -> Option<(String, Option<String>, Agent)> {
    let number = |name: &str| field(properties, &format!("{name} "))?.parse::<u64>().ok();
    number("simd_count").filter(|&simds| simds > 0)?;
    let (domain, location) = (number("domain").unwrap_or(0), number("location_id")?);
    let slot = format!("{domain:04x}:{:02x}:{:02x}.", location >> 8, location >> 3 & 0x1f);
    let version = number("gfx_target_version").filter(|&version| version > 0);
    let gfx = version.map(|version| target_name([version / 10000, version / 100 % 100, version % 100]));
    Some((slot, gfx, Agent { render_minor: number("drm_render_minor")?, has_cwsr_size: number("cwsr_size").is_some() }))
}

/// A Radeon's GPU hangs on a switch inside the card, at full speed whatever the slot. The link that counts is that of
/// the switch's outermost port.
fn link(system: &System, gpu: &Path) -> Option<Link> {
    let real = system.resolve(gpu)?;
    let edge = real.ancestors().take_while(|port| system.number(port.join("vendor")) == Some(AMD)).last()?;
    let lanes = |port: &Path, which: &str| {
        let count = system.number(port.join(format!("{which}_link_width"))).filter(|count| (1..=32).contains(count))?;
        let gigatransfers = system.text(port.join(format!("{which}_link_speed")))?.split(' ').next()?.parse().ok()?;
        Some(Lanes { count, gigatransfers })
    };
    let capable = lanes(edge, "max")?;
    let slot = edge.parent().and_then(|slot| lanes(slot, "max")).unwrap_or(capable);
    let mut actual =
        Lanes { count: capable.count.min(slot.count), gigatransfers: capable.gigatransfers.min(slot.gigatransfers) };

    // An idle link drops to the lowest speed. It also sheds lanes if the driver has stepped down from its last level.
    let busy = system.number(gpu.join("gpu_busy_percent")).is_some_and(|percent| percent >= 50);
    let stepped_down = system.text(gpu.join("pp_dpm_pcie")).is_some_and(|levels| !levels.ends_with('*'));
    if let Some(current) = lanes(edge, "current").filter(|_| !stepped_down) {
        actual = if busy { current } else { Lanes { count: current.count, ..actual } };
    }
    Some(Link { actual, capable })
}
