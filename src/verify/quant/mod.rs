#[cfg(all(test, target_arch = "x86_64"))]
mod avx2_tests;
pub mod cases;
pub mod reference;
