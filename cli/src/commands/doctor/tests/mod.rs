//! Made-up machines and logs. `tests/cli` has the tests that need a process.

mod collectives;
mod logs;
mod machine;
mod privacy;
mod rules;
