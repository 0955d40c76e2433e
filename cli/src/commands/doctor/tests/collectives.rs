//! RCCL and MPI on a made-up machine.

use super::machine::{Machine, ROCM};
use crate::commands::doctor::finding::Problem::NoCollectives;

fn add_rccl(machine: &mut Machine) -> &mut Machine {
    machine.write(format!("{ROCM}/librccl.so.1"), "")
}

fn two_cards() -> Machine {
    let mut machine = Machine::radeon();
    machine.sees((7, 1), &["gfx1201", "gfx1201"]);
    machine
}

#[test]
fn one_card_needs_neither_library() {
    Machine::radeon().gives(&[], &["no RCCL was found", "no mpiexec is on the path"]);
    Machine::windows().gives(&[], &["RCCL has no build for Windows"]);
    add_rccl(&mut Machine::strix_halo()).gives(&[], &["RCCL runs on gfx1151 only from ROCm 7.12 on"]);
}

#[test]
fn two_cards_need_one_of_them() {
    two_cards().warns(NoCollectives, &["no RCCL was found", "Open MPI or MPICH"]);
    add_rccl(&mut two_cards()).gives(&[], &["RCCL is at /opt/rocm-7.1.0/lib/librccl.so.1"]);
    let mut machine = two_cards();
    machine.set("PATH", "/opt/mpi/bin").write("/opt/mpi/bin/mpiexec", "").warns(NoCollectives, &["no MPI library"]);
    machine.write("/opt/mpi/lib/libmpi.so.40", "").gives(&[], &["MPI is at /opt/mpi/bin/mpiexec"]);
}

#[test]
fn a_chipset_slot_puts_rccl_at_risk() {
    let mut machine = two_cards();
    // The slot's port now hangs on another bridge.
    add_rccl(&mut machine).write("/sys/devices/pci0000:00/vendor", "0x1022\n");
    machine.warns(NoCollectives, &["gfx1201 at 0000:03:00.0 is behind a chipset"]);
}
