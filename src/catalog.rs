//! The kernels that the build script embedded.

use std::ffi::c_void;
use std::io::{self, Read};
use std::ops::{Deref, Range};

/// The HIP runtime reads a code object's headers in place.
const IMAGE_ALIGNMENT: usize = 8;

/// Every kernel, compiled for one target.
#[derive(Debug)]
pub struct Build {
    /// A gfx name, or `nvidia`.
    pub target: &'static str,
    /// Whether this is the simulator's build of the target.
    pub simulated: bool,
    /// One for each file in `hip/`.
    pub modules: &'static [Module],
}

/// One source file's kernels.
#[derive(Debug)]
pub struct Module {
    /// The source file's name, without `.hip`.
    pub name: &'static str,
    /// The index of the pack that holds its image, together with the images for the family's other targets.
    pack: usize,
    /// Where the image lies in the decompressed pack.
    bytes: Range<usize>,
    /// The kernels in it.
    pub kernels: &'static [Kernel],
}

/// A kernel, as its own source describes it.
#[derive(Debug)]
pub struct Kernel {
    /// Its symbol.
    pub name: &'static str,
    /// Threads in a block.
    pub threads: usize,
    /// LDS for a block.
    pub shared_bytes: usize,
    /// The size of its one argument.
    pub params_bytes: usize,
    /// How much of the problem one block covers, in the op's own units.
    pub tile: [usize; 2],
    #[cfg_attr(not(simulator), expect(dead_code))]
    pub(crate) simulated: Option<SimulatedKernel>,
}

pub(crate) type SimulatedKernel = unsafe extern "C" fn(params: *const c_void, shared: *mut c_void);

impl Build {
    /// Every kernel, with its module.
    pub fn kernels(&self) -> impl Iterator<Item = (&'static Module, &'static Kernel)> + use<> {
        self.modules.iter().flat_map(|module| module.kernels.iter().map(move |kernel| (module, kernel)))
    }

    /// The build for `target`, if this program has one.
    pub fn find(target: &str, simulated: bool) -> Option<&'static Self> {
        BUILDS.iter().find(|build| build.target == target && build.simulated == simulated)
    }
}

impl Module {
    /// Decompresses what the driver loads: a code object, or PTX that ends in a zero byte.
    pub fn image(&self) -> Image {
        let mut buffer = vec![0; self.bytes.len() + IMAGE_ALIGNMENT];
        let start = buffer.as_ptr().addr().wrapping_neg() % IMAGE_ALIGNMENT;
        buffer.truncate(start + self.bytes.len());
        self.decompress(&mut buffer[start..]).expect("the build script made the pack");
        Image { buffer, start }
    }

    fn decompress(&self, image: &mut [u8]) -> io::Result<()> {
        let mut pack = zstd::Decoder::with_buffer(PACKS[self.pack])?;
        io::copy(&mut pack.by_ref().take(self.bytes.start as u64), &mut io::sink())?;
        pack.read_exact(image)
    }
}

/// A module's bytes, aligned as a runtime needs them. They keep their address when the value moves.
pub struct Image {
    buffer: Vec<u8>,
    start: usize,
}

impl Deref for Image {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[self.start..]
    }
}

#[cfg(simulator)]
macro_rules! linked {
    ($symbol:ident) => {{
        unsafe extern "C" {
            fn $symbol(params: *const c_void, shared: *mut c_void);
        }
        $symbol
    }};
}

/// Every build in this program.
pub static BUILDS: &[Build] = include!(concat!(env!("OUT_DIR"), "/catalog.rs"));

/// Zstandard frames, each of which holds one module's images for the targets of one family.
static PACKS: &[&[u8]] = include!(concat!(env!("OUT_DIR"), "/packs.rs"));

#[cfg(test)]
mod tests {
    use super::*;
    use crate::targets::NVIDIA;

    #[test]
    fn each_image_is_aligned_and_is_what_clang_wrote() {
        let files: &[&str] = include!(concat!(env!("OUT_DIR"), "/compiled.rs"));
        let modules = Vec::from_iter(BUILDS.iter().flat_map(|build| build.modules.iter().map(move |of| (build, of))));
        assert_eq!(modules.len(), files.len());
        for ((build, module), file) in modules.into_iter().zip(files) {
            let mut expected = if build.simulated { build.target.into() } else { std::fs::read(file).unwrap() };
            if build.simulated || build.target == NVIDIA {
                expected.push(0);
            }
            let image = module.image();
            assert!(*image == expected && image.as_ptr().addr().is_multiple_of(8), "{file}");
        }
    }
}
