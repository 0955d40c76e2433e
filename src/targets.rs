//! The GPUs that the kernels are built for. The build script shares this file.

/// GPUs that share a set of primitives and a matrix instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Rdna2,
    Rdna3,
    Rdna4,
    Cdna,
}

/// A list and not a rule, because a name's prefix does not tell the family: gfx1170 has RDNA 4's WMMA.
pub const TARGETS: &[(Family, &[&str])] = &[
    (Family::Rdna2, &["gfx1030", "gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036"]),
    (Family::Rdna3, &["gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"]),
    (Family::Rdna4, &["gfx1200", "gfx1201"]),
    (Family::Cdna, &["gfx90a", "gfx942", "gfx950"]),
];

/// One of each family. These are the ones that the simulator models.
pub const ONE_OF_EACH_FAMILY: [&str; 4] = ["gfx1031", "gfx1151", "gfx1201", "gfx942"];

/// Used in place of a gfx name for the PTX that any NVIDIA GPU from sm_80 on can load.
pub const NVIDIA: &str = "nvidia";

pub fn family_of(gfx: &str) -> Option<Family> {
    TARGETS.iter().find(|(_, names)| names.contains(&gfx)).map(|&(family, _)| family)
}
