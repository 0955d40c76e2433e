//! The module `lanefuse._native`: the library's ops on raw pointers. It knows nothing of PyTorch.
//!
//! The module is private to the package, whose Python code vouches for every pointer and stream that it passes in.

mod attention;
mod device;
mod optimizer;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<device::Device>()?;
    module.add_class::<optimizer::Algorithm>()?;
    module.add_class::<optimizer::Optimizer>()?;
    module.add_function(wrap_pyfunction!(attention::attention_forward, module)?)?;
    module.add_function(wrap_pyfunction!(attention::attention_backward, module)?)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))
}
