//! Compresses the images that the drivers load.
//!
//! The code objects of one source file are nearly alike within a family, so they share a *pack*: one Zstandard frame, in
//! which the later ones cost next to nothing.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use zstd::bulk::Compressor;
use zstd::zstd_safe::CParameter;

use crate::Result;
use crate::clang::{Module, Target};

/// Every build packs everything again, with an unoptimised compressor. Level 19 saves a quarter, at many times the cost.
const LEVEL: i32 = 3;
/// The largest window that a decoder accepts by default, 128 MiB. A smaller pack gets a window of its own size.
const WINDOW_LOG: u32 = 27;

/// Where an image lies.
pub struct Packed {
    /// The pack's index.
    pub pack: usize,
    /// Within the decompressed pack.
    pub bytes: Range<usize>,
}

/// Writes the packs to `folder`. Returns their files, and the place of each module's image.
pub fn write(modules: &[Module], folder: &Path) -> Result<(Vec<PathBuf>, Vec<Packed>)> {
    let (mut packs, mut places) = (BTreeMap::<String, (usize, Vec<u8>)>::new(), Vec::new());
    for module in modules {
        let next = packs.len();
        let (pack, contents) = packs.entry(pack_name(module)).or_insert((next, Vec::new()));
        let start = contents.len();
        contents.append(&mut image(module)?);
        places.push(Packed { pack: *pack, bytes: start..contents.len() });
    }

    let mut compressor = Compressor::new(LEVEL)?;
    compressor.set_parameter(CParameter::WindowLog(WINDOW_LOG))?;
    compressor.set_parameter(CParameter::EnableLongDistanceMatching(true))?;
    let mut files = vec![PathBuf::new(); packs.len()];
    for (name, (pack, contents)) in packs {
        files[pack] = folder.join(name);
        fs::write(&files[pack], compressor.compress(&contents)?)?;
    }
    Ok((files, places))
}

fn pack_name(Module { target, name, .. }: &Module) -> String {
    match target {
        Target::Amd(_, family) => format!("{family:?}-{name}.zst"),
        _ => format!("{}-{name}.zst", target.name()),
    }
}

fn image(module: &Module) -> Result<Vec<u8>> {
    let terminated = |text: &[u8]| [text, b"\0"].concat();
    Ok(match module.target {
        Target::Amd(..) => fs::read(&module.image)?,
        Target::Nvidia(_) => terminated(&fs::read(&module.image)?),
        // The simulator's kernels are linked in, and its loader finds them by the target's name.
        Target::Simulated(gfx, _) => terminated(gfx.as_bytes()),
    })
}
