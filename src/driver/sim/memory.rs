//! The simulator's memory. It starts as NaNs and ends at a page that faults, so that a stray access cannot pass.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex};

const PAGE: usize = 4096;
const GUARD: usize = 64 * PAGE;
const POISON_BYTES: usize = 16 << 20;

/// Mapped copy-on-write wherever memory is allocated, so that pages which are never written cost nothing.
static POISON: LazyLock<File> = LazyLock::new(|| {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"lanefuse-poison".as_ptr(), libc::MFD_CLOEXEC) };
    assert!(descriptor >= 0, "memfd_create: {}", std::io::Error::last_os_error());
    // SAFETY: the descriptor is new, and nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(&vec![0xff; POISON_BYTES]).expect("the host has 16 MiB to spare");
    file
});

static ALLOCATIONS: Mutex<BTreeMap<usize, Guarded>> = Mutex::new(BTreeMap::new());

/// Poisoned memory between two guard regions. If its size is a multiple of 16, it ends exactly at the second.
pub struct Guarded {
    mapping: usize,
    pub bytes: usize,
}

impl Guarded {
    pub fn new(bytes: usize) -> Option<Self> {
        let (usable, private) = (bytes.next_multiple_of(PAGE), libc::MAP_PRIVATE | libc::MAP_NORESERVE);
        // SAFETY: the kernel picks a free address.
        let mapping = unsafe {
            libc::mmap(null_mut(), usable + 2 * GUARD, libc::PROT_NONE, private | libc::MAP_ANONYMOUS, -1, 0)
        };
        let guarded = (mapping != libc::MAP_FAILED).then(|| Self { mapping: mapping.expose_provenance(), bytes })?;
        let poison = |offset: usize| {
            let (length, access) = (POISON_BYTES.min(usable - offset), libc::PROT_READ | libc::PROT_WRITE);
            // SAFETY: replaces a part of the mapping just made, which nothing uses yet.
            let part = unsafe {
                libc::mmap(
                    mapping.add(GUARD + offset),
                    length,
                    access,
                    private | libc::MAP_FIXED,
                    POISON.as_raw_fd(),
                    0,
                )
            };
            part != libc::MAP_FAILED
        };
        (0..usable).step_by(POISON_BYTES).all(poison).then_some(guarded)
    }

    pub fn address(&self) -> usize {
        self.mapping + GUARD + self.bytes.next_multiple_of(PAGE) - self.bytes.next_multiple_of(16)
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        let mapping = std::ptr::with_exposed_provenance_mut(self.mapping);
        // SAFETY: the mapping is this value's own, and no Rust reference points into it.
        unsafe { libc::munmap(mapping, self.bytes.next_multiple_of(PAGE) + 2 * GUARD) };
    }
}

pub fn allocate(bytes: usize) -> Option<usize> {
    let memory = Guarded::new(bytes)?;
    let address = memory.address();
    ALLOCATIONS.lock().unwrap().insert(address, memory);
    Some(address)
}

pub fn free(address: usize) -> bool {
    ALLOCATIONS.lock().unwrap().remove(&address).is_some()
}

/// Whether one allocation holds the whole range.
pub fn holds(address: usize, bytes: usize) -> bool {
    let allocations = ALLOCATIONS.lock().unwrap();
    allocations.range(..=address).next_back().is_some_and(|(start, memory)| address + bytes <= start + memory.bytes)
}
