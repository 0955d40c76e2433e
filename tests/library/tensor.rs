//! Views, transfers, other libraries' memory, and the checks on all of them.

use lanefuse::{DType, Device, Error, Matmul, Tensor, bf16, f16};

use crate::{assert_error, devices, floats, tensor};

/// Each element holds its own index.
fn counting(device: &Device, shape: &[usize]) -> Tensor {
    let values = Vec::from_iter((0..shape.iter().product()).map(|index: usize| index as f32));
    Tensor::from_slice(device, shape, &values).unwrap()
}

#[test]
fn views_name_the_right_elements() -> lanefuse::Result<()> {
    for device in devices() {
        let matrix = counting(&device, &[2, 6]);
        assert_eq!(floats(&matrix.narrow(1, 2, 2)?), [2., 3., 8., 9.]);
        assert_eq!(floats(&matrix.select(1, 5)?), [5., 11.]);
        assert_eq!(floats(&matrix.select(0, 1)?.select(0, 1)?), [7.]);
        assert_eq!(floats(&matrix.reshape(&[4, 3])?.t()?.select(0, 1)?), [1., 4., 7., 10.]);
        assert!(matrix.narrow(0, 2, 0)?.to_vec::<f32>()?.is_empty());

        let heads = matrix.narrow(1, 1, 4)?.unflatten(1, 2)?.transpose(0, 1)?;
        assert_eq!((heads.shape(), heads.strides()), (&[2, 2, 2][..], &[2, 6, 1][..]));
        assert_eq!(heads.to_vec::<f32>()?, [1., 2., 7., 8., 3., 4., 9., 10.]);
    }
    Ok(())
}

#[test]
fn impossible_views_are_refused() {
    let matrix = counting(&Device::cpu(), &[2, 6]);
    assert_error(matrix.narrow(1, 5, 2), "2 from 5 pass axis 1");
    assert_error(matrix.narrow(1, 1, usize::MAX), "pass axis 1");
    assert_error(matrix.select(2, 0), "has no axis 2");
    assert_error(matrix.select(0, 0).unwrap().t(), "needs two axes");
    assert_error(matrix.unflatten(1, 4), "4 does not divide");
    assert_error(matrix.unflatten(1, 0), "0 does not divide");
    assert_error(matrix.reshape(&[5, 2]), "cannot view");
    assert_error(matrix.t().unwrap().reshape(&[12]), "cannot view");
    assert_error(matrix.reshape(&[1, 1, 1, 2, 6]), "more than 4 axes");
    assert_error(Tensor::empty(matrix.device(), DType::F32, &[usize::MAX, 2]), "too large");
}

#[test]
fn writing_through_a_view_leaves_its_neighbours() -> lanefuse::Result<()> {
    for device in devices() {
        let matrix = counting(&device, &[2, 4]);
        matrix.select(1, 1)?.write_bytes([-1f32, -2.].map(f32::to_le_bytes).as_flattened())?;
        matrix.select(1, 2)?.fill_with_zeros()?;
        matrix.select(1, 3)?.copy_from(&tensor(&device, DType::BF16, &[2], &[0.5, 1.5]))?;
        assert_eq!(floats(&matrix), [0., -1., 0., 0.5, 4., -2., 0., 1.5]);
    }
    Ok(())
}

#[test]
fn floats_round_to_the_nearest_and_integers_keep_their_bits() -> lanefuse::Result<()> {
    // Two ties, a value past f16's range, and one below its normal numbers.
    let values = [1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0, -0.1, 1e5, 1e-6];
    for device in devices() {
        assert_eq!(tensor(&device, DType::BF16, &[5], &values).to_vec::<bf16>()?, values.map(bf16::from_f32));
        assert_eq!(tensor(&device, DType::F16, &[5], &values).to_vec::<f16>()?, values.map(f16::from_f32));
        let indices = Tensor::from_slice(&device, &[2, 2], &[u32::MAX, 1, 2, 0x7f80_0001])?;
        assert_eq!(indices.t()?.to_vec::<u32>()?, [u32::MAX, 2, 1, 0x7f80_0001]);
        assert_eq!(Tensor::from_slice(&device, &[2, 2], &[1u8, 2, 3, 255])?.t()?.to_vec::<u8>()?, [1, 3, 2, 255]);
    }
    Ok(())
}

#[test]
fn transfers_that_do_not_fit_are_refused() {
    let device = Device::cpu();
    let vector = counting(&device, &[4]);
    assert_error(Tensor::from_slice(&device, &[4], &[0f32; 3]), "takes 16 bytes, not 12");
    assert_error(vector.read_bytes(&mut [0; 17]), "has 16 bytes, not 17");
    assert_error(vector.to_vec::<u32>(), "convert it with `to_dtype`");
    assert_error(vector.to_dtype(DType::U32), "cannot convert f32 to u32");
    assert_error(vector.copy_from(&counting(&device, &[5])), "must have shape [4]");
    assert_error(vector.copy_from(&counting(&Device::cpu(), &[4])), "opened separately");
    assert_eq!(floats(&vector), [0., 1., 2., 3.]);
}

#[test]
fn two_blocks_of_a_matrix_are_refused_just_if_they_share_an_element() -> lanefuse::Result<()> {
    let matrix = counting(&Device::cpu(), &[5, 6]);
    let block = |(row, column)| matrix.narrow(0, row, 2)?.narrow(1, column, 3);
    let corners = || (0..4usize).flat_map(|row| (0..4usize).map(move |column| (row, column)));
    for (from, to) in corners().flat_map(|from| corners().map(move |to| (from, to))) {
        let result = block(to)?.copy_from(&block(from)?);
        if from.0.abs_diff(to.0) < 2 && from.1.abs_diff(to.1) < 3 {
            assert_error(result, "the destination is written, but overlaps the source");
        } else {
            result?;
        }
    }
    Ok(())
}

#[test]
fn an_op_reads_and_writes_another_owners_memory() -> lanefuse::Result<()> {
    let device = Device::cpu();
    // Rows of two, with a gap after each.
    let (mut input, mut output) = ([1f32, 2., f32::NAN, 3., 4.], [-1f32; 5]);
    {
        // SAFETY: each array covers the view, and is left alone until the view is dropped.
        let [input, output] = [&mut input, &mut output].map(|memory| unsafe {
            Tensor::from_raw_parts(&device, memory.as_mut_ptr().cast(), DType::F32, &[2, 2], &[3, 1]).unwrap()
        });
        assert_eq!(device.memory_use().reserved, 0);
        Matmul::new(&input, &input).run(&output)?;
    }
    assert_eq!(output, [7., 10., -1., 15., 22.]);
    assert_eq!(device.memory_use().in_use, 0);
    Ok(())
}

#[test]
fn raw_parts_are_checked_and_a_repeated_row_is_only_read() -> lanefuse::Result<()> {
    let (device, mut memory) = (Device::cpu(), [1f32, 2., 3.]);
    let start = memory.as_mut_ptr().cast::<std::ffi::c_void>();
    // SAFETY: the one view that is not refused lies within `memory`, which outlives it.
    let view = |pointer, strides| unsafe { Tensor::from_raw_parts(&device, pointer, DType::F32, &[2, 2], strides) };
    assert_error(view(std::ptr::null_mut(), &[0, 1]), "cannot point to f32");
    assert_error(view(start.wrapping_byte_add(2), &[0, 1]), "cannot point to f32");
    assert_error(view(start, &[1]), "differ in length");
    assert_error(view(start, &[usize::MAX, 1]), "too large");

    let repeated = view(start, &[0, 1])?;
    assert_error(repeated.fill_with_zeros(), "overlaps itself");
    assert_eq!(repeated.to_vec::<f32>()?, [1., 2., 1., 2.]);
    Ok(())
}

#[test]
fn the_memory_limit_says_what_was_needed_and_the_last_view_frees_the_memory() -> lanefuse::Result<()> {
    const MIB: usize = 1 << 20;
    for device in devices() {
        device.set_memory_limit(8 * MIB);
        let allocate = |mebibytes| Tensor::empty(&device, DType::U8, &[mebibytes * MIB]);
        let view = allocate(6)?.narrow(0, 0, 1)?;
        let error = allocate(4).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { requested, .. } if requested == 4 * MIB));
        let wanted = format!("out of memory on {device}: 4.0 MiB more are needed, with 6.0 MiB in use of 8.0 MiB");
        assert_eq!(error.to_string(), wanted);
        drop(view);
        allocate(8)?;
        assert_eq!((device.memory_use().in_use, device.memory_use().peak), (0, 8 * MIB));
    }
    Ok(())
}

/// These go round the ring of pinned memory more than twice, before the simulator runs any copy that it need not.
#[test]
fn uploads_of_any_size_arrive_whole_and_in_order() {
    let device = Device::open("sim:gfx1151").unwrap();
    let lengths = [1, 63, 5 << 20, 257, 3 << 20, 3 << 20, (21 << 20) + 5, 4 << 20, 9];
    let tensors = lengths.map(|length| Tensor::empty(&device, DType::U8, &[length]).unwrap());
    let bytes = |index: usize| Vec::from_iter((0..lengths[index]).map(|at| (at % 251 + index) as u8));
    for (index, tensor) in tensors.iter().enumerate() {
        tensor.write_bytes(&bytes(index)).unwrap();
    }
    for (index, tensor) in tensors.iter().enumerate() {
        assert!(tensor.to_vec::<u8>().unwrap() == bytes(index), "upload {index}");
    }
}
