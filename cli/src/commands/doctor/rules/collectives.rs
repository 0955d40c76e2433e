//! RCCL and MPI. Nothing here is tried, since that takes a second rank, and one GPU needs neither.

use super::Examination;
use crate::commands::doctor::facts::{Collectives, Platform};
use crate::commands::doctor::finding::Severity::Warning;
use crate::commands::doctor::finding::{Layer, Problem};

/// The first release of ROCm whose RCCL runs on a Strix Halo.
const RCCL_FOR_GFX1151: (u32, u32) = (7, 12);

impl Examination<'_> {
    pub(super) fn collectives(&mut self) {
        let Collectives { rccl, mpi_launcher, mpi_library } = &self.facts.collectives;
        let mut lines = Vec::from_iter(rccl.iter().map(|path| format!("RCCL is at {}", path.display())));
        let obstacles = self.obstacles_to_rccl();
        lines.extend(obstacles.iter().cloned());
        lines.push(match (mpi_launcher, mpi_library) {
            (Some(launcher), Some(library)) => format!("MPI is at {}, with {}", launcher.display(), library.display()),
            (Some(launcher), None) => format!("{} is there, but no MPI library", launcher.display()),
            (None, _) => "no mpiexec is on the path".into(),
        });
        let has_mpi = mpi_launcher.is_some() && mpi_library.is_some();
        if !has_mpi && !obstacles.is_empty() && self.devices().iter().filter(|device| !device.integrated).count() > 1 {
            self.find(Problem::NoCollectives, Warning, obstacles);
        }
        lines.into_iter().for_each(|line| self.note(Layer::Collectives, line));
    }

    fn obstacles_to_rccl(&self) -> Vec<String> {
        if self.facts.setting.platform == Platform::Windows {
            return vec!["RCCL has no build for Windows".into()];
        } else if self.facts.collectives.rccl.is_empty() {
            return vec!["no RCCL was found".into()];
        }
        let behind_chipset = self.facts.cards.iter().filter(|card| card.is_behind_a_switch && !card.is_instinct());
        let mut obstacles = Vec::from_iter(behind_chipset.map(|card| {
            format!("{} is behind a chipset or a switch, where RCCL fails if that lacks PCIe atomics", card.label())
        }));
        let is_old =
            self.probe.runtimes.last().and_then(|runtime| runtime.version).is_some_and(|own| own < RCCL_FOR_GFX1151);
        if is_old && self.devices().iter().any(|device| device.target == "gfx1151") {
            obstacles.push("RCCL runs on gfx1151 only from ROCm 7.12 on".into());
        }
        obstacles
    }
}
