//! What can be wrong, and the evidence that it is.

use serde::Serialize;

/// From the bottom up: a fault in one layer usually explains those in the layers after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Layer {
    Card,
    Driver,
    Permissions,
    Runtime,
    Kernels,
    Launch,
    Memory,
    Collectives,
}

impl Layer {
    pub const ALL: [Self; 8] = [
        Self::Card,
        Self::Driver,
        Self::Permissions,
        Self::Runtime,
        Self::Kernels,
        Self::Launch,
        Self::Memory,
        Self::Collectives,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The GPU works, but slowly or at some risk.
    Warning,
    Fault,
}

macro_rules! problems {
    ($($layer:ident { $($name:ident: $title:literal,)* })*) => {
        /// The names are part of the JSON report.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Problem { $($($name,)*)* }

        impl Problem {
            pub fn layer(self) -> Layer {
                match self { $($(Self::$name)|* => Layer::$layer,)* }
            }

            pub fn title(self) -> &'static str {
                match self { $($(Self::$name => $title,)*)* }
            }
        }
    };
}

problems! {
    Card {
        NoCard: "the system shows no AMD GPU",
        UnsupportedCard: "lanefuse does not support this GPU",
        SlowLink: "the card's PCIe link is slow, which delays loading and offloading",
        SmallBar: "resizable BAR is off, which slows transfers to the card",
    }
    Driver {
        UnsignedDriver: "the kernel does not trust the signature of AMD's out-of-tree driver",
        BlockedDriver: "the amdgpu driver is kept from loading",
        MissingFirmware: "the driver cannot load the card's firmware",
        NoAgent: "the kernel driver does not offer the card for compute",
        BadFirmware: "this firmware is known to hang the GPU",
        OldKernel: "this kernel is known to hang this GPU",
        FaultyDisplayDriver: "this display driver puts large allocations into the host's memory, which is very slow",
        ShortWatchdog: "Windows' watchdog is set to reset the GPU sooner than it does by default",
        GpuReset: "the GPU hung, or had to be reset",
    }
    Permissions {
        NotPassed: "the GPU's device files are missing, as in a container that was not given them",
        NoAccess: "this user may not open the GPU",
        StaleLogin: "this session is older than the user's membership of the GPU's group",
        ClosedDevice: "the GPU's device files are closed to the groups render and video",
    }
    Runtime {
        NoRuntime: "no HIP runtime is installed",
        MixedInstalls: "several ROCm installs are mixed",
        BrokenRuntime: "the HIP runtime does not start",
        OldRuntime: "the HIP runtime is too old for the card",
        HiddenCard: "a variable hides the GPU",
        UnseenCard: "the HIP runtime does not see the card",
        CpuFallback: "the program found no usable GPU, and ran on the CPU or stopped",
        IntegratedPicked: "the integrated GPU is used although there is a card",
        TwoCards: "a model that fits on one card is split over several, which is slower",
    }
    Kernels {
        GfxOverride: "HSA_OVERRIDE_GFX_VERSION passes the GPU off as another",
        NoKernels: "this build of lanefuse has no kernels for the GPU",
        NoBinary: "the program has no code for this GPU",
    }
    Launch {
        CannotOpen: "the device cannot be opened",
        LaunchFailed: "a small product fails on the GPU",
        PageFault: "a kernel touched memory that is not its own",
    }
    Memory {
        WeightsTooLarge: "the model's weights do not fit on the GPU",
        OutOfVram: "the GPU's memory ran out",
        VramTaken: "other programs hold nearly all of the GPU's memory",
        OutOfRam: "the machine's memory ran out, or is about to",
        MachineCheck: "the processor reports hardware errors, which cause crashes that move about",
    }
    Collectives {
        NoCollectives: "the cards may be unable to train together: RCCL is missing or at risk, and there is no MPI",
    }
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub problem: Problem,
    pub severity: Severity,
    pub evidence: Vec<Evidence>,
    /// What the remedy is about: a gfx name, or for permissions a group.
    pub subject: Option<String>,
}

impl Finding {
    pub fn new(problem: Problem, severity: Severity, evidence: impl IntoIterator<Item: Into<Evidence>>) -> Self {
        Self { problem, severity, evidence: evidence.into_iter().map(Into::into).collect(), subject: None }
    }
}

/// A fact, or a line of a log.
#[derive(Clone, Debug, Serialize)]
pub struct Evidence {
    pub text: String,
    /// The line's number, from 1.
    pub line: Option<usize>,
    /// How many lines say the like.
    pub count: usize,
    /// The words that matter, which shortening must keep.
    #[serde(skip)]
    pub focus: String,
}

impl From<String> for Evidence {
    fn from(text: String) -> Self {
        Self { text, line: None, count: 1, focus: String::new() }
    }
}
