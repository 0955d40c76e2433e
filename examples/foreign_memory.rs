//! Runs a kernel on another crate's device pointers and stream: `cargo run --example foreign_memory -- hip`, or
//! `cargo run --features cuda --example foreign_memory -- cuda`.

use std::error::Error;

use lanefuse::{DType, Device, Matmul, Tensor};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let kind = std::env::args().nth(1).unwrap_or("hip".into());
    multiply_on(&other_crate::Stream::new(other_crate::load_runtime(&kind)?, kind == "cuda")?, &format!("{kind}:0"))
}

/// `name` is the stream's GPU.
pub(crate) fn multiply_on(stream: &other_crate::Stream, name: &str) -> Result<()> {
    let a = stream.upload(&[1., 2., 3., 4., 5., 6.])?;
    let out = stream.upload(&[0.; 4])?;

    // SAFETY: the stream is that GPU's, and is dropped after the device and its tensors.
    let device = unsafe { Device::open_on_stream(name, stream.handle)? };
    // SAFETY: the buffers hold six and four floats, outlive the views, and are used on this stream alone.
    let (a_view, out_view) = unsafe {
        (
            Tensor::from_raw_parts(&device, a.pointer, DType::F32, &[2, 3], &[3, 1])?,
            Tensor::from_raw_parts(&device, out.pointer, DType::F32, &[2, 2], &[2, 1])?,
        )
    };
    Matmul::new(&a_view, &a_view.t()?).run(&out_view)?;

    // Nothing has to wait in between: the stream puts the other crate's copy after the kernel.
    let product = out.download()?;
    println!("{product:?} on {device}");
    assert_eq!(product, [14., 32., 32., 77.]);
    Ok(())
}

/// What a tensor library has already: a stream and buffers, straight from the GPU's runtime.
pub(crate) mod other_crate {
    use std::ffi::{c_int, c_uint, c_void};
    use std::ptr::null_mut;

    use libloading::Library;

    use super::Result;

    type Handle = *mut c_void;

    /// Calls the runtime's function of that name, which must take these types.
    macro_rules! call {
        ($stream:expr, $names:expr, $($argument:expr => $type:ty),*) => {{
            let name: &str = $names[usize::from($stream.cuda)];
            match ($stream.runtime)(name) {
                Some(address) => {
                    let function = std::mem::transmute::<*const c_void, unsafe extern "C" fn($($type),*) -> c_int>(address);
                    check(name, function($($argument),*))
                }
                None => Err(format!("the runtime has no function {name}").into()),
            }
        }};
    }

    fn check(name: &str, status: c_int) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(format!("{name} failed with error {status}").into()) }
    }

    /// Looks up a function of the GPU's runtime.
    pub type Runtime = Box<dyn Fn(&str) -> Option<*const c_void>>;

    /// `kind` is `hip` or `cuda`.
    pub fn load_runtime(kind: &str) -> Result<Runtime> {
        let names: &[_] = match kind {
            "hip" => &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "amdhip64_7.dll", "amdhip64_6.dll"],
            "cuda" => &["libcuda.so.1", "nvcuda.dll"],
            _ => return Err("the argument is hip or cuda".into()),
        };
        // SAFETY: a library of such a name is the GPU's runtime.
        let library = names.iter().find_map(|name| unsafe { Library::new(name) }.ok());
        let library = library.ok_or_else(|| format!("none of {} is on the loader's path", names.join(", ")))?;
        // It is never unloaded, since a GPU's runtime leaves threads behind.
        let library: &Library = Box::leak(Box::new(library));
        // SAFETY: only the symbol's address is read.
        Ok(Box::new(|name| unsafe { library.get::<*const c_void>(name.as_bytes()) }.ok().map(|symbol| *symbol)))
    }

    pub struct Stream {
        runtime: Runtime,
        cuda: bool,
        pub handle: Handle,
    }

    impl Stream {
        /// On GPU 0.
        pub fn new(runtime: Runtime, cuda: bool) -> Result<Self> {
            let mut stream = Self { runtime, cuda, handle: null_mut() };
            // SAFETY: the types are those of the runtimes' headers, and each pointer is to a local.
            unsafe {
                call!(stream, ["hipInit", "cuInit"], 0 => c_uint)?;
                if stream.cuda {
                    // lanefuse works in the primary context, as CUDA's own libraries do.
                    let mut context = null_mut();
                    call!(stream, ["cuDevicePrimaryCtxRetain"; 2], &mut context => *mut Handle, 0 => c_int)?;
                    call!(stream, ["cuCtxSetCurrent"; 2], context => Handle)?;
                }
                let names = ["hipStreamCreateWithFlags", "cuStreamCreate"];
                call!(stream, names, &mut stream.handle => *mut Handle, 0 => c_uint)?;
            }
            Ok(stream)
        }

        pub fn upload(&self, values: &[f32]) -> Result<Buffer<'_>> {
            let (mut pointer, bytes) = (null_mut(), size_of_val(values));
            // SAFETY: the pointer is to a local.
            unsafe { call!(self, ["hipMalloc", "cuMemAlloc_v2"], &mut pointer => *mut Handle, bytes => usize)? };
            let buffer = Buffer { stream: self, pointer, len: values.len() };
            let (names, from) = (["hipMemcpyHtoDAsync", "cuMemcpyHtoDAsync_v2"], values.as_ptr());
            // SAFETY: both sides have `bytes` bytes, and `values` stays borrowed until the copy is done.
            unsafe {
                call!(self, names, pointer => Handle, from => *const f32, bytes => usize, self.handle => Handle)?
            };
            self.synchronize().map(|()| buffer)
        }

        fn synchronize(&self) -> Result<()> {
            // SAFETY: the stream is live.
            unsafe { call!(self, ["hipStreamSynchronize", "cuStreamSynchronize"], self.handle => Handle) }
        }
    }

    impl Drop for Stream {
        fn drop(&mut self) {
            if !self.handle.is_null() {
                // SAFETY: the stream is live, and its buffers are gone.
                let _ = unsafe { call!(self, ["hipStreamDestroy", "cuStreamDestroy_v2"], self.handle => Handle) };
            }
        }
    }

    pub struct Buffer<'a> {
        stream: &'a Stream,
        pub pointer: Handle,
        len: usize,
    }

    impl Buffer<'_> {
        pub fn download(&self) -> Result<Vec<f32>> {
            let (&Self { stream, pointer, len }, mut values) = (self, vec![0.; self.len]);
            let (to, bytes) = (values.as_mut_ptr(), len * size_of::<f32>());
            let names = ["hipMemcpyDtoHAsync", "cuMemcpyDtoHAsync_v2"];
            // SAFETY: both sides have `bytes` bytes, and `values` is left alone until the copy is done.
            unsafe {
                call!(stream, names, to => *mut f32, pointer => Handle, bytes => usize, stream.handle => Handle)?
            };
            stream.synchronize().map(|()| values)
        }
    }

    impl Drop for Buffer<'_> {
        fn drop(&mut self) {
            let _ = self.stream.synchronize();
            // SAFETY: the memory is this buffer's, and no queued work uses it any more.
            let _ = unsafe { call!(self.stream, ["hipFree", "cuMemFree_v2"], self.pointer => Handle) };
        }
    }
}
