//! What a kernel takes of a GPU, from its code object's own metadata.

use anyhow::{Context, Result};
use object::Endianness;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, ProgramHeader};
use serde::{Deserialize, Serialize};

/// The ELF note that holds the metadata, as MessagePack.
const NT_AMDGPU_METADATA: u32 = 32;
/// In a CDNA compute unit, and in an RDNA workgroup processor. They share its LDS.
const SIMDS: usize = 4;

#[derive(Deserialize)]
struct Metadata {
    #[serde(rename = "amdhsa.kernels")]
    kernels: Vec<Resources>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Resources {
    #[serde(rename(deserialize = ".name"), skip_serializing)]
    pub name: String,
    #[serde(rename(deserialize = ".group_segment_fixed_size"), skip_serializing)]
    pub lds_bytes: usize,
    #[serde(rename(deserialize = ".wavefront_size"))]
    pub wave_size: usize,
    /// On CDNA, with the accumulation registers.
    #[serde(rename(deserialize = ".vgpr_count"))]
    pub vector_registers: usize,
    #[serde(rename(deserialize = ".sgpr_count"))]
    pub scalar_registers: usize,
    #[serde(rename(deserialize = ".vgpr_spill_count"))]
    pub vector_spills: usize,
    #[serde(rename(deserialize = ".sgpr_spill_count"))]
    pub scalar_spills: usize,
    #[serde(rename(deserialize = ".private_segment_fixed_size"))]
    pub scratch_bytes: usize,
}

/// Of each kernel in a code object.
pub fn read(image: &[u8]) -> Result<Vec<Resources>> {
    let header = FileHeader64::<Endianness>::parse(image)?;
    let endian = header.endian()?;
    let mut found = None;
    for segment in header.program_headers(endian, image)? {
        for note in segment.notes(endian, image)?.into_iter().flatten() {
            let note = note?;
            if note.name() == b"AMDGPU" && note.n_type(endian) == NT_AMDGPU_METADATA {
                found = Some(note.desc());
            }
        }
    }
    Ok(rmp_serde::from_slice::<Metadata>(found.context("it has no metadata")?)?.kernels)
}

impl Resources {
    /// The waves on each SIMD that whole blocks of `threads` reach, as far as vector registers and LDS allow.
    pub fn occupancy(&self, gfx: &str, threads: usize) -> f64 {
        // A SIMD's registers for each lane, the step in which they are handed out, its most waves, and the KiB of LDS.
        let (registers, step, most_waves, lds_kibibytes) = match gfx {
            "gfx950" => (512, 8, 8, 160),
            _ if self.wave_size == 64 => (512, 8, 8, 64),
            "gfx1100" | "gfx1101" | "gfx1151" | "gfx1200" | "gfx1201" => (1536, 24, 16, 128),
            _ => (1024, 16, 16, 128),
        };
        let waves: usize = (registers / self.vector_registers.max(1).next_multiple_of(step)).min(most_waves);
        let waves_a_block = threads.div_ceil(self.wave_size);
        let blocks = (waves * SIMDS / waves_a_block).min(lds_kibibytes * 1024 / self.lds_bytes.max(1));
        (blocks * waves_a_block) as f64 / SIMDS as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn occupancy_follows_the_scarcer_of_registers_and_lds() {
        let occupancy = |gfx, wave_size, vector_registers, lds_bytes| {
            Resources { wave_size, vector_registers, lds_bytes, ..Resources::default() }.occupancy(gfx, 128)
        };
        assert_eq!(occupancy("gfx1151", 32, 96, 0), 16.0);
        assert_eq!(occupancy("gfx1151", 32, 97, 0), 12.0);
        assert_eq!(occupancy("gfx1031", 32, 256, 0), 4.0);
        assert_eq!(occupancy("gfx1201", 32, 24, 55 << 10), 2.0);
        assert_eq!(occupancy("gfx942", 64, 24, 55 << 10), 0.5);
    }
}
