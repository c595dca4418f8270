//! The choice of what carries a GPU's tensors, on which all ranks agree.

use std::collections::HashSet;

use super::launcher::within;
use super::link::World;
use super::nccl::{self, Nccl};
use crate::device::{CommStream, Gpu};
use crate::{Device, Error, Result};

pub(super) struct Carrier {
    pub lane: CommStream,
    /// Or why there is none.
    pub nccl: Result<Nccl, &'static str>,
}

/// Whether `HALFSTEP_NCCL` requires NCCL or forbids it.
pub(super) fn wish() -> Result<Option<bool>> {
    match super::launcher::variable("HALFSTEP_NCCL").as_deref() {
        None => Ok(None),
        Some("require") => Ok(Some(true)),
        Some("off") => Ok(Some(false)),
        Some(other) => {
            Err(Error::Setting(format!("HALFSTEP_NCCL is {other:?}, not require or off")))
        }
    }
}

impl World {
    /// The first call for a device is a collective.
    pub fn carrier(&mut self, device: Device, gpu: &'static Gpu) -> Result<&Carrier> {
        if !self.carriers.contains_key(&device) {
            let carrier = Carrier { lane: CommStream::new(gpu)?, nccl: self.connect(gpu)? };
            self.carriers.insert(device, carrier);
        }
        Ok(&self.carriers[&device])
    }

    fn connect(&mut self, gpu: &Gpu) -> Result<Result<Nccl, &'static str>> {
        let wish = wish()?;
        let (off, required) = (wish == Some(false), wish == Some(true));
        let flags = [off, !off && !nccl::is_present(), required].map(u8::from);
        let all = self.gather(&[&flags[..], &gpu.uuid()?].concat(), 1)?;
        let any = |flag: usize| all.iter().any(|rank| rank[flag] != 0);
        let gpus: HashSet<_> = all.iter().map(|rank| &rank[flags.len()..]).collect();
        let why = match () {
            () if any(0) => "HALFSTEP_NCCL is off",
            () if any(1) => "libnccl.so.2 does not load on every rank",
            () if gpus.len() < all.len() => "ranks share a GPU, which NCCL refuses",
            () => {
                let id = if self.place.rank == 0 { nccl::unique_id()? } else { Vec::new() };
                let id = self.gather(&id, 2)?.swap_remove(0);
                let connect = || gpu.bind().and_then(|()| Nccl::new(&id, self.place));
                return within(self.timeout, "NCCL to connect", connect).map(Ok);
            }
        };
        if any(2) {
            Err(Error::Ranks(format!("NCCL is required, but {why}")))
        } else {
            Ok(Err(why))
        }
    }
}

/// What carries the gradients of `device` between ranks, in words, or `None` if nothing has to.
pub fn carrier(device: Device) -> Result<Option<String>> {
    let Some(link) = super::link() else { return Ok(None) };
    let Some(gpu) = device.gpu()? else {
        return match wish()? {
            Some(true) => Err(Error::Ranks("NCCL is required, but the run is on the CPU".into())),
            _ => Ok(Some("MPI".into())),
        };
    };
    link.run(move |world| match world.carrier(device, gpu)?.nccl {
        Ok(_) => nccl::version().map(|version| format!("NCCL {version}")),
        Err(why) => Ok(format!("pinned memory and MPI, since {why}")),
    })
    .map(Some)
}
