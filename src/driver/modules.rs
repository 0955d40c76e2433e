//! The kernels that are loaded on a device. All of its streams share them.

use std::collections::HashMap;
use std::ffi::{CString, c_uint};
use std::sync::{Arc, Mutex};

use super::{Context, Handle};
use crate::Result;
use crate::catalog::{Image, Kernel, Module};

pub struct Modules {
    context: Arc<Context>,
    loaded: Mutex<Loaded>,
}

#[derive(Default)]
struct Loaded {
    /// A runtime may read a module's image for as long as it is loaded.
    modules: HashMap<&'static str, (Handle, Image)>,
    functions: HashMap<&'static str, (Handle, c_uint)>,
    is_kept: bool,
}

impl Modules {
    pub fn new(context: &Arc<Context>) -> Self {
        Self { context: context.clone(), loaded: Mutex::default() }
    }

    /// A kernel's function, and the dynamic LDS to launch it with. Modules are decompressed and loaded on first use, so
    /// that a short command pays only for the kernels that it runs.
    pub fn function(&self, module: &Module, kernel: &Kernel) -> Result<(Handle, c_uint)> {
        let (context, mut loaded) = (&self.context, self.loaded.lock().unwrap());
        if let Some(&function) = loaded.functions.get(kernel.name) {
            return Ok(function);
        }
        let what = format!("loading the kernel {}", kernel.name);
        if !loaded.modules.contains_key(module.name) {
            let (mut handle, image) = (0, module.image());
            // SAFETY: the image is aligned, is kept until the module is unloaded, and was built for this runtime.
            context.call(&what, |api| unsafe { (api.load_module)(&mut handle, image.as_ptr()) })?;
            loaded.modules.insert(module.name, (handle, image));
        }
        let (handle, _) = loaded.modules[module.name];
        let (mut function, name) = (0, CString::new(kernel.name).expect("a symbol holds no zero byte"));
        // SAFETY: the module is loaded, and the name ends in a zero byte.
        context.call(&what, |api| unsafe { (api.function)(&mut function, handle, name.as_ptr()) })?;
        let lds = context.runtime.prepare(function, kernel).map_err(|status| context.error(&what, status))?;
        loaded.functions.insert(kernel.name, (function, lds));
        Ok((function, lds))
    }

    /// The kernels that have been launched so far.
    pub fn launched(&self) -> Vec<&'static str> {
        self.loaded.lock().unwrap().functions.keys().copied().collect()
    }

    /// Leaves the modules loaded until the process ends. This is for kernels on a stream that nobody here waits for.
    pub fn keep(&self) {
        self.loaded.lock().unwrap().is_kept = true;
    }
}

impl Drop for Modules {
    /// Errors are dropped: they mean that the device is lost, and the modules with it.
    fn drop(&mut self) {
        let Loaded { modules, is_kept, .. } = std::mem::take(self.loaded.get_mut().unwrap());
        if is_kept {
            return std::mem::forget(modules);
        }
        for &(module, _) in modules.values() {
            // SAFETY: every driver that shared the modules has waited for its stream, and nothing can be launched any more.
            let _ = self.context.status(|api| unsafe { (api.unload_module)(module) });
        }
    }
}
