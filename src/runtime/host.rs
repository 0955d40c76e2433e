//! How an op's CPU version reaches its tensors: a row at a time, as f32, whatever the type and the strides.

use std::cell::Cell;
use std::hint::black_box;
use std::marker::PhantomData;
use std::slice;
use std::sync::MutexGuard;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;

use crate::{DType, Element, Tensor};

/// Below this many elements, a task costs more to hand to another thread than to do.
const TASK_ELEMENTS: usize = 1 << 14;

thread_local! {
    /// The row that [`Host::write_rows`] has filled. Allocating and zeroing it costs as much as a small op's own work.
    static ROW: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

/// Proof that this op holds the CPU device's lock, so that nothing else touches its tensors. The runner has also
/// checked that what the op writes overlaps nothing else that it uses.
pub struct Host<'a>(PhantomData<&'a ()>);

impl<'a> Host<'a> {
    pub fn new(_lock: &'a MutexGuard<()>) -> Self {
        Self(PhantomData)
    }

    /// An operand's rows. They run along the last axis, and are counted over all the others.
    pub fn rows<'t>(&'t self, tensor: &'t Tensor) -> Rows<'t> {
        let (width, step) = tensor.layout().axes().next_back().unwrap_or((1, 1));
        Rows { tensor, count: tensor.len().checked_div(width).unwrap_or(0), width, step }
    }

    /// A float operand's elements in row-major order.
    pub fn floats(&self, tensor: &Tensor) -> Vec<f32> {
        let rows = self.rows(tensor);
        if rows.count == 1 {
            return rows.get(0);
        }
        let mut values = vec![0.0; tensor.len()];
        let chunks = values.par_chunks_mut(rows.width.max(1)).with_min_len(rows.per_task());
        chunks.enumerate().for_each(|(row, values)| rows.read(row, values));
        values
    }

    /// An operand's elements in row-major order, unconverted: indices, for one.
    pub fn elements<T: Element>(&self, tensor: &Tensor) -> Vec<T> {
        assert_eq!(T::DTYPE, tensor.dtype());
        let rows = self.rows(tensor);
        // SAFETY: each element lies within the tensor, and has this type.
        let element = |row, column| unsafe { rows.start::<T>(row).add(column * rows.step).read() };
        (0..tensor.len()).map(|index| element(index / rows.width, index % rows.width)).collect()
    }

    /// Writes all of a contiguous operand, unconverted.
    pub fn set_elements<T: Element>(&self, tensor: &Tensor, values: &[T]) {
        assert!(T::DTYPE == tensor.dtype() && tensor.is_contiguous() && tensor.len() == values.len());
        // SAFETY: the tensor is that many elements of this type, and no slice of it is held between calls.
        unsafe { tensor.pointer::<T>().copy_from(values.as_ptr(), values.len()) };
    }

    /// Writes all of a float operand, from values in row-major order.
    pub fn set_floats(&self, tensor: &Tensor, values: &[f32]) {
        self.write_rows(tensor, |row, out| out.copy_from_slice(&values[row * out.len()..][..out.len()]));
    }

    /// Writes every row of a float operand, in parallel: `fill` gets the row's number, and must set all of its values.
    /// It may read that same row first, but no other row of this tensor.
    pub fn write_rows(&self, tensor: &Tensor, fill: impl Fn(usize, &mut [f32]) + Sync) {
        let rows = self.rows(tensor);
        let write = |row| {
            let mut buffer = ROW.take();
            buffer.resize(buffer.len().max(rows.width), 0.0);
            let values = &mut buffer[..rows.width];
            fill(row, values);
            // SAFETY: each row goes to one task.
            unsafe { rows.write(row, values) };
            ROW.set(buffer);
        };
        (0..rows.count).into_par_iter().with_min_len(rows.per_task()).for_each(write);
    }
}

#[derive(Clone, Copy)]
pub struct Rows<'a> {
    tensor: &'a Tensor,
    pub count: usize,
    pub width: usize,
    /// How many elements apart the neighbours in a row lie.
    pub step: usize,
}

impl<'a> Rows<'a> {
    /// The fewest rows that are worth a task of their own.
    pub fn per_task(&self) -> usize {
        TASK_ELEMENTS.div_ceil(self.width.max(1))
    }

    /// The first element of a row.
    pub fn start<T>(&self, row: usize) -> *mut T {
        assert!(row < self.count && size_of::<T>() == self.tensor.dtype().size());
        self.tensor.pointer::<T>().wrapping_add(self.tensor.layout().row_offset(row))
    }

    pub fn get(&self, row: usize) -> Vec<f32> {
        // SAFETY: whoever writes a row has it to themselves, and the view ends with the copy.
        if let Some(values) = unsafe { self.view(row) } {
            return values.to_vec();
        }
        let mut values = vec![0.0; self.width];
        self.read(row, &mut values);
        values
    }

    /// A row without a copy, if it is dense f32.
    ///
    /// # Safety
    ///
    /// Nothing may write this row while the result lives.
    pub unsafe fn view(&self, row: usize) -> Option<&'a [f32]> {
        let is_floats = self.tensor.dtype() == DType::F32 && self.step == 1;
        // SAFETY: the row lies within the tensor, and the caller vouches for the rest.
        is_floats.then(|| unsafe { slice::from_raw_parts(self.start(row), self.width) })
    }

    pub fn read(&self, row: usize, values: &mut [f32]) {
        match self.tensor.dtype() {
            DType::F32 => self.read_as(row, values, |from: &[f32], to| to.copy_from_slice(from)),
            DType::F16 => self.read_as(row, values, widen),
            // The `half` crate's own conversion branches on NaN, which keeps it from being vectorised.
            DType::BF16 => self.read_as(row, values, |from: &[u16], to| {
                to.iter_mut().zip(from).for_each(|(to, &bits)| *to = f32::from_bits(u32::from(bits) << 16));
            }),
            other => unreachable!("the op's check let {other} pass for a float"),
        }
    }

    /// Rounds to the nearest.
    ///
    /// # Safety
    ///
    /// No other thread may read or write this row meanwhile.
    pub unsafe fn write(&self, row: usize, values: &[f32]) {
        // SAFETY: passed on to the caller.
        unsafe {
            match self.tensor.dtype() {
                DType::F32 => self.write_as(row, values, <[f32]>::copy_from_slice),
                DType::F16 => self.write_as(row, values, <[f16]>::convert_from_f32_slice),
                DType::BF16 => self.write_as(row, values, <[bf16]>::convert_from_f32_slice),
                other => unreachable!("the op's check let {other} pass for a float"),
            }
        }
    }

    /// The length of the pieces that lie side by side in memory: the whole row, or single elements.
    fn piece(&self, values: usize) -> usize {
        assert_eq!(values, self.width);
        if self.step == 1 { self.width } else { 1 }
    }

    fn read_as<T>(&self, row: usize, values: &mut [f32], convert: impl Fn(&[T], &mut [f32])) {
        let (start, piece) = (self.start::<T>(row), self.piece(values.len()));
        for (index, values) in values.chunks_mut(piece).enumerate() {
            // SAFETY: the piece lies within the tensor, and whoever writes a row has it to themselves.
            convert(unsafe { slice::from_raw_parts(start.add(index * self.step), piece) }, values);
        }
    }

    /// # Safety
    ///
    /// As for `write`.
    unsafe fn write_as<T>(&self, row: usize, values: &[f32], convert: impl Fn(&mut [T], &[f32])) {
        let (start, piece) = (self.start::<T>(row), self.piece(values.len()));
        for (index, values) in values.chunks(piece).enumerate() {
            // SAFETY: the piece lies within the tensor, and the caller has the row to itself.
            convert(unsafe { slice::from_raw_parts_mut(start.add(index * self.step), piece) }, values);
        }
    }
}

/// Converts f16 to f32. The `half` crate's own conversion makes a call for every eight values.
pub fn widen(f16s: &[f16], floats: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("f16c") {
        use std::arch::x86_64::{_mm_loadu_si128, _mm256_cvtph_ps, _mm256_storeu_ps};
        #[target_feature(enable = "f16c")]
        fn by_eights(f16s: &[[f16; 8]], floats: &mut [[f32; 8]]) {
            for (f16s, floats) in f16s.iter().zip(floats) {
                // SAFETY: each has eight values.
                unsafe {
                    _mm256_storeu_ps(floats.as_mut_ptr(), _mm256_cvtph_ps(_mm_loadu_si128(f16s.as_ptr().cast())))
                };
            }
        }
        let ((f16s, last_f16s), (floats, last_floats)) = (f16s.as_chunks(), floats.as_chunks_mut());
        // SAFETY: the processor has the feature.
        unsafe { by_eights(f16s, floats) };
        return last_f16s.convert_to_f32_slice(last_floats);
    }
    f16s.convert_to_f32_slice(floats);
}

/// Runs `work` compiled for the widest vector instructions that the processor has. Only what is inlined into the closure
/// gains, so mark it and what it calls `#[inline(always)]`.
#[inline(always)]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the processor has both features.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// A dot product, in enough independent sums to fill the vector units.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<32>(), b.as_chunks::<32>());
    let mut sums = [0.0; 32];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..32 {
            sums[lane] += a[lane] * b[lane];
        }
    }
    let folded: [f32; 8] = std::array::from_fn(|lane| sums[lane] + sums[lane + 8] + sums[lane + 16] + sums[lane + 24]);
    // If the compiler sees the last sum, it vectorises the loop above by pairs, at a quarter of the speed.
    let folded = black_box(folded);
    let [first, second, third, fourth] = std::array::from_fn(|lane| folded[lane] + folded[lane + 4]);
    (first + third) + (second + fourth) + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}
