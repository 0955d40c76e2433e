//! Which targets to build for.

use std::{env, fs};

use crate::clang::Target;
use crate::targets::{Family, ONE_OF_EACH_FAMILY, TARGETS, family_of};
use crate::{Result, setting};

pub fn targets() -> Result<Vec<Target>> {
    // No emulator runs RDNA 2's machine code, so its choice of primitives can be built for one that is emulated.
    let rdna2_on_gfx1100 = setting("LANEFUSE_RDNA2_ON_GFX1100").is_some();
    let family = |gfx| family_of(gfx).expect("only names from the list get here");
    let mut targets: Vec<Target> = gfx_names()?
        .into_iter()
        .map(|gfx| Target::Amd(gfx, if rdna2_on_gfx1100 && gfx == "gfx1100" { Family::Rdna2 } else { family(gfx) }))
        .collect();
    if env::var_os("CARGO_FEATURE_CUDA").is_some() {
        targets.push(Target::Nvidia(nvidia_pipeline()?));
    }
    // The simulator switches stacks in x86-64 assembly, and guards memory with mmap.
    if env::var_os("CARGO_FEATURE_SIM").is_some() && env::var("TARGET")?.starts_with("x86_64-unknown-linux") {
        targets.extend(ONE_OF_EACH_FAMILY.map(|gfx| Target::Simulated(gfx, family(gfx))));
    }
    Ok(targets)
}

/// The generation of RDNA that NVIDIA's kernels stand in for, or 0.
fn nvidia_pipeline() -> Result<u32> {
    let generation = match setting("LANEFUSE_NVIDIA_PIPELINE").as_deref() {
        None | Some("nvidia") => return Ok(0),
        Some("rdna2") => 2,
        Some("rdna3") => 3,
        Some("rdna4") => 4,
        Some(other) => Err(format!("LANEFUSE_NVIDIA_PIPELINE is `{other}`; it takes nvidia, rdna2, rdna3 or rdna4"))?,
    };
    println!("cargo::rustc-env=LANEFUSE_STANDS_IN_FOR=RDNA {generation}");
    Ok(generation)
}

fn all() -> impl Iterator<Item = &'static str> {
    TARGETS.iter().flat_map(|(_, names)| names.iter().copied())
}

fn gfx_names() -> Result<Vec<&'static str>> {
    let native = native();
    let list = setting("LANEFUSE_GFX").unwrap_or_else(|| if native.is_empty() { "all" } else { "native" }.into());
    let mut names = Vec::new();
    for item in list.split([',', ';', ' ']).filter(|item| !item.is_empty()) {
        match item {
            "all" => names.extend(all()),
            "families" => names.extend(ONE_OF_EACH_FAMILY),
            "native" => names.extend(&native),
            "none" => {}
            _ => names.push(all().find(|&gfx| gfx == item).ok_or_else(|| {
                let known = all().collect::<Vec<_>>().join(", ");
                format!("LANEFUSE_GFX names `{item}`; it takes native, families, all, none, or any of {known}")
            })?),
        }
    }
    names.sort_unstable();
    names.dedup();
    Ok(names)
}

/// The supported GPUs that Linux's compute driver lists. It writes gfx90a as 90010.
fn native() -> Vec<&'static str> {
    let nodes = fs::read_dir("/sys/class/kfd/kfd/topology/nodes").into_iter().flatten().flatten();
    nodes
        .filter_map(|node| {
            let properties = fs::read_to_string(node.path().join("properties")).ok()?;
            let version = properties.lines().find_map(|line| line.strip_prefix("gfx_target_version "))?;
            let version: u32 = version.trim().parse().ok()?;
            let name = format!("gfx{}{:x}{:x}", version / 10000, version / 100 % 100, version % 100);
            all().find(|&gfx| gfx == name)
        })
        .collect()
}
