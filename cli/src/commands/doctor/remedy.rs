//! What mends each problem, on each system.

use lanefuse::internal::hip::VISIBILITY_VARIABLES;
use serde::Serialize;

use super::facts::{Distribution, Platform, Setting, WATCHDOG_KEY};
use super::finding::Problem;
use super::gpus::least_runtime;

#[derive(Debug, Serialize)]
pub struct Step {
    pub action: String,
    pub command: Option<String>,
}

fn run(action: impl Into<String>, command: impl Into<String>) -> Step {
    Step { action: action.into(), command: Some(command.into()) }
}

fn say(action: impl Into<String>) -> Step {
    Step { action: action.into(), command: None }
}

/// `subject` is the finding's. This is a table, with one row for each problem, in the order of the layers.
pub fn steps(problem: Problem, subject: Option<&str>, setting: &Setting) -> Vec<Step> {
    use Problem::*;
    let Setting { platform, in_container, .. } = *setting;
    let fit = |flags: &str| format!("lanefuse fit --model MODEL{flags}");
    let kernel_log = || run("See what the driver says", "sudo dmesg | lanefuse doctor --log -");
    let doctor = |purpose: &str| run(format!("{purpose}, as the user who runs the program"), "lanefuse doctor");
    match problem {
        NoCard => match platform {
            Platform::Wsl => vec![
                display_driver(),
                run("Then, in Windows, update WSL 2 and stop it", "wsl --update; wsl --shutdown"),
            ],
            _ => vec![
                match platform {
                    Platform::Windows => run("See whether Windows lists the card", "Get-PnpDevice -Class Display"),
                    _ => run("See whether the bus lists the card", "lspci -d 1002:"),
                },
                say("If not, check its slot, its power and the BIOS; a virtual machine needs it passed through"),
                say("Without a GPU, every command still runs with --device cpu"),
            ],
        },
        UnsupportedCard => vec![say("Use a GPU of RDNA 2, 3 or 4 or of CDNA 2 or later, or pass --device cpu")],
        SlowLink => vec![
            say("Move the card to the x16 slot nearest the processor, without a riser"),
            say("Let the BIOS choose the link's speed"),
        ],
        SmallBar => vec![say("In the BIOS, turn on Above 4G Decoding and Resizable BAR, and turn off CSM")],

        UnsignedDriver => vec![
            run(
                "Enrol the key that signed it, restart, and confirm in the menu that appears",
                match setting.distribution {
                    Distribution::Ubuntu(_) => "sudo mokutil --import /var/lib/shim-signed/mok/MOK.der",
                    _ => "sudo mokutil --import /var/lib/dkms/mok.pub",
                },
            ),
            setting.remove("Or go back to the kernel's own driver, and restart", "amdgpu-dkms"),
        ],
        BlockedDriver => vec![
            say("Remove the setting that does it, from /etc/modprobe.d or from the boot loader's command line"),
            run("Load the driver, or restart", "sudo modprobe amdgpu"),
        ],
        MissingFirmware | BadFirmware => vec![setting.firmware()],
        NoAgent => {
            let mut steps = vec![run("Load the driver", "sudo modprobe amdgpu"), kernel_log()];
            if let Distribution::Ubuntu(_) = setting.distribution {
                steps
                    .push(setting.install("If the kernel lacks the module, add it", "linux-modules-extra-$(uname -r)"));
            }
            steps.extend([
                setting.kernel("If the card is newer than the kernel, install a later one"),
                setting.firmware(),
            ]);
            steps
        }
        OldKernel => vec![setting.kernel("Install Linux 6.18.4 or later")],
        FaultyDisplayDriver => vec![display_driver()],
        ShortWatchdog => vec![run(
            "As an administrator, go back to Windows' default of 2 seconds, and restart",
            format!(r"Remove-ItemProperty 'HKLM:\{WATCHDOG_KEY}' TdrDelay"),
        )],
        GpuReset if platform == Platform::Windows => vec![
            display_driver(),
            run(
                "If long launches cause it, as an administrator allow them more than 2 seconds, and restart",
                format!(r"Set-ItemProperty 'HKLM:\{WATCHDOG_KEY}' TdrDelay 10 -Type DWord"),
            ),
        ],
        GpuReset if platform != Platform::Linux => vec![display_driver()],
        GpuReset => vec![
            setting.kernel("Install a later kernel (a Strix Halo needs 6.18.4)"),
            setting.firmware(),
            say("Take back any overclocking or undervolting"),
        ],

        NotPassed if platform == Platform::Wsl => {
            vec![run("Give them to the container", "docker run --device /dev/dxg -v /usr/lib/wsl:/usr/lib/wsl ...")]
        }
        NotPassed => vec![
            run("Give them to the container", "docker run --device /dev/kfd --device /dev/dri ..."),
            run("Outside a container, have them made again", "sudo modprobe amdgpu && sudo udevadm trigger"),
        ],
        NoAccess if in_container => vec![
            run(
                "Give the container the devices and their group",
                format!(
                    "docker run --device /dev/kfd --device /dev/dri --group-add {} ...",
                    subject.unwrap_or("video")
                ),
            ),
            say("With Podman, pass --group-add keep-groups"),
        ],
        NoAccess => vec![run(
            "Join the groups and log in again; for a service, name its user instead and restart it",
            "sudo usermod -aG render,video \"$USER\"",
        )],
        StaleLogin => vec![run(
            "Log out and in again; or, for this shell alone",
            format!("newgrp {}", subject.unwrap_or("render")),
        )],
        ClosedDevice => vec![
            run(
                "Give them to the group render",
                format!("echo '{UDEV_RULE}' | sudo tee /etc/udev/rules.d/70-kfd.rules"),
            ),
            run(
                "Apply the rule, join the group, and log in again",
                "sudo udevadm control --reload && sudo udevadm trigger && sudo usermod -aG render \"$USER\"",
            ),
        ],

        NoRuntime => setting.runtime(subject),
        OldRuntime => setting.newer_runtime(subject),
        MixedInstalls | BrokenRuntime if platform == Platform::Windows => vec![display_driver()],
        MixedInstalls => vec![
            setting.remove(
                "Keep one install. To keep AMD's, remove the distribution's",
                match setting.distribution {
                    Distribution::Debian(_) | Distribution::Ubuntu(_) => "'libamdhip64-*' libhsa-runtime64-1",
                    Distribution::Fedora => "rocm-hip rocm-runtime",
                    _ => "",
                },
            ),
            run("Let nothing point to another", "unset LD_LIBRARY_PATH ROCM_PATH; sudo ldconfig"),
        ],
        BrokenRuntime => {
            let mut steps =
                vec![run("Look for a library that it lacks", "sudo ldconfig; ldd PATH/TO/libamdhip64.so.*")];
            steps.extend(setting.runtime(subject));
            steps
        }
        HiddenCard => vec![setting.unset("Let HIP see every GPU; lanefuse takes the best", &VISIBILITY_VARIABLES)],
        UnseenCard => match platform {
            Platform::Linux => setting.newer_runtime(subject).into_iter().chain([kernel_log()]).collect(),
            _ => setting.newer_runtime(subject),
        },
        CpuFallback => vec![
            doctor("Find the layer that fails"),
            match platform {
                Platform::Windows => display_driver(),
                _ => say("Update the program and its HIP runtime: RDNA 4 needs 6.4 or later"),
            },
        ],
        IntegratedPicked => vec![
            setting
                .unset("Let HIP see every GPU; without --device, lanefuse then takes the card", &VISIBILITY_VARIABLES),
            run(
                "For other programs, show them the card alone; `lanefuse doctor` lists the numbers",
                match platform {
                    Platform::Windows => "$env:HIP_VISIBLE_DEVICES = 'NUMBER'",
                    _ => "export HIP_VISIBLE_DEVICES=NUMBER",
                },
            ),
        ],
        TwoCards => vec![
            run("Keep llama.cpp on one card", "llama-server --split-mode none --main-gpu NUMBER ..."),
            say("For Ollama, unset OLLAMA_SCHED_SPREAD, or set HIP_VISIBLE_DEVICES to one card"),
        ],

        GfxOverride => vec![setting.unset("Unset it: lanefuse has kernels for each GPU's own target", &[OVERRIDE])],
        NoKernels => vec![
            say("Install a release archive, which has every target"),
            run(
                "Or build again, with clang 20 or later and lld",
                match (platform, subject.unwrap_or("all")) {
                    (Platform::Windows, gfx) => format!("$env:LANEFUSE_GFX = '{gfx}'; cargo build --release"),
                    (_, gfx) => format!("LANEFUSE_GFX={gfx} cargo build --release"),
                },
            ),
        ],
        NoBinary => vec![
            setting.unset("If the GPU is passed off as another, stop that", &[OVERRIDE]),
            doctor("Learn the GPU's target"),
            say("Install a build of the program for that target; llama.cpp is built with -DGPU_TARGETS=gfx..."),
        ],

        CannotOpen => vec![say("Do as that message says, or name another GPU with --device")],
        LaunchFailed => {
            let mut steps = setting.newer_runtime(subject);
            steps.extend((platform == Platform::Linux).then(kernel_log));
            steps.push(run("If it still fails, put this command's report into a bug report", "lanefuse selftest"));
            steps
        }
        PageFault => vec![
            setting.unset("If the GPU is passed off as another, stop that", &[OVERRIDE]),
            doctor("Look for a kernel or firmware that is known to cause this"),
            say("If there is none, report it to the program's authors"),
        ],

        WeightsTooLarge => {
            vec![run("Take a smaller quantisation, or offload; this gives the nearest settings that fit", fit(""))]
        }
        OutOfVram => vec![
            run(
                "Shorten the context or quantise the cache; this gives the nearest settings that fit",
                fit(" --ctx-size TOKENS"),
            ),
            run("For training", fit(" --train --max-length TOKENS")),
        ],
        VramTaken => {
            vec![run("Close the programs that hold it; this lists them", "sudo fuser -v /dev/kfd /dev/dri/renderD*")]
        }
        OutOfRam => vec![
            say("Close other programs, offload less, shorten the context, or take a smaller quantisation"),
            run("See what a model needs on the GPU and on the host", fit("")),
        ],
        NoCollectives if platform == Platform::Windows => {
            vec![say("Install Microsoft MPI, and start training with mpiexec")]
        }
        NoCollectives => vec![
            say("Install the RCCL of your ROCm (the package rccl), and put each card in a slot of the processor's own"),
            say("Or install Open MPI or MPICH, and start training with mpirun; it is slower, but works in any slot"),
        ],
        MachineCheck => vec![
            say("In the BIOS, put the memory back to stock timings: no XMP or EXPO"),
            setting.install("Test it for a few hours, from the boot menu", "memtest86+"),
        ],
    }
}

const UDEV_RULE: &str = r#"KERNEL=="kfd|renderD*", GROUP="render", MODE="0660""#;
const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";

fn display_driver() -> Step {
    say("Install AMD's latest Windows display driver, which includes HIP, from https://www.amd.com/support")
}

impl Setting {
    fn unset(&self, action: &str, names: &[&str]) -> Step {
        match self.platform {
            Platform::Windows => run(action, format!("Remove-Item -ErrorAction Ignore Env:{}", names.join(", Env:"))),
            _ => run(action, format!("unset {}", names.join(" "))),
        }
    }

    /// The commands that install and remove packages.
    fn package_manager(&self) -> Option<[&'static str; 2]> {
        match self.distribution {
            Distribution::Debian(_) | Distribution::Ubuntu(_) => Some(["apt install", "apt remove"]),
            Distribution::Fedora => Some(["dnf install", "dnf remove"]),
            Distribution::Arch => Some(["pacman -Syu", "pacman -R"]),
            Distribution::Suse => Some(["zypper install", "zypper remove"]),
            Distribution::Other => None,
        }
    }

    fn install(&self, action: &str, package: &str) -> Step {
        match self.package_manager() {
            Some([install, _]) => run(action, format!("sudo {install} {package}")),
            None => say(format!("{action} (look for a package such as {package})")),
        }
    }

    /// `packages` is empty if their names are not known.
    fn remove(&self, action: &str, packages: &str) -> Step {
        let manager = self.package_manager().filter(|_| !packages.is_empty());
        Step { action: action.into(), command: manager.map(|[_, remove]| format!("sudo {remove} {packages}")) }
    }

    fn firmware(&self) -> Step {
        const ACTION: &str = "Install the latest firmware, and restart";
        match self.distribution {
            Distribution::Debian(_) => self.install(ACTION, "firmware-amd-graphics"),
            Distribution::Fedora => {
                run(ACTION, "sudo dnf install amd-gpu-firmware && sudo dnf upgrade amd-gpu-firmware")
            }
            Distribution::Arch => self.install(ACTION, "linux-firmware-amdgpu"),
            Distribution::Suse => self.install(ACTION, "kernel-firmware-amdgpu"),
            Distribution::Ubuntu(_) | Distribution::Other => self.install(ACTION, "linux-firmware"),
        }
    }

    fn kernel(&self, action: &str) -> Step {
        let action = format!("{action}, and restart");
        match self.distribution {
            Distribution::Debian(_) => self.install(
                &format!("{action}; the latest is in backports"),
                "-t $(lsb_release -cs)-backports linux-image-amd64",
            ),
            Distribution::Ubuntu(_) => self.install(&action, "linux-generic-hwe-$(lsb_release -rs)"),
            Distribution::Fedora => run(action, "sudo dnf upgrade kernel"),
            Distribution::Arch => self.install(&action, "linux"),
            Distribution::Suse => self.install(&action, "kernel-default"),
            Distribution::Other => say(action),
        }
    }

    /// From the distribution, unless its runtime is too old for `gfx`.
    fn runtime(&self, gfx: Option<&str>) -> Vec<Step> {
        const ACTION: &str = "Install the runtime; no compiler or maths library is needed";
        let need = least_runtime(gfx);
        vec![match self.distribution {
            _ if self.platform != Platform::Linux => return self.newer_runtime(gfx),
            Distribution::Debian(Some(packaged)) | Distribution::Ubuntu(Some(packaged)) if packaged >= need => {
                self.install(ACTION, &format!("libamdhip64-{}", packaged.0))
            }
            Distribution::Fedora => self.install(ACTION, "rocm-hip"),
            Distribution::Arch => self.install(ACTION, "hip-runtime-amd"),
            _ => self.amds_runtime(gfx),
        }]
    }

    fn newer_runtime(&self, gfx: Option<&str>) -> Vec<Step> {
        const ACTION: &str = "Update the HIP runtime";
        match (self.platform, self.distribution) {
            (Platform::Windows, _) => vec![display_driver()],
            (Platform::Wsl, _) => vec![
                display_driver(),
                self.amds_runtime(gfx),
                run(
                    "Install AMD's bridge to Windows from https://github.com/ROCm/librocdxg, and turn it on",
                    "export HSA_ENABLE_DXG_DETECTION=1",
                ),
            ],
            (_, Distribution::Fedora) => vec![run(ACTION, "sudo dnf upgrade rocm-hip")],
            (_, Distribution::Arch) => vec![self.install(ACTION, "hip-runtime-amd")],
            _ => vec![self.amds_runtime(gfx)],
        }
    }

    fn amds_runtime(&self, gfx: Option<&str>) -> Step {
        let (major, minor) = least_runtime(gfx);
        let action = format!(
            "Add AMD's repository as https://rocm.docs.amd.com says, and install its runtime, {major}.{minor} or later"
        );
        self.install(&action, "hip-runtime-amd")
    }
}
