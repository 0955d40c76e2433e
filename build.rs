//! Compiles every file in `hip/` for every wanted target with plain clang, and embeds the results, compressed.
//!
//! `docs/building.md` lists the environment variables.

#[path = "build/catalog.rs"]
mod catalog;
#[path = "build/clang.rs"]
mod clang;
#[path = "build/pack.rs"]
mod pack;
#[path = "src/targets.rs"]
mod targets;
#[path = "build/wanted.rs"]
mod wanted;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{env, fs, thread};

use clang::{Clang, Module, Target};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() {
    if let Err(error) = build() {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

fn build() -> Result<()> {
    println!("cargo::rerun-if-changed=hip");
    println!("cargo::rerun-if-changed=dispatch");
    println!("cargo::rustc-check-cfg=cfg(simulator)");
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    let targets = wanted::targets()?;
    let mut modules = Vec::new();
    if targets.is_empty() {
        // A build for the CPU alone needs no clang.
    } else if let Some(clang) = Clang::find(&out)? {
        modules = compile_all(&clang, &targets, &files_in("hip", "hip")?)?;
        if targets.iter().any(Target::is_simulated) {
            let kernels = modules.iter().filter(|module| module.target.is_simulated()).map(|module| &module.image);
            cc::Build::new().objects(kernels).object(clang.compile_scheduler()?).try_compile("lanefuse_sim")?;
            println!("cargo::rustc-cfg=simulator");
        }
    } else {
        println!(
            "cargo::warning=clang {} or later was not found, so this build runs on the CPU only. Install clang and \
             lld, or name the compiler in LANEFUSE_CLANG.",
            clang::OLDEST_VERSION
        );
    }
    let (packs, places) = pack::write(&modules, &out)?;
    fs::write(out.join("packs.rs"), catalog::packs(&packs))?;
    fs::write(out.join("catalog.rs"), catalog::kernels(&modules, &places))?;
    fs::write(out.join("compiled.rs"), catalog::compiled(&modules))?;
    fs::write(out.join("tables.rs"), catalog::tables(&files_in("dispatch", "toml")?)?)?;
    Ok(())
}

/// A variable that the build depends on; empty counts as unset.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn files_in(folder: &str, extension: &str) -> Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|path| path.extension().is_some_and(|found| found == extension));
    files.sort();
    Ok(files)
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

/// Cargo hides a build script's output until it ends, so a caller that wants progress names a file to follow.
fn show_progress(line: &str) {
    if let Some(path) = env::var_os("LANEFUSE_BUILD_PROGRESS") {
        // Progress that cannot be shown is no reason to fail.
        let _ = fs::File::options().append(true).open(path).and_then(|mut file| file.write_all(line.as_bytes()));
    }
}

/// The modules in the order of `targets`, then of `sources`.
fn compile_all(clang: &Clang, targets: &[Target], sources: &[PathBuf]) -> Result<Vec<Module>> {
    let jobs = targets.iter().flat_map(|&target| sources.iter().map(move |source| (target, source)));
    let (jobs, done) = (Mutex::new(jobs.enumerate()), Mutex::new(Vec::new()));
    let total = targets.len() * sources.len();
    let next_job = || jobs.lock().unwrap().next();
    let workers: usize = env::var("NUM_JOBS")?.parse()?;
    thread::scope(|scope| {
        for _ in 0..workers {
            scope.spawn(|| {
                while let Some((index, (target, source))) = next_job() {
                    let module = clang.compile(target, source);
                    if module.is_err() {
                        jobs.lock().unwrap().by_ref().for_each(drop);
                    }
                    let mut done = done.lock().unwrap();
                    done.push((index, module));
                    show_progress(&format!(
                        "      Kernel {}/{total}: {} for {}\n",
                        done.len(),
                        stem(source),
                        target.name()
                    ));
                }
            });
        }
    });
    let mut done = done.into_inner().unwrap();
    done.sort_by_key(|&(index, _)| index);
    done.into_iter().map(|(_, module)| module).collect()
}
