//! What is known of each GPU before any driver has spoken.

pub use lanefuse::internal::hip::Version;
use lanefuse::internal::hip::{OLDEST_RUNTIME, oldest_runtime_for};

/// The target of AMD's PCI device `id`, for the GPUs that lanefuse supports.
pub fn target_of(id: u32) -> Option<&'static str> {
    Some(match id {
        0x73a0..=0x73bf => "gfx1030",
        0x73c0..=0x73df => "gfx1031",
        0x73e0..=0x73ff => "gfx1032",
        0x1435 | 0x163f => "gfx1033",
        0x7420..=0x743f => "gfx1034",
        0x1681 => "gfx1035",
        0x13c0 | 0x164e => "gfx1036",
        0x7448..=0x745f => "gfx1100",
        0x7460..=0x747f => "gfx1101",
        0x7480..=0x749f => "gfx1102",
        0x15bf | 0x15c8 | 0x1900 | 0x1901 => "gfx1103",
        0x150e => "gfx1150",
        0x1586 => "gfx1151",
        0x1114 => "gfx1152",
        0x7590 => "gfx1200",
        0x7550 | 0x7551 => "gfx1201",
        0x7408 | 0x740c | 0x740f => "gfx90a",
        0x74a0..=0x74bf => "gfx942",
        0x75a0 | 0x75a3 => "gfx950",
        _ => return None,
    })
}

/// As in gfx90a, the last two parts of a target's name are hexadecimal digits.
pub fn target_name([major, minor, step]: [u64; 3]) -> String {
    format!("gfx{major}{minor:x}{step:x}")
}

/// The oldest HIP runtime to advise, for a GPU or for any.
pub fn least_runtime(gfx: Option<&str>) -> Version {
    match gfx {
        // 6.3 knows these two, but AMD supports them from 6.4 on.
        Some("gfx1200" | "gfx1201") => (6, 4),
        _ => gfx.map_or(OLDEST_RUNTIME, oldest_runtime_for),
    }
}

/// The Adrenalin release, if this version of Windows' display driver puts allocations over 4 GB into the host's memory.
pub fn faulty_display_driver(version: &str) -> Option<&'static str> {
    match version {
        "32.0.12011.1036" => Some("24.9.1"),
        "32.0.12019.1028" => Some("24.10.1"),
        _ => None,
    }
}

/// A Strix Halo can rival a card, so preferring it is no mistake.
pub fn rivals_a_card(gfx: &str) -> bool {
    gfx == "gfx1151"
}
