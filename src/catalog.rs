//! The kernels that the build script embedded.

use std::ffi::c_void;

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
    /// What the driver loads: a code object, or PTX that ends in a zero byte.
    pub image: &'static [u8],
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

/// The HIP runtime reads a code object's headers in place.
#[allow(dead_code, reason = "a build without clang embeds none")]
#[repr(C, align(8))]
struct Aligned<const BYTES: usize>([u8; BYTES]);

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
