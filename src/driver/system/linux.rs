//! Reads the amdgpu driver's files in sysfs. On other systems there are none, and so no answers.

use std::fs;
use std::path::Path;

/// `pci` is the GPU's address, and `total` the memory that its runtime reports.
pub fn free_memory(sysfs: &Path, pci: &str, total: usize) -> Option<usize> {
    let device = sysfs.join("bus/pci/devices").join(pci.to_lowercase());
    let bytes = |name: String| fs::read_to_string(device.join(name)).ok()?.trim().parse::<usize>().ok();
    let size = |pool| bytes(format!("mem_info_{pool}_total"));
    // A runtime that reports more than the VRAM serves an integrated GPU from borrowed RAM, which the driver calls GTT.
    let pool = if total <= size("vram")? { "vram" } else { "gtt" };
    Some(size(pool)?.saturating_sub(bytes(format!("mem_info_{pool}_used"))?))
}

/// A node's properties cannot be read in a container that was not given its GPU.
pub fn targets(sysfs: &Path) -> Vec<String> {
    let nodes = fs::read_dir(sysfs.join("class/kfd/kfd/topology/nodes")).into_iter().flatten().flatten();
    let target = |node: fs::DirEntry| {
        let properties = fs::read_to_string(node.path().join("properties")).ok()?;
        let number = properties.lines().find_map(|line| line.strip_prefix("gfx_target_version "))?;
        // The driver writes gfx90a as 90010, and a processor as 0.
        let number = number.trim().parse::<u32>().ok().filter(|&number| number > 0)?;
        Some(format!("gfx{}{:x}{:x}", number / 10_000, number / 100 % 100, number % 100))
    };
    nodes.filter_map(target).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;

    fn write(path: &Path, text: &str) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// Each pair is a total and how much of it is used.
    fn free(vram: [usize; 2], gtt: [usize; 2], total: usize) -> Option<usize> {
        let sysfs = tempfile::tempdir().unwrap();
        let files = ["vram_total", "vram_used", "gtt_total", "gtt_used"];
        for (name, bytes) in files.into_iter().zip([vram, gtt].concat()) {
            write(&sysfs.path().join(format!("bus/pci/devices/0000:0c:00.0/mem_info_{name}")), &format!("{bytes}\n"));
        }
        assert_eq!(free_memory(sysfs.path(), "0000:03:00.0", total), None);
        free_memory(sysfs.path(), "0000:0C:00.0", total)
    }

    #[test]
    fn what_the_desktop_holds_is_not_free() {
        assert_eq!(free([12 * GIB, 3 * GIB / 2], [16 * GIB, GIB], 12 * GIB), Some(21 * GIB / 2));
        assert_eq!(free([12 * GIB, 13 * GIB], [16 * GIB, 0], 12 * GIB - 4096), Some(0));
    }

    #[test]
    fn an_integrated_gpu_is_held_to_the_memory_that_it_works_in() {
        assert_eq!(free([GIB / 2, GIB / 2], [110 * GIB, 2 * GIB], 110 * GIB), Some(108 * GIB));
        assert_eq!(free([96 * GIB, 2 * GIB], [16 * GIB, 0], 96 * GIB), Some(94 * GIB));
    }

    #[test]
    fn the_compute_driver_names_each_gpu() {
        let sysfs = tempfile::tempdir().unwrap();
        assert!(targets(sysfs.path()).is_empty());
        for (node, number) in [0, 90010, 120001].into_iter().enumerate() {
            let path = sysfs.path().join(format!("class/kfd/kfd/topology/nodes/{node}/properties"));
            write(&path, &format!("simd_count 8\ngfx_target_version {number}\n"));
        }
        let mut found = targets(sysfs.path());
        found.sort();
        assert_eq!(found, ["gfx1201", "gfx90a"]);
    }
}
