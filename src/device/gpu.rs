//! What an op's plan may know of a GPU: its kernels, its size and its dispatch tables.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::Result;
use crate::catalog::{Build, Kernel, Module};
use crate::dispatch::Dispatcher;
use crate::driver::Properties;

pub struct Gpu {
    pub build: &'static Build,
    pub properties: Properties,
    pub kernels: HashMap<&'static str, (&'static Module, &'static Kernel)>,
    pub dispatcher: Mutex<Dispatcher>,
}

impl Gpu {
    pub fn new(build: &'static Build, properties: Properties) -> Result<Self> {
        let dispatcher = Mutex::new(Dispatcher::new(build, properties.compute_units)?);
        let kernels = build.kernels().map(|(module, kernel)| (kernel.name, (module, kernel))).collect();
        Ok(Self { build, properties, kernels, dispatcher })
    }
}

impl Clone for Gpu {
    fn clone(&self) -> Self {
        let dispatcher = Mutex::new(self.dispatcher.lock().unwrap().clone());
        Self { build: self.build, properties: self.properties.clone(), kernels: self.kernels.clone(), dispatcher }
    }
}
