pub mod cases;
pub mod reference;
pub mod step_cases;
