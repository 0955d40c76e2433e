//! Which versions of HIP can run the kernels.

use libloading::Library;

use super::hip::is_integrated;
use crate::targets::family_of;

/// Major and minor.
pub type Version = (u32, u32);

/// The oldest that is known to load code objects of version 5. Debian 12's 5.2 does not.
pub const OLDEST_RUNTIME: Version = (5, 7);

/// The oldest runtime for Linux that loads the kernels, and whose HIP and HSA libraries both know the target.
pub fn oldest_runtime_for(gfx: &str) -> Version {
    match gfx {
        "gfx1150" | "gfx1151" => (6, 1),
        "gfx1200" | "gfx1201" => (6, 3),
        "gfx1152" | "gfx1153" => (6, 4),
        "gfx950" => (7, 0),
        _ => OLDEST_RUNTIME,
    }
}

/// `None` if a runtime of this version will do for a machine with these GPUs. It has to know one of the cards, or
/// without any card, one of the integrated GPUs.
pub fn why_too_old(version: Version, targets: &[String]) -> Option<String> {
    let supported = targets.iter().filter(|gfx| family_of(gfx).is_some());
    let gfx = supported.min_by_key(|gfx| (is_integrated(gfx), oldest_runtime_for(gfx)));
    let needed = gfx.map_or(OLDEST_RUNTIME, |gfx| oldest_runtime_for(gfx));
    let subject =
        gfx.filter(|_| needed > OLDEST_RUNTIME).map_or("the kernels need".into(), |gfx| format!("{gfx} needs"));
    let text = |(major, minor): Version| format!("{major}.{minor}");
    (version < needed).then(|| format!("{subject} HIP {} or later, not {}", text(needed), text(version)))
}

/// The version in the name of the file that the loader took, as in `libamdhip64.so.6.1.60100`.
#[cfg(unix)]
pub fn in_file_name(library: &Library) -> Option<Version> {
    use std::ffi::{CStr, OsStr, c_void};
    use std::os::unix::ffi::OsStrExt;

    // SAFETY: the symbol's address is only looked up. `Dl_info` is pointers, which may be null, and on success the file's
    // name is a C string that lives as long as the library.
    let path = unsafe {
        let (symbol, mut info) = (*library.get::<*const c_void>(b"hipInit").ok()?, std::mem::zeroed());
        (libc::dladdr(symbol, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))?
    };
    let file = std::fs::canonicalize(OsStr::from_bytes(path.to_bytes())).ok()?;
    let mut numbers = file.file_name()?.to_str()?.strip_prefix("libamdhip64.so.")?.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// Windows' names have no minor version, and its runtimes share no library.
#[cfg(not(unix))]
pub fn in_file_name(_: &Library) -> Option<Version> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runtime_must_load_the_kernels_and_know_the_best_gpu() {
        for (version, targets, expected) in [
            ((5, 2), "", Some("the kernels need HIP 5.7 or later, not 5.2")),
            ((5, 2), "gfx1031", Some("the kernels need HIP 5.7 or later, not 5.2")),
            ((5, 7), "gfx1031", None),
            ((6, 3), "gfx1152", Some("gfx1152 needs HIP 6.4 or later, not 6.3")),
            ((6, 4), "gfx1153", None),
            // It would fall back to the integrated GPU.
            ((5, 7), "gfx1036 gfx1201", Some("gfx1201 needs HIP 6.3 or later, not 5.7")),
            ((5, 7), "gfx1150 gfx1100", None),
            ((5, 7), "gfx1201 gfx1100", None),
            ((6, 0), "gfx803 gfx1151", Some("gfx1151 needs HIP 6.1 or later, not 6.0")),
        ] {
            let targets = Vec::from_iter(targets.split_whitespace().map(String::from));
            assert_eq!(why_too_old(version, &targets).as_deref(), expected, "{targets:?}");
        }
    }
}
