//! Runs a plan on host memory.
//!
//! The agreement on the call has told each rank that all the others' buffers are ready. An empty
//! message tells a receiver that a sender has finished writing them.

mod copy;
mod lines;
mod reduce;

use ferrolane::Result;

pub(crate) use self::{
    copy::Copier,
    reduce::{combine, copy},
};
use crate::{
    job::Buffers,
    mesh::{DATA, Mesh, Posted},
    plan::{Plan, Step},
};

/// # Safety
/// The plan was made for these buffers, which are host memory.
pub(crate) unsafe fn run(mesh: &Mesh, plan: &Plan, buffers: Buffers<'_>) -> Result<()> {
    let copier = Copier::for_total(plan.routes.iter().map(|route| route.bytes).sum());
    let copy = |steps: &[&Step]| {
        let movements: Vec<_> = steps.iter().filter_map(|step| step.movement).collect();
        // SAFETY: the caller vouches for the buffers, and the plan holds the peers' mappings.
        unsafe { copier.copy(&movements) }
    };
    let is_remote = |step: &&Step| step.peer != mesh.rank;
    let receive =
        |step: &Step| (step.peer, mesh.receive(step.peer, DATA, buffers.slice(step.message)));
    let receives = plan.receives.iter().filter(is_remote).map(receive);
    let receives = Posted::new(receives)?;

    // Messages leave as soon as they are packed. The parts for one rank all take the same way.
    let (packed, mapped): (Vec<_>, Vec<_>) =
        plan.sends.iter().partition(|step| step.message.is_some());
    let send = |step: &Step| (step.peer, mesh.send(step.peer, DATA, buffers.slice(step.message)));
    let mut sends: Vec<_> = packed.into_iter().inspect(|step| copy(&[step])).map(send).collect();
    copy(&mapped);
    sends.extend(mapped.into_iter().filter(is_remote).map(send));
    mesh.wait_for_all(Posted::new(sends)?, receives)?;
    copy(&Vec::from_iter(&plan.receives));
    Ok(())
}
