//! Each fault on a made-up machine, beside what only looks like it.

use super::machine::{CARD, EDGE, INTEGRATED, Machine, NODES, ROCM, SLOT};
use crate::commands::doctor::finding::Problem::*;
use crate::commands::doctor::finding::Severity::Fault;

fn without_driver() -> Machine {
    let mut machine = Machine::radeon();
    machine
        .remove("/sys/module/amdgpu")
        .remove("/sys/class/kfd")
        .remove(format!("{CARD}/driver"))
        .remove("/dev")
        .sees_nothing();
    machine
}

fn without_runtime(mut machine: Machine) -> Machine {
    machine.remove("/opt").opens(None).probe.runtimes.clear();
    machine
}

fn secure_boot(machine: &mut Machine) -> &mut Machine {
    machine.write("/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c", [6, 0, 0, 0, 1])
}

#[test]
fn healthy_machines_give_no_finding() {
    for machine in
        [Machine::radeon, Machine::strix_halo, Machine::radeon_and_integrated, Machine::wsl, Machine::windows]
    {
        machine().is_healthy();
    }
}

#[test]
fn without_a_card_that_is_the_one_fault() {
    Machine::bare().fails(NoCard, &["lspci -d 1002:", "no HIP runtime was found", "not tried"]);
    Machine::bare()
        .sees_nothing()
        .fails(NoCard, &["HIP 7.1 (/opt/rocm-7.1.0/lib/libamdhip64.so.7.1.70100) loads, but it finds no"]);
    Machine::wsl().remove("/dev/dxg").sees_nothing().fails(NoCard, &["wsl --update"]);
    // Another maker's GPU ran the kernel.
    Machine::bare().opens(Some("nvidia")).is_healthy();
    without_runtime(Machine::strix_halo()).opens(Some("nvidia")).is_healthy();
}

#[test]
fn an_old_card_is_unsupported() {
    let node = "simd_count 144\ngfx_target_version 80003\nlocation_id 768\ndrm_render_minor 128\n";
    Machine::radeon().write(format!("{NODES}/1/properties"), node).sees_nothing().fails(UnsupportedCard, &["gfx803"]);
}

#[test]
fn no_gpu_agent() {
    without_driver()
        .fails(NoAgent, &["gfx1201 at 0000:03:00.0", "not loaded", "sudo modprobe amdgpu", "linux-generic-hwe"]);
    Machine::radeon().remove(format!("{NODES}/1")).sees_nothing().fails(NoAgent, &["has no node for it"]);
    // The integrated GPU works, which would pass for success.
    let mut machine = Machine::radeon_and_integrated();
    machine.remove(format!("{NODES}/1")).remove(format!("{CARD}/driver")).sees((7, 1), &["gfx1036"]);
    machine.fails(NoAgent, &["has not taken it"]);
    machine.link(format!("{CARD}/driver"), "/sys/bus/pci/drivers/vfio-pci").is_healthy();
}

#[test]
fn the_kernels_log_tells_why_the_driver_failed() {
    let log = "4,1,9,-;amdgpu 0000:03:00.0: Direct firmware load for amdgpu/psp_14_0_3_sos.bin failed with error -2\n SUBSYSTEM=pci\n";
    let mut machine = without_driver();
    machine.write("/dev/kmsg", log).write("/etc/os-release", "ID=debian\n");
    machine.gives(
        &[(NoAgent, Fault), (MissingFirmware, Fault)],
        &["psp_14_0_3_sos.bin", "apt install firmware-amd-graphics"],
    );
    Machine::radeon().write("/dev/kmsg", log).is_healthy();
}

#[test]
fn a_blocked_driver() {
    without_driver().write("/etc/modprobe.d/gpu.conf", "blacklist amdgpu\n").fails(BlockedDriver, &["gpu.conf"]);
    without_driver().write("/proc/cmdline", "ro nomodeset quiet").fails(BlockedDriver, &["has nomodeset"]);
    without_driver().write("/etc/modprobe.d/gpu.conf", "# blacklist amdgpu\n").fails(NoAgent, &[]);
}

#[test]
fn an_unsigned_driver() {
    const MODULE: &str = "/lib/modules/6.18.4/updates/dkms/amdgpu.ko.zst";
    secure_boot(without_driver().write(MODULE, "")).fails(UnsignedDriver, &["Secure Boot is on", "mokutil --import"]);
    let mut machine = without_driver();
    machine.write(MODULE, "").fails(NoAgent, &[]);
    machine
        .write("/sys/kernel/security/lockdown", "none [integrity] confidentiality")
        .fails(UnsignedDriver, &["locked down"]);
    // The kernel's own driver is signed, and so is one that has loaded.
    secure_boot(&mut without_driver()).fails(NoAgent, &[]);
    secure_boot(&mut Machine::radeon()).is_healthy();
    secure_boot(Machine::radeon().write(MODULE, "")).is_healthy();
}

#[test]
fn permission_denied() {
    let mut machine = Machine::radeon();
    machine
        .device_file("/dev/kfd", 0o660)
        .device_file("/dev/dri/renderD128", 0o660)
        .sees_nothing()
        .render_group("adam");
    machine.fails(
        NoAccess,
        &["/dev/kfd cannot be opened", "renderD128", "group render", "usermod -aG render,video \"$USER\""],
    );
    let gid = machine.render_group("adam,ada");
    machine.fails(StaleLogin, &["newgrp render"]);
    machine.device_file("/dev/dri/renderD128", 0o600).fails(ClosedDevice, &["/etc/udev/rules.d"]);
    machine.write("/.dockerenv", "").fails(NoAccess, &[&format!("--group-add {gid}")]);
}

#[test]
fn a_container_needs_only_the_gpus_that_it_was_given() {
    // Even root cannot read a folder.
    let hide = |machine: &mut Machine, node| {
        _ = machine.remove(format!("{NODES}/{node}")).write(format!("{NODES}/{node}/properties/x"), "")
    };
    let mut machine = Machine::radeon_and_integrated();
    hide(machine.write("/.dockerenv", "").remove("/dev/dri/renderD128").sees((7, 1), &["gfx1036"]), 1);
    machine.is_healthy();
    machine
        .remove("/dev/kfd")
        .sees_nothing()
        .fails(NotPassed, &["/dev/kfd is missing", "--device /dev/kfd --device /dev/dri"]);
    hide(&mut machine, 2);
    machine.fails(NotPassed, &["none of its GPUs"]);
    Machine::radeon().remove("/sys/bus").remove("/sys/module").remove("/proc").is_healthy();
}

#[test]
fn a_missing_runtime_gets_the_distributions_package() {
    let packages = [
        ("ID=fedora", "sudo dnf install rocm-hip"),
        ("ID=cachyos\nID_LIKE=\"arch\"", "sudo pacman -Syu hip-runtime-amd"),
        ("ID=ubuntu\nUBUNTU_CODENAME=resolute", "sudo apt install libamdhip64-7"),
        // Its own runtime is too old for the card.
        (
            "ID=linuxmint\nID_LIKE=\"ubuntu debian\"\nUBUNTU_CODENAME=noble",
            "6.4 or later:\n      sudo apt install hip-runtime-amd",
        ),
        ("ID=gentoo", "a package such as hip-runtime-amd"),
    ];
    let mut machine = without_runtime(Machine::radeon());
    for (release, command) in packages {
        machine.write("/etc/os-release", release).fails(NoRuntime, &[command]);
    }
    let mut machine = Machine::radeon_and_integrated();
    machine.remove(SLOT).remove(format!("{NODES}/1")).write("/etc/os-release", "ID=debian\nVERSION_CODENAME=trixie");
    let mut machine = without_runtime(machine);
    machine.fails(NoRuntime, &["sudo apt install libamdhip64-5"]);
    // Its 5.2 cannot load the kernels, whatever the GPU.
    machine.write("/etc/os-release", "ID=debian\nVERSION_CODENAME=bookworm");
    assert!(!machine.fails(NoRuntime, &["5.7 or later", "hip-runtime-amd"]).contains("libamdhip64-5"));
    without_runtime(Machine::wsl()).fails(NoRuntime, &["librocdxg"]);
}

#[test]
fn a_runtime_that_lacks_a_library_is_not_missing() {
    let mut machine = Machine::radeon();
    machine.opens(None).probe.runtimes.clear();
    machine
        .probe
        .unloadable
        .push(("/opt/rocm/lib/libamdhip64.so.7".into(), "libnuma.so.1: cannot open shared object file".into()));
    machine.fails(BrokenRuntime, &["libnuma.so.1", "ldd"]);
}

#[test]
fn mixed_installs() {
    const OLD_HSA: &str = "/usr/lib/x86_64-linux-gnu/libhsa-runtime64.so.1.11.0";
    let mut machine = Machine::radeon();
    machine.write("/opt/rocm-6.4.3/lib/libamdhip64.so.6", "").is_healthy();
    machine.write(OLD_HSA, "").warns(MixedInstalls, &["found: /usr/lib/x86_64-linux-gnu/libhsa"]);
    machine.sees_nothing().probe.runtimes[0].mapped =
        [format!("{ROCM}/libamdhip64.so.7.1.70100").into(), OLD_HSA.into()].into();
    machine
        .probe
        .last_words
        .push("HSA device gfx1201 (PCI ID 7550) has 2 ISAs but can only support a single ISA".into());
    machine.fails(MixedInstalls, &[&format!("loaded: {OLD_HSA}"), "has 2 ISAs", "sudo apt remove"]);
}

#[test]
fn a_runtime_too_old_for_the_card() {
    Machine::radeon().sees((6, 3), &[]).fails(OldRuntime, &["needs HIP 6.4", "HIP 6.3", "hip-runtime-amd"]);
    Machine::radeon_and_integrated().sees((5, 7), &["gfx1036"]).fails(OldRuntime, &["sees gfx1036"]);
    Machine::radeon().sees((6, 3), &["gfx1201"]).warns(OldRuntime, &[]);
}

#[test]
fn a_runtime_too_old_for_the_kernels() {
    let mut machine = Machine::radeon_and_integrated();
    machine.remove(SLOT).remove(format!("{NODES}/1")).sees((5, 2), &[]);
    machine.fails(OldRuntime, &["needs HIP 5.7", "HIP 5.2", "hip-runtime-amd"]);
}

#[test]
fn windows_has_two_faulty_drivers_and_a_watchdog() {
    for (version, release) in [("32.0.12011.1036", "24.9.1"), ("32.0.12019.1028", "24.10.1")] {
        let mut machine = Machine::windows();
        machine.system.windows.as_mut().unwrap().adapters[1].driver_version = Some(version.into());
        machine.is_healthy();
        machine.system.windows.as_mut().unwrap().adapters[0].driver_version = Some(version.into());
        machine.warns(FaultyDisplayDriver, &[release, "latest Windows display driver"]);
    }
    let mut machine = Machine::windows();
    machine.system.windows.as_mut().unwrap().watchdog_seconds = Some(60);
    machine.is_healthy();
    machine.system.windows.as_mut().unwrap().watchdog_seconds = Some(1);
    machine.warns(ShortWatchdog, &["after 1 s", "Remove-ItemProperty", "TdrDelay"]);
}

#[test]
fn windows_needs_a_display_driver_that_knows_the_card() {
    let report =
        Machine::windows().sees((6, 2), &[]).fails(OldRuntime, &["needs HIP 6.4", "amdhip64_6.dll", "display driver"]);
    assert!(!report.contains("sudo"));
    Machine::windows().sees((6, 2), &["gfx1201"]).is_healthy();
    let mut machine = Machine::windows();
    machine.sees((6, 4), &[]).set("HIP_VISIBLE_DEVICES", "1").fails(HiddenCard, &["Remove-Item"]);
    machine.remove("/Windows").probe.runtimes.clear();
    machine.fails(NoRuntime, &["display driver"]);
}

#[test]
fn a_runtime_that_sees_nothing_for_no_known_reason() {
    Machine::radeon().sees_nothing().fails(UnseenCard, &["gfx1201 at 0000:03:00.0 is present"]);
    Machine::wsl().sees_nothing().fails(UnseenCard, &["HSA_ENABLE_DXG_DETECTION=1"]);
}

#[test]
fn the_integrated_gpu_is_picked() {
    for name in ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"] {
        let mut machine = Machine::radeon_and_integrated();
        machine
            .set(name, "0")
            .sees((7, 1), &["gfx1036"])
            .fails(IntegratedPicked, &[&format!("> {name}=0 is set"), "unset"]);
        machine.set(name, "2").sees_nothing().fails(HiddenCard, &[&format!("> {name}=2 is set")]);
        machine.set(name, "1").sees((7, 1), &["gfx1201"]).is_healthy();
    }
    Machine::radeon_and_integrated().opens(Some("gfx1036")).warns(IntegratedPicked, &["--device names hip:0"]);
}

#[test]
fn no_code_for_the_gpu() {
    let mut machine = Machine::radeon();
    machine.set("HSA_OVERRIDE_GFX_VERSION", "12.0.1").is_healthy();
    machine.set("HSA_OVERRIDE_GFX_VERSION", "10.3.0").sees((7, 1), &["gfx1030"]).opens(None);
    machine.fails(GfxOverride, &["names gfx1030, but the GPU is gfx1201", "unset HSA_OVERRIDE_GFX_VERSION"]);
    let mut machine = Machine::radeon();
    machine.opens(None).built = vec!["gfx1100"];
    machine.fails(NoKernels, &["LANEFUSE_GFX=gfx1201 cargo build"]);
}

#[test]
fn a_launch_that_fails_or_a_device_that_does_not_open() {
    let mut machine = Machine::radeon();
    machine.probe.launch = Some(Err(vec!["mma_large: 3 is not 4".into()]));
    machine.fails(LaunchFailed, &["3 is not 4", "lanefuse selftest"]);
    (machine.probe.opened, machine.probe.launch) = (Some(Err("HIP sees 1 devices".into())), None);
    machine.fails(CannotOpen, &["HIP sees 1 devices"]);
}

#[test]
fn slow_transfers() {
    let mut machine = Machine::radeon();
    machine.fill(EDGE, "current_link_width=8").is_healthy();
    machine
        .fill(EDGE, "current_link_width=4")
        .warns(SlowLink, &["has PCIe x4 at 16 GT/s, and could take PCIe x16 at 32 GT/s", "slot"]);
    machine.write(format!("{CARD}/pp_dpm_pcie"), "0: 2.5GT/s, x4 81Mhz *\n1: 16.0GT/s, x16 619Mhz \n").is_healthy();
    machine.fill(SLOT, "max_link_width=1").warns(SlowLink, &["x1 at"]);
    Machine::radeon().fill(SLOT, "max_link_speed=8.0 GT/s PCIe").is_healthy();
    Machine::radeon().fill(CARD, "gpu_busy_percent=99").warns(SlowLink, &["x16 at 2.5 GT/s"]);
    Machine::radeon().fill(EDGE, "current_link_width=0; current_link_speed=Unknown").is_healthy();
    Machine::radeon().fill(CARD, "mem_info_vis_vram_total=268435456").warns(SmallBar, &["256 MiB", "Resizable BAR"]);
}

#[test]
fn hangs_and_their_known_causes() {
    Machine::strix_halo()
        .fill(INTEGRATED, "fw_version/mes_fw_version=0x00000083")
        .warns(BadFirmware, &["0x83", "linux-firmware"]);
    let node = "simd_count 80\ngfx_target_version 110501\nlocation_id 50432\ndrm_render_minor 129\n";
    Machine::strix_halo().write(format!("{NODES}/2/properties"), node).warns(OldKernel, &["cwsr_size", "6.18.4"]);
    Machine::radeon()
        .write("/dev/kmsg", "6,9,9,-;[drm] VRAM is lost due to GPU reset!\n")
        .warns(GpuReset, &["VRAM is lost"]);
}

#[test]
fn memory_that_is_taken_or_faulty() {
    Machine::radeon()
        .write("/proc/meminfo", "MemTotal: 32000000 kB\nMemAvailable: 400000 kB\n")
        .warns(OutOfRam, &["0.4 GiB", "lanefuse fit"]);
    Machine::radeon().fill(CARD, "mem_info_vram_used=16900000000").warns(VramTaken, &["fuser"]);
    let log = "6,9,9,-;mce: [Hardware Error]: Machine check events logged\n";
    Machine::radeon().write("/dev/kmsg", log).warns(MachineCheck, &["stock timings", "sudo apt install memtest86+"]);
}
