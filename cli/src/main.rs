//! The `lanefuse` command.

fn main() {}
