//! What an op's plan may know of a GPU: its kernels, its size and its dispatch tables.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Result;
use crate::catalog::{Build, Kernel, Module};
use crate::dispatch::Dispatcher;
use crate::driver::Properties;

pub struct Gpu {
    pub build: &'static Build,
    pub properties: Properties,
    pub kernels: HashMap<&'static str, (&'static Module, &'static Kernel)>,
    pub dispatcher: Mutex<Dispatcher>,
    /// A limit below the watchdog's, with which tests make small problems launch in parts.
    pub launch_flops_limit: AtomicU64,
}

impl Gpu {
    pub fn new(build: &'static Build, properties: Properties) -> Result<Self> {
        let dispatcher = Mutex::new(Dispatcher::new(build, properties.compute_units)?);
        let kernels = build.kernels().map(|(module, kernel)| (kernel.name, (module, kernel))).collect();
        Ok(Self { build, properties, kernels, dispatcher, launch_flops_limit: u64::MAX.into() })
    }
}

impl Clone for Gpu {
    fn clone(&self) -> Self {
        let dispatcher = Mutex::new(self.dispatcher.lock().unwrap().clone());
        let (properties, kernels) = (self.properties.clone(), self.kernels.clone());
        let launch_flops_limit = self.launch_flops_limit.load(Ordering::Relaxed).into();
        Self { build: self.build, properties, kernels, dispatcher, launch_flops_limit }
    }
}
