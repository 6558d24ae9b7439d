//! Groups of some of a group's ranks.

use ferrolane::{ErrorKind, Result};

use crate::{Group, agreement::Call, bootstrap, error::invalid, mesh::Stop};

pub(crate) fn split(group: &Group, color: Option<u64>, key: i64) -> Result<Option<Group>> {
    group.agree_on(Ok(Call::Split))?;
    let context = group.context();
    let own = [color.is_some().into(), color.unwrap_or(0), key.cast_unsigned()];
    let own_bytes = context.adopt(own.map(u64::to_le_bytes).concat());
    let all = context.adopt(vec![0; own_bytes.len() * group.size()]);
    group.all_gather(&own_bytes, &all, None)?;
    if color.is_none() {
        return Ok(None);
    }
    let all = Vec::from_iter(all.to_vec()?.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it)));
    let all: &[[u64; 3]] = all.as_chunks().0;
    let mut members = Vec::from_iter((0..group.size()).filter(|&it| all[it][..2] == own[..2]));
    members.sort_by_key(|&rank| all[rank][2].cast_signed());
    group.in_step(|engine| {
        let (mesh, mut has_broken) = (&engine.mesh, false);
        let place = members.iter().position(|&rank| rank == mesh.rank);
        let place = place.ok_or_else(|| invalid("the all-gather has lost this rank"))?;
        members.remove(place);
        let formed = bootstrap::form(&context, &mut |own| {
            let theirs = mesh.swap_control(&members, |_| own.to_vec());
            let mut all = theirs.inspect_err(|_| has_broken = true)?;
            all.insert(place, own.to_vec());
            Ok(all.concat())
        });
        match formed {
            Ok(formed) => {
                *formed.peers.own_timeout.lock() = *mesh.peers.own_timeout.lock();
                Ok(Some(Group::new(formed)))
            }
            Err(error) if has_broken || error.kind() == ErrorKind::Cancelled => Err(error.into()),
            Err(error) => Err(Stop::Agreed(error)),
        }
    })
}
