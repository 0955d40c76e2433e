pub mod cases;
pub mod decode_cases;
