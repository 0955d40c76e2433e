//! Reads the performance counter that Task Manager shows as a GPU's dedicated memory.

use std::ptr::{null, null_mut};

use windows_sys::Win32::System::Performance::{
    PDH_CSTATUS_NEW_DATA, PDH_CSTATUS_VALID_DATA, PDH_FMT_COUNTERVALUE, PDH_FMT_LARGE, PdhAddEnglishCounterW,
    PdhCloseQuery, PdhCollectQueryData, PdhGetFormattedCounterValue, PdhOpenQueryW,
};

/// The bytes that all programs together hold on the adapter.
pub fn dedicated_usage(luid: u64) -> Option<usize> {
    let (high, low) = (luid >> 32, luid as u32);
    let path = format!("\\GPU Adapter Memory(luid_0x{high:08X}_0x{low:08X}_phys_0)\\Dedicated Usage\0");
    let path = Vec::from_iter(path.encode_utf16());
    let (mut query, mut counter, mut value) = (null_mut(), null_mut(), PDH_FMT_COUNTERVALUE::default());
    // SAFETY: the path ends in a zero, the other pointers are to locals, and the query is open until it is closed here. The
    // format that was asked for says which member of the union is set.
    unsafe {
        if PdhOpenQueryW(null(), 0, &mut query) != 0 {
            return None;
        }
        let answered = PdhAddEnglishCounterW(query, path.as_ptr(), 0, &mut counter) == 0
            && PdhCollectQueryData(query) == 0
            && PdhGetFormattedCounterValue(counter, PDH_FMT_LARGE, null_mut(), &mut value) == 0
            && matches!(value.CStatus, PDH_CSTATUS_VALID_DATA | PDH_CSTATUS_NEW_DATA);
        PdhCloseQuery(query);
        answered.then_some(value.Anonymous.largeValue)?.try_into().ok()
    }
}
