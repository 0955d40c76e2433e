//! Downloads that run beside the device's work.

use lanefuse::internal::{Downloader, Random};
use lanefuse::{DType, Device, Tensor};

/// Tensors of random bytes, and those bytes one after another.
fn noise(device: &Device, lengths: &[usize]) -> (Vec<Tensor>, Vec<u8>) {
    let mut random = Random::new(1);
    let bytes = Vec::from_iter(lengths.iter().map(|&length| Vec::from_iter((0..length).map(|_| random.bits() as u8))));
    (bytes.iter().map(|bytes| Tensor::from_slice(device, &[bytes.len()], bytes).unwrap()).collect(), bytes.concat())
}

#[test]
fn work_after_a_fence_does_not_reach_a_download() {
    // The smaller amount of pinned memory holds only a part of the largest tensor.
    for (name, pinned_bytes) in [("cpu", 1 << 20), ("sim:gfx1151", 0), ("sim:gfx1151", 1), ("sim:gfx1151", 1 << 20)] {
        let device = Device::open(name).unwrap();
        let (mut downloader, (tensors, expected)) =
            (Downloader::new(&device, pinned_bytes), noise(&device, &[5, 0, 150_001, 4096, 3000]));
        let download = downloader.start(tensors.clone()).unwrap();
        downloader.fence().unwrap();
        tensors.iter().for_each(|tensor| tensor.fill_with_zeros().unwrap());
        assert!(download.wait().unwrap() == expected, "{name} with {pinned_bytes}");
        assert!(downloader.is_idle());
    }
}

#[test]
fn a_download_waits_for_the_work_before_it() {
    let device = Device::open("sim:gfx1151").unwrap();
    let (mut downloader, (tensors, expected)) = (Downloader::new(&device, 1 << 20), noise(&device, &[4096]));
    let copy = Tensor::empty(&device, DType::U8, &[4096]).unwrap();
    copy.copy_from(&tensors[0]).unwrap();
    assert!(downloader.start(vec![copy]).unwrap().wait().unwrap() == expected);
}

#[test]
fn work_that_the_host_waits_for_cannot_overtake_a_fenced_download() {
    let device = Device::open("sim:gfx1151").unwrap();
    let (mut downloader, (tensors, expected)) = (Downloader::new(&device, 1 << 20), noise(&device, &[4096]));
    let download = downloader.start(tensors.clone()).unwrap();
    downloader.fence().unwrap();
    tensors[0].fill_with_zeros().unwrap();
    device.synchronize().unwrap();
    assert!(download.wait().unwrap() == expected);
}

#[test]
fn a_download_outlives_its_tensors_and_its_downloader() {
    let device = Device::open("sim:gfx1151").unwrap();
    let (mut downloader, (tensors, expected)) = (Downloader::new(&device, 1 << 20), noise(&device, &[70_000, 9]));
    drop(downloader.start(tensors.clone()).unwrap());
    let download = downloader.start(tensors).unwrap();
    drop(downloader);
    assert!(download.wait().unwrap() == expected);
    assert_eq!(device.memory_use().in_use, 0);
}

#[test]
fn strided_tensors_and_those_of_other_devices_are_read_too() {
    let device = Device::open("sim:gfx1151").unwrap();
    let mut downloader = Downloader::new(&device, 1 << 20);
    let matrix = Tensor::from_slice(&device, &[2, 2], &[1u8, 2, 3, 4]).unwrap();
    let elsewhere = Tensor::zeros(&Device::cpu(), DType::U8, &[1]).unwrap();
    assert_eq!(downloader.start(vec![matrix.t().unwrap()]).unwrap().wait().unwrap(), [1, 3, 2, 4]);
    assert_eq!(downloader.start(vec![elsewhere, matrix]).unwrap().wait().unwrap(), [0, 1, 2, 3, 4]);
}

#[test]
fn pinned_memory_that_cannot_be_had_is_done_without() {
    let device = Device::open("sim:gfx1151").unwrap();
    let (tensors, expected) = noise(&device, &[100]);
    assert_eq!(Downloader::new(&device, 1 << 40).start(tensors).unwrap().wait().unwrap(), expected);
}
