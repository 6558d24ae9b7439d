//! Whether a process has a GPU, which is all that an iface's address says.

use ferrolane_cuda::Driver;
use ferrolane_uct::{DeviceInfo, Peer, Reason, Refusal, Uuid};

use crate::error::{Cannot, damaged, no_device};

const UNKNOWN: u8 = b'?';
const ABSENT: u8 = b'-';
const PRESENT: u8 = b'+';

pub(crate) fn address() -> Vec<u8> {
    vec![match Driver::outcome() {
        None => UNKNOWN,
        Some(Err(_)) => ABSENT,
        Some(Ok(_)) => PRESENT,
    }]
}

/// Refuses if either side is known to have no GPU. A side that has not looked may have one.
pub(crate) fn require_devices(peer: &Peer) -> Result<(), Refusal> {
    Driver::outcome().transpose().map_err(no_device)?;
    match peer.address[..] {
        [UNKNOWN | PRESENT, ..] => Ok(()),
        [ABSENT, ..] => {
            Err(Refusal::new(Reason::NoDevice, "the peer has no CUDA driver or no GPU"))
        }
        _ => Err(damaged("peer's address")),
    }
}

/// Initialises the driver, which fails where it finds no GPU, and lists the GPUs.
pub(crate) fn probe() -> Result<Vec<DeviceInfo>, Refusal> {
    let devices = Driver::init().and_then(Driver::devices).map_err(no_device)?;
    let describe = |device: ferrolane_cuda::Device| {
        let (uuid, name) = (Uuid(device.uuid()?), device.name()?);
        Ok(DeviceInfo::new(device.ordinal(), uuid, name, device.total_memory()?))
    };
    Ok(devices.into_iter().map(describe).collect::<Result<_, _>>().cannot("describe a GPU")?)
}
