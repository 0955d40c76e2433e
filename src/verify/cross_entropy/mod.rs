pub mod cases;
pub mod linear_cases;
pub mod reference;
