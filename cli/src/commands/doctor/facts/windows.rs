//! What Windows keeps in its device manager and its registry, and not in files.

/// Below `HKEY_LOCAL_MACHINE`, where `TdrDelay` is set.
pub const WATCHDOG_KEY: &str = r"SYSTEM\CurrentControlSet\Control\GraphicsDrivers";

#[derive(Clone)]
pub struct Windows {
    /// Those that are present, with or without their own driver.
    pub adapters: Vec<Adapter>,
    /// `TdrDelay`, if it is set.
    pub watchdog_seconds: Option<u32>,
}

#[derive(Clone)]
pub struct Adapter {
    /// The instance id, as in `PCI\VEN_1002&DEV_744C&...`.
    pub id: String,
    /// As in `32.0.12011.1036`.
    pub driver_version: Option<String>,
}

impl Windows {
    #[cfg(not(windows))]
    pub fn of_this_machine() -> Option<Self> {
        None
    }

    #[cfg(windows)]
    pub fn of_this_machine() -> Option<Self> {
        let registry = |key: &str| windows_registry::LOCAL_MACHINE.open(key).ok();
        let driver_version = |id: &str| {
            let driver = registry(&format!(r"SYSTEM\CurrentControlSet\Enum\{id}"))?.get_string("Driver").ok()?;
            registry(&format!(r"SYSTEM\CurrentControlSet\Control\Class\{driver}"))?.get_string("DriverVersion").ok()
        };
        Some(Self {
            adapters: adapter_ids().into_iter().map(|id| Adapter { driver_version: driver_version(&id), id }).collect(),
            watchdog_seconds: registry(WATCHDOG_KEY).and_then(|key| key.get_u32("TdrDelay").ok()),
        })
    }
}

#[cfg(windows)]
fn adapter_ids() -> Vec<String> {
    use windows_sys::Win32::Devices::DeviceAndDriverInstallation::{
        CM_GETIDLIST_FILTER_CLASS, CM_GETIDLIST_FILTER_PRESENT, CM_Get_Device_ID_ListW, CR_SUCCESS,
    };
    let display_class = windows_sys::w!("{4d36e968-e325-11ce-bfc1-08002be10318}");
    // An id has at most 200 characters.
    let mut ids = vec![0u16; 1 << 16];
    let flags = CM_GETIDLIST_FILTER_CLASS | CM_GETIDLIST_FILTER_PRESENT;
    // SAFETY: the filter ends in a zero, and the length is the buffer's.
    let status = unsafe { CM_Get_Device_ID_ListW(display_class, ids.as_mut_ptr(), ids.len() as u32, flags) };
    let ids = ids.split(|&unit| unit == 0).take_while(|id| status == CR_SUCCESS && !id.is_empty());
    ids.map(String::from_utf16_lossy).collect()
}
