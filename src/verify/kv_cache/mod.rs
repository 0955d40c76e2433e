pub mod cases;
pub mod reference;
pub mod rotated_cases;
