//! Strided views of a device's memory.

mod layout;
mod view;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

pub(crate) use layout::{Layout, MAX_RANK};

use crate::checker::{Checker, ensure};
use crate::device::Buffer;
use crate::{DType, Device, Result};

pub(crate) const CHECK: Checker = Checker("tensor");

/// A view of a device's memory, with up to four axes.
///
/// A clone is another view of the same memory, which lives until its last view is dropped. Operations write through
/// shared references: the device runs them one after another, in the order of the calls.
///
/// ```
/// # use lanefuse::{Device, Tensor};
/// let device = Device::cpu();
/// let matrix = Tensor::from_slice(&device, &[2, 3], &[1f32, 2., 3., 4., 5., 6.])?;
/// assert_eq!(matrix.narrow(1, 1, 2)?.t()?.to_vec::<f32>()?, [2., 5., 3., 6.]);
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    buffer: Arc<Buffer>,
    address: usize,
    dtype: DType,
    layout: Layout,
}

impl Tensor {
    /// A contiguous tensor whose contents are unspecified until something writes them.
    pub fn empty(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = checked(Layout::contiguous(shape), shape)?;
        let buffer = device.allocate(layout.len() * dtype.size())?;
        Ok(Self { address: buffer.address(), buffer: Arc::new(buffer), dtype, layout })
    }

    /// Views memory that another library owns. Strides count elements.
    ///
    /// To put the kernels on that library's stream as well, get `device` from [`Device::open_on_stream`] or
    /// [`Device::on_stream`].
    ///
    /// # Safety
    ///
    /// `pointer` must be memory of `device` (initialised host memory, for the CPU) that covers everything from the first
    /// element to the last. It must be writable, since any view can be given to an operation as its output: on the CPU
    /// that rules out a read-only mapping, and memory that a `&[T]` points to. The one exception is a view that you keep to
    /// yourself, and only ever pass as an input.
    ///
    /// It must stay allocated until every view of it is dropped and the device has finished the work queued on them.
    /// Whatever else uses that memory must be ordered with that work, as sharing a stream does.
    pub unsafe fn from_raw_parts(
        device: &Device,
        pointer: *mut c_void,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        ensure!(CHECK, shape.len() == strides.len(), "shape {shape:?} and strides {strides:?} differ in length");
        let layout = checked(Layout::new(shape.iter().copied().zip(strides.iter().copied())), shape)?;
        let address = pointer.expose_provenance();
        ensure!(CHECK, address != 0 && address.is_multiple_of(dtype.size()), "{pointer:p} cannot point to {dtype}");
        Ok(Self { buffer: Arc::new(Buffer::foreign(device, address)), address, dtype, layout })
    }

    /// The device whose memory this is.
    pub fn device(&self) -> &Device {
        self.buffer.device()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis, outermost first.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// How many elements apart neighbours lie along each axis.
    pub fn strides(&self) -> &[usize] {
        self.layout.strides()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// Whether an axis has length zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the elements lie in row-major order without gaps.
    pub fn is_contiguous(&self) -> bool {
        self.layout.is_contiguous()
    }

    /// The first element's address on the device.
    pub fn as_ptr(&self) -> *mut c_void {
        self.pointer()
    }

    /// The same, as whichever type a kernel's argument has.
    pub(crate) fn pointer<T>(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    pub(crate) fn pointer_or_null<T>(tensor: Option<&Self>) -> *mut T {
        tensor.map_or(std::ptr::null_mut(), Self::pointer)
    }

    /// A stride for a kernel. It is zero along an axis of length one, so that any index there names the same elements.
    pub(crate) fn step(&self, axis: usize) -> i64 {
        if self.shape()[axis] > 1 { self.strides()[axis] as i64 } else { 0 }
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// Whether neighbours along the last axis are neighbours in memory.
    pub(crate) fn has_dense_rows(&self) -> bool {
        self.layout.axes().next_back().is_none_or(|(length, stride)| length <= 1 || stride == 1)
    }

    /// Whether rows are dense, and each starts on a multiple of `bytes` and is a whole number of them long.
    pub(crate) fn has_rows_aligned_to(&self, bytes: usize) -> bool {
        let whole = |elements: usize| (elements * self.dtype.size()).is_multiple_of(bytes);
        let mut axes = self.layout.axes().rev();
        self.has_dense_rows()
            && self.address.is_multiple_of(bytes)
            && whole(axes.next().map_or(1, |(length, _)| length))
            && axes.all(|(length, stride)| length <= 1 || whole(stride))
    }

    /// Whether both name the same elements in the same order.
    pub(crate) fn is_same_view(&self, other: &Self) -> bool {
        (self.address, self.dtype, self.layout) == (other.address, other.dtype, other.layout)
    }

    /// False only if the two surely share no byte. Different columns of one matrix are told apart.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        let (low, high) = if self.address <= other.address { (self, other) } else { (other, self) };
        let gap = high.address - low.address;
        if high.is_empty() || gap >= low.layout.extent() * low.dtype.size() {
            return false;
        }
        let pitch_and_width = |tensor: &Self| {
            tensor.layout.outermost().map(|(pitch, width)| (pitch * tensor.dtype.size(), width * tensor.dtype.size()))
        };
        match (pitch_and_width(low), pitch_and_width(high)) {
            (Some((pitch, low_width)), Some((high_pitch, high_width))) if pitch == high_pitch && pitch > 0 => {
                gap % pitch < low_width || gap % pitch + high_width > pitch
            }
            _ => true,
        }
    }
}

fn checked(layout: Option<Layout>, shape: &[usize]) -> Result<Layout> {
    layout.ok_or_else(|| CHECK.unsupported(format!("shape {shape:?} is too large, or has more than {MAX_RANK} axes")))
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{} {:?} with strides {:?} on {}",
            self.dtype,
            self.shape(),
            self.strides(),
            self.device().name()
        )
    }
}
