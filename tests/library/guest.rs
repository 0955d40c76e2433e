//! Sharing a process with another library that uses the GPU. The simulator stands for the HIP runtime.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use lanefuse::internal::hip::simulated_function;
use lanefuse::{Allocator, DType, Device, Matmul, Tensor};

use crate::{assert_error, filled, floats};

#[path = "../../examples/foreign_memory.rs"]
#[allow(dead_code, reason = "its `main` needs a real runtime")]
mod example;

/// Calls a function of the simulated runtime, which must take these types and succeed.
macro_rules! hip {
    ($name:literal, $($argument:expr => $type:ty),*) => {{
        type Function = unsafe extern "C" fn($($type),*) -> c_int;
        let address = simulated_function($name).unwrap();
        // SAFETY: each use gives the types of HIP's header, and arguments that are valid for the call.
        let function = unsafe { std::mem::transmute::<*const c_void, Function>(address) };
        #[allow(clippy::macro_metavars_in_unsafe)]
        // SAFETY: likewise.
        let status = unsafe { function($($argument),*) };
        assert_eq!(status, 0, $name);
    }};
}

#[test]
fn the_example_multiplies_on_another_librarys_stream() {
    let stream = example::other_crate::Stream::new(Box::new(simulated_function), false).unwrap();
    example::multiply_on(&stream, "sim:gfx1031").unwrap();
}

#[test]
fn work_is_ordered_with_the_streams_owner_and_leaves_it_the_stream() {
    let (mut stream, mut memory) = (null_mut(), null_mut());
    hip!("hipStreamCreateWithFlags", &mut stream => *mut *mut c_void, 1 => c_uint);
    hip!("hipMalloc", &mut memory => *mut *mut c_void, 16 => usize);
    // SAFETY: the stream is destroyed after the device.
    let device = unsafe { Device::open_on_stream("sim:gfx1031", stream) }.unwrap();
    // SAFETY: the memory has 16 bytes, is freed after the view, and is used on this stream alone.
    let view = unsafe { Tensor::from_raw_parts(&device, memory, DType::U8, &[16], &[1]) }.unwrap();

    // Nobody waits for this fill, so only the stream puts it between our write and our read.
    view.write_bytes(&[1; 16]).unwrap();
    hip!("hipMemsetD8Async", memory => *mut c_void, 7 => u8, 8 => usize, stream => *mut c_void);
    assert_eq!(view.to_vec::<u8>().unwrap(), [[7; 8], [1; 8]].concat());

    drop((view, device));
    hip!("hipStreamDestroy", stream => *mut c_void);
    hip!("hipFree", memory => *mut c_void);
}

#[test]
fn the_threads_current_gpu_stays_as_it_was() {
    let assert_is_current = |expected| {
        let mut found = -1;
        hip!("hipGetDevice", &mut found => *mut c_int);
        assert_eq!(found, expected);
    };
    hip!("hipSetDevice", 2 => c_int);
    let device = Device::open("sim:gfx1151").unwrap();
    assert_is_current(2);
    assert_eq!(floats(&filled(&device, DType::BF16, &[3], 2.0)), [2.0; 3]);
    assert_is_current(2);
    drop(device);
    assert_is_current(2);
}

#[test]
fn memory_that_another_library_has_pinned_may_change_once_it_is_written() {
    let device = Device::open("sim:gfx1151").unwrap();
    let (tensor, mut pinned) = (Tensor::empty(&device, DType::U8, &[64]).unwrap(), null_mut());
    hip!("hipHostMalloc", &mut pinned => *mut *mut u8, 64 => usize, 0 => c_uint);
    // SAFETY: it has just been allocated with this size, the simulator initialises it, and it is freed after the last use.
    let bytes = unsafe { std::slice::from_raw_parts_mut(pinned, 64) };
    bytes.fill(3);
    tensor.write_bytes(bytes).unwrap();
    bytes.fill(4);
    assert_eq!(tensor.to_vec::<u8>().unwrap(), [3; 64]);
    hip!("hipHostFree", pinned => *mut u8);
}

/// The rows are odd, so each operand is first copied by a launch of its own.
#[test]
fn another_threads_write_never_lands_among_an_ops_launches() {
    let device = Device::open("sim:gfx1151").unwrap();
    let (shared, done) = (filled(&device, DType::F32, &[1, 3], 1.0), AtomicBool::new(false));
    let out = filled(&device, DType::F32, &[1, 1], 0.0);
    let products: Vec<_> = thread::scope(|scope| {
        scope.spawn(|| {
            for value in [2f32, 1.0].into_iter().cycle().take_while(|_| !done.load(Ordering::Relaxed)) {
                shared.write_bytes(&[value.to_le_bytes(); 3].concat()).unwrap();
            }
        });
        let product = |_| Matmul::new(&shared, &shared.t()?).run(&out).and_then(|()| out.to_vec::<f32>());
        let products = (0..300).map(product).collect();
        done.store(true, Ordering::Relaxed);
        products
    });
    for product in products {
        assert!(matches!(product.as_deref(), Ok([3.0 | 12.0])), "{product:?}");
    }
}

/// Memory of the simulated runtime, which is freed only when the test says so. Every block that it has given is listed.
#[derive(Clone, Default)]
struct Lender(Arc<Mutex<Vec<Arc<usize>>>>);

// SAFETY: each block is a new allocation of the simulated GPU.
unsafe impl Allocator for Lender {
    type Block = Arc<usize>;

    fn allocate(&self, bytes: usize) -> Option<(NonNull<c_void>, Arc<usize>)> {
        let mut memory = null_mut();
        hip!("hipMalloc", &mut memory => *mut *mut c_void, bytes.next_multiple_of(16) => usize);
        let block = Arc::new(memory.expose_provenance());
        self.0.lock().unwrap().push(block.clone());
        Some((NonNull::new(memory)?, block))
    }
}

impl Lender {
    /// How many blocks it gave. All of them must be back.
    fn free_all(&self) -> usize {
        let blocks = std::mem::take(&mut *self.0.lock().unwrap());
        for block in &blocks {
            assert_eq!(Arc::strong_count(block), 1);
            hip!("hipFree", std::ptr::with_exposed_provenance_mut(**block) => *mut c_void);
        }
        blocks.len()
    }
}

/// The simulator runs a stream's work only when something waits for it, so a wait would show in `out`.
#[test]
fn a_call_on_the_callers_stream_and_allocator_waits_for_nothing() {
    let (device, lender, mut stream) = (Device::open("sim:gfx1151").unwrap(), Lender::default(), null_mut());
    hip!("hipStreamCreateWithFlags", &mut stream => *mut *mut c_void, 1 => c_uint);
    // The rows are odd, so each operand is first copied to scratch memory.
    let (a, out) = (filled(&device, DType::F32, &[1, 3], 2.0), filled(&device, DType::F32, &[1, 1], 0.0));
    device.synchronize().unwrap();
    let reserved = device.memory_use().reserved;
    // SAFETY: the stream, the tensors and the lender's blocks stay until the stream has been waited for.
    unsafe {
        let guest = device.on_stream(stream).unwrap().with_allocator(lender.clone());
        let view = |of: &Tensor| Tensor::from_raw_parts(&guest, of.as_ptr(), of.dtype(), of.shape(), of.strides());
        let (a_view, out_view) = (view(&a).unwrap(), view(&out).unwrap());
        assert_error(Matmul::new(&a, &a_view.t().unwrap()).run(&out_view), "opened separately");
        Matmul::new(&a_view, &a_view.t().unwrap()).run(&out_view).unwrap();
        assert_eq!(guest.memory_use().reserved, 0);
        assert!(guest.memory_use().peak > 0);
    }
    assert_eq!(device.memory_use().reserved, reserved);
    assert_eq!(out.to_vec::<f32>().unwrap(), [0.0]);
    hip!("hipStreamSynchronize", stream => *mut c_void);
    assert_eq!(out.to_vec::<f32>().unwrap(), [12.0]);
    assert_eq!(lender.free_all(), 2);
    hip!("hipStreamDestroy", stream => *mut c_void);
}

/// Gives memory that holds sevens, `offset` bytes past an aligned address; none for more than 1,000 bytes.
struct Dirty {
    offset: usize,
}

// SAFETY: the vector covers the range, and its elements stay where they are.
unsafe impl Allocator for Dirty {
    type Block = Vec<u128>;

    fn allocate(&self, bytes: usize) -> Option<(NonNull<c_void>, Vec<u128>)> {
        let mut block = (bytes <= 1000).then(|| vec![7; bytes / 16 + 2])?;
        Some((NonNull::new(block.as_mut_ptr().wrapping_byte_add(self.offset))?.cast(), block))
    }
}

#[test]
fn an_allocators_failures_are_errors() {
    // SAFETY: the allocator gives host memory.
    let [device, misaligned] = [0, 4].map(|offset| unsafe { Device::cpu().with_allocator(Dirty { offset }) });
    assert_eq!(Tensor::empty(&device, DType::U8, &[3]).unwrap().to_vec::<u8>().unwrap(), [0; 3]);
    assert_error(Tensor::empty(&device, DType::U8, &[1001]), "out of memory");
    assert_error(Tensor::empty(&misaligned, DType::U8, &[3]), "no multiple of 16");
    device.set_memory_limit(100);
    assert_error(Tensor::empty(&device, DType::U8, &[101]), "out of memory");
    // SAFETY: the CPU refuses any stream.
    assert_error(unsafe { device.on_stream(null_mut()) }, "has no streams");
}
