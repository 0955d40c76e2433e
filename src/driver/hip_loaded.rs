//! The HIP runtime that the process had loaded before this crate looked for one.
//!
//! PyTorch brings its own, in a folder that the loader does not search. A second runtime in the process would know
//! nothing of its streams and its memory.

use std::path::PathBuf;
use std::sync::OnceLock;

/// It is looked for once, before this crate loads any runtime, so that one of ours never passes for another library's.
pub fn already_loaded() -> Option<&'static PathBuf> {
    static FOUND: OnceLock<Option<PathBuf>> = OnceLock::new();
    FOUND.get_or_init(find).as_ref()
}

/// The runtime that is loaded now, whoever loaded it.
#[cfg(target_os = "linux")]
pub(super) fn find() -> Option<PathBuf> {
    use std::ffi::{CStr, OsStr, c_int, c_void};
    use std::os::unix::ffi::OsStrExt;
    use std::path::Path;

    unsafe extern "C" fn visit(library: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader passes a record whose name is a C string, and `found` is the local below.
        let (name, found) = unsafe { (CStr::from_ptr((*library).dlpi_name), &mut *found.cast::<Option<PathBuf>>()) };
        let path = Path::new(OsStr::from_bytes(name.to_bytes()));
        // A wheel's copy may have a hash in its name.
        *found = path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"libamdhip64")).then(|| path.into());
        found.is_some().into()
    }

    let mut found: Option<PathBuf> = None;
    // SAFETY: `visit` has the type that the loader calls, and is given the pointer that it expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}

/// Given a bare name, Windows' loader returns the loaded library of that name, wherever it came from.
#[cfg(windows)]
pub(super) fn find() -> Option<PathBuf> {
    let is_loaded = |name: &&&str| libloading::os::windows::Library::open_already_loaded(name).is_ok();
    super::hip::LIBRARY_NAMES.iter().find(is_loaded).map(PathBuf::from)
}

/// HIP exists for no other system.
#[cfg(not(any(target_os = "linux", windows)))]
pub(super) fn find() -> Option<PathBuf> {
    None
}
