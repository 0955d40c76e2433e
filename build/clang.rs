//! Runs clang, and caches what it makes by a hash of everything that went in.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs};

use crate::targets::{Family, NVIDIA};
use crate::{Result, setting, stem};

/// The version that the register budgets are checked with.
const CHECKED_VERSION: u32 = 22;
/// The first with every target and builtin that the kernels use.
pub const OLDEST_VERSION: u32 = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    Amd(&'static str, Family),
    Simulated(&'static str, Family),
    /// With the generation of RDNA whose pipeline it runs, or 0 for its own.
    Nvidia(u32),
}

impl Target {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Amd(gfx, _) | Self::Simulated(gfx, _) => gfx,
            Self::Nvidia(_) => NVIDIA,
        }
    }

    pub fn is_simulated(&self) -> bool {
        matches!(self, Self::Simulated(..))
    }

    /// The arguments that select the target and the source, and those that then make a loadable image.
    fn arguments(&self, source: &Path) -> (Vec<String>, &'static [&'static str]) {
        let primitives = |family| match family {
            Family::Rdna2 => "-DLANEFUSE_RDNA=2",
            Family::Rdna3 => "-DLANEFUSE_RDNA=3",
            Family::Rdna4 => "-DLANEFUSE_RDNA=4",
            Family::Cdna => "-DLANEFUSE_CDNA",
        };
        let source = source.display();
        let (line, output): (String, &[&str]) = match *self {
            // Code object version 6, the default, would need ROCm 6.3.
            Self::Amd(gfx, family) => (
                format!(
                    "-x hip --offload-arch={gfx} --offload-device-only --no-gpu-bundle-output -nogpulib -nogpuinc \
                     -mcode-object-version=5 -fuse-cuid=none -O3 -fno-slp-vectorize {} {} {source}",
                    primitives(family),
                    // RDNA 2 has no dual issue, and must be counted without it when it is built for gfx1100.
                    if family == Family::Rdna2 { "-mllvm -amdgpu-enable-vopd=0" } else { "" },
                ),
                &[],
            ),
            Self::Nvidia(rdna) => (
                format!(
                    "-x cuda --cuda-gpu-arch=sm_80 --cuda-feature=+ptx80 --cuda-device-only -nocudainc -nocudalib \
                     -Wno-unknown-cuda-version -fuse-cuid=none -O3 -fno-slp-vectorize -DLANEFUSE_NVIDIA={rdna} {source}"
                ),
                &["-S"],
            ),
            Self::Simulated(gfx, family) => (
                format!(
                    "{HOST} -fno-unroll-loops -I. -DLANEFUSE_SIM={gfx} -DLANEFUSE_SOURCE=<{source}> {} \
                     hip/sim/module.cpp",
                    primitives(family)
                ),
                &["-c"],
            ),
        };
        (line.split_whitespace().map(String::from).collect(), output)
    }
}

const HOST: &str = "-O2 -march=x86-64-v3 -fPIC -fno-exceptions -fno-strict-aliasing -fno-math-errno -Wno-psabi";

/// What a kernel's struct says of itself: threads, bytes of LDS, bytes of arguments, and the two sides of its tile.
pub type Geometry = [u32; 5];

/// One source file, compiled for one target.
pub struct Module {
    pub target: Target,
    pub name: String,
    pub image: PathBuf,
    pub kernels: Vec<(String, Geometry)>,
}

pub struct Clang {
    program: String,
    version: String,
    cache: PathBuf,
}

impl Clang {
    pub fn find(out: &Path) -> Result<Option<Self>> {
        // Beside the profiles' folders, so that debug, release and clippy builds share it.
        let beside_profiles = || out.ancestors().nth(4).unwrap_or(out).join("lanefuse-kernels");
        let cache = setting("LANEFUSE_KERNEL_CACHE").map_or_else(beside_profiles, PathBuf::from);
        fs::create_dir_all(&cache)?;
        let probe = |program: String| {
            let version = String::from_utf8(Command::new(&program).arg("-dumpversion").output().ok()?.stdout).ok()?;
            let major: u32 = version.split('.').next()?.parse().ok()?;
            (major >= OLDEST_VERSION).then(|| Self { program, version, cache: cache.clone() })
        };
        if let Some(program) = setting("LANEFUSE_CLANG") {
            let error = format!("LANEFUSE_CLANG is `{program}`, which is not clang {OLDEST_VERSION} or later");
            return Ok(Some(probe(program).ok_or(error)?));
        }
        // Installing clang later must not leave the CPU-only build in place: a missing file always reruns the script.
        let versions = (OLDEST_VERSION..=CHECKED_VERSION).rev().map(|major| format!("clang-{major}"));
        let rocm = env::var("ROCM_PATH").unwrap_or_else(|_| "/opt/rocm".into()) + "/llvm/bin/clang";
        let found = versions.chain(["clang".into(), rocm]).find_map(probe);
        if found.is_none() {
            println!("cargo::rerun-if-changed=clang-was-not-found");
        }
        Ok(found)
    }

    pub fn compile(&self, target: Target, source: &Path) -> Result<Module> {
        let (arguments, output) = target.arguments(source);
        let base = self.cache_path(&format!("{}-{}", target.name(), stem(source)), &arguments)?;
        let manifest = self.make(&base, "ll", &arguments, &["-DLANEFUSE_MANIFEST", "-S", "-emit-llvm", "-w"])?;
        Ok(Module {
            target,
            name: stem(source),
            image: self.make(&base, "o", &arguments, output)?,
            kernels: fs::read_to_string(manifest)?.lines().filter_map(manifest_entry).collect(),
        })
    }

    pub fn compile_scheduler(&self) -> Result<PathBuf> {
        let arguments: Vec<_> = HOST.split(' ').chain(["hip/sim/scheduler.cpp"]).map(String::from).collect();
        self.make(&self.cache_path("scheduler", &arguments)?, "o", &arguments, &["-c"])
    }

    fn cache_path(&self, name: &str, arguments: &[String]) -> Result<PathBuf> {
        let preprocessed = self.run(self.command(arguments).args(["-E", "-P", "-w", "-o", "-"]))?;
        let mut hasher = DefaultHasher::new();
        (&self.version, COMMON, arguments, preprocessed).hash(&mut hasher);
        Ok(self.cache.join(format!("{name}-{:016x}", hasher.finish())))
    }

    fn make(&self, base: &Path, extension: &str, arguments: &[String], output: &[&str]) -> Result<PathBuf> {
        let path = base.with_extension(extension);
        if !path.exists() {
            // Another build may share the cache, and this one may be interrupted.
            let unfinished = base.with_extension(format!("{extension}.{}", process::id()));
            self.run(self.command(arguments).args(output).arg("-o").arg(&unfinished))?;
            fs::rename(unfinished, &path)?;
        }
        Ok(path)
    }

    fn command(&self, arguments: &[String]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(COMMON).args(arguments);
        command
    }

    fn run(&self, command: &mut Command) -> Result<Vec<u8>> {
        let output = command.output()?;
        let messages = String::from_utf8_lossy(&output.stderr);
        if !output.status.success() {
            let remedy =
                if messages.contains("lld") { "Kernels are linked by lld: install it beside clang." } else { "" };
            return Err(format!("{command:?} failed:\n{messages}{remedy}").into());
        }
        messages.lines().for_each(|line| println!("cargo::warning={line}"));
        Ok(output.stdout)
    }
}

/// Products are fused into sums only within one expression, so that source code decides what is rounded.
const COMMON: [&str; 3] = ["-std=c++20", "-ffp-contract=on", "-Wall"];

/// Reads `@manifest_NAME = ... [5 x i32] [i32 128, i32 40960, ...]`.
fn manifest_entry(line: &str) -> Option<(String, Geometry)> {
    let (name, rest) = line.strip_prefix("@manifest_")?.split_once(' ')?;
    let (numbers, _) = rest.split_once("] [")?.1.split_once(']')?;
    let numbers: Option<Vec<u32>> = numbers.split(", ").map(|item| item.strip_prefix("i32 ")?.parse().ok()).collect();
    Some((name.into(), numbers?.try_into().ok()?))
}
