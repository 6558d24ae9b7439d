//! How groups form, and how they fail to.

use std::{
    process::Command,
    sync::{Barrier, Mutex},
    thread,
};

use ferrolane::{Context, ErrorKind, MemoryType};
use ferrolane_groups::Group;
use ferrolane_harness::{
    Launch, Outcome, Suite, assert_error, cases, require_command, skip, warnings,
};

use crate::{
    grids::compare_on,
    ranks::{Rank, Ranks, assert_all_fail, socket, wait_for_all},
};

pub(crate) fn add(suite: &mut Suite) {
    cases!(
        suite,
        [
            a_lent_all_gather_numbers_the_ranks,
            a_wrong_all_gather_is_refused,
            sruns_variables_are_enough,
            wrong_claims_fail_on_all,
            groups_can_follow_each_other_at_one_root
        ]
    );
    cases!(suite, [those_who_never_come_are_named].set("group_join_timeout", "1s"));
    suite.case("host_memory_crosses_namespaces", || across_namespaces(MemoryType::Host));
    suite
        .case("gpu_memory_crosses_namespaces", || across_namespaces(MemoryType::Cuda))
        .simulated(1);
    cases!(suite, [a_rank_that_cannot_be_reached_fails_all]);
    cases!(suite, [another_user_takes_no_ranks_place]);
}

fn a_lent_all_gather_numbers_the_ranks() -> Outcome {
    let (slots, barrier) = (Mutex::new(vec![Vec::new(); 3]), Barrier::new(3));
    let join = |rank: usize| {
        let group = Group::with_all_gather(&Context::new()?, |own| {
            slots.lock().unwrap()[rank] = own.to_vec();
            barrier.wait();
            let all = slots.lock().unwrap().concat();
            barrier.wait();
            Ok(all)
        })?;
        group.barrier().map(|()| (group.rank(), group.size()))
    };
    let places = thread::scope(|scope| {
        [0, 1, 2].map(|rank| scope.spawn(move || join(rank))).map(|it| it.join().unwrap())
    });
    assert_eq!(places, [Ok((0, 3)), Ok((1, 3)), Ok((2, 3))]);
    Ok(())
}

fn another_user_takes_no_ranks_place() -> Outcome {
    let mut other = Ranks::unformed(&[Launch::new()])?;
    // SAFETY: it touches no memory.
    if other.each((), |_, ()| Ok(unsafe { nix::libc::setuid(1002) }))? != [0] {
        return skip("only root can change users");
    }
    let root = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
    let join = |rank| Group::at_root(&Context::new()?, rank, 2, &root)?.barrier();
    thread::scope(|scope| {
        let first = scope.spawn(|| join(0));
        let refused = other.form(&[(1, 2)], &root)?;
        assert_all_fail(refused, ErrorKind::PermissionDenied, &["user 1002", "FERROLANE_TOKEN"]);
        Ok(join(1).and(first.join().expect("it returns"))?)
    })
}

fn a_wrong_all_gather_is_refused() -> Outcome {
    let context = Context::new()?;
    let join =
        |gather: fn(&[u8]) -> Vec<u8>| Group::with_all_gather(&context, |own| Ok(gather(own)));
    assert_error(
        join(|own| own[1..].to_vec()),
        ErrorKind::InvalidArgument,
        &["returned 2047 bytes"],
    );
    assert_error(
        join(|own| own.repeat(2)),
        ErrorKind::InvalidArgument,
        &["each rank's bytes once"],
    );
    assert_error(join(|own| vec![7; own.len()]), ErrorKind::Protocol, &["damaged"]);
    Ok(())
}

fn sruns_variables_are_enough() -> Outcome {
    let task = |rank: usize| {
        let job = Launch::new().env("SLURM_JOB_ID", std::process::id().to_string());
        job.env("SLURM_PROCID", rank.to_string()).env("SLURM_NTASKS", "3").env("SLURM_NNODES", "1")
    };
    let places = Ranks::unformed(&[2, 0, 1].map(task))?.each((), |rank, ()| {
        let group = rank.group.insert(Group::from_launcher(&rank.context)?);
        group.barrier()?;
        Ok((group.rank(), group.size()))
    })?;
    assert_eq!(places, [(2, 3), (0, 3), (1, 3)]);
    Ok(())
}

fn wrong_claims_fail_on_all() -> Outcome {
    let mut ranks = Ranks::unformed(&vec![Launch::new(); 3])?;
    let twins = ranks.form(&[(0, 3), (1, 3), (1, 3)], &socket())?;
    assert_all_fail(twins, ErrorKind::InvalidArgument, &["two processes say that they are rank 1"]);
    let sizes = ranks.form(&[(0, 3), (1, 3), (2, 4)], &socket())?;
    assert_all_fail(sizes, ErrorKind::InvalidArgument, &["rank 2 counts 4"]);
    assert_all_fail(ranks.form(&[(3, 3)], &socket())?, ErrorKind::InvalidArgument, &["no rank 3"]);
    assert_all_fail(
        ranks.form(&[(0, 2), (1, 2)], "no address")?,
        ErrorKind::InvalidArgument,
        &["no address"],
    );
    Ok(())
}

fn groups_can_follow_each_other_at_one_root() -> Outcome {
    Ranks::new(3)?.all(socket(), |rank, root| {
        let groups: Result<Vec<_>, _> =
            (0..4).map(|_| Group::at_root(&rank.context, rank.number(), 3, &root)).collect();
        Ok(groups?.iter().try_for_each(Group::barrier)?)
    })
}

fn those_who_never_come_are_named() -> Outcome {
    let mut ranks = Ranks::unformed(&vec![Launch::new(); 2])?;
    let words = ["ranks 1, 3 did not come", "FERROLANE_GROUP_JOIN_TIMEOUT"];
    assert_all_fail(ranks.form(&[(0, 4), (2, 4)], &socket())?, ErrorKind::Timeout, &words);
    assert_all_fail(
        ranks.form(&[(1, 3), (2, 3)], &socket())?,
        ErrorKind::Timeout,
        &["rank 0 did not come"],
    );
    Ok(())
}

/// Ranks 0 and 1 at 10.0.0.1, and ranks 2 and 3 at 10.0.0.2, in namespaces with no way out.
fn two_hosts(net_devices: &str) -> Outcome<(Ranks, Vec<ferrolane::Result<()>>)> {
    require_command(&["unshare", "-Urn", "sh", "-c", "ip link add type veth && nsenter -V"])?;
    let spawn = |command: String| Rank::spawn(&Launch::new().through(command.split(' ')));
    let beside = |pid| format!("nsenter -t {pid} -U -n --preserve-credentials");
    let first = spawn("unshare -Urn".into())?;
    let third = spawn(format!("{} unshare -n", beside(first.pid())))?;
    let (near, far) = (first.pid(), third.pid());
    for (pid, host) in [(near, 1), (far, 2)] {
        let pair = if host == 1 {
            format!("ip link add wire type veth peer name wire netns {far} &&")
        } else {
            String::new()
        };
        let script = format!(
            "{pair} ip address add 10.0.0.{host}/24 dev wire && ip link set wire up && ip link set lo up"
        );
        assert!(
            Command::new("sh")
                .args(["-c", &format!("{} sh -c '{script}'", beside(pid))])
                .status()?
                .success()
        );
    }
    let mut ranks = Ranks(vec![first, spawn(beside(near))?, third, spawn(beside(far))?]);
    let start = |(peer, number): (&mut ferrolane_harness::Peer<Rank>, usize)| {
        peer.start((number, net_devices.to_owned()), |rank, (number, net_devices)| {
            rank.context = Context::builder()
                .set("net_devices", net_devices)
                .set("token", "shared by the job")
                .build()?;
            Ok(Group::at_root(&rank.context, number, 4, "10.0.0.1:7000")
                .map(|it| rank.group = Some(it)))
        })
    };
    let formed = wait_for_all(ranks.0.iter_mut().zip(0..).map(start).collect::<Outcome<_>>()?)?;
    Ok((ranks, formed))
}

fn across_namespaces(memory: MemoryType) -> Outcome {
    let (mut ranks, formed) = two_hosts("wire")?;
    formed.into_iter().collect::<Result<(), _>>()?;
    warnings::allow("no_unix_socket");
    crate::collectives::compare_on(&mut ranks, memory, 2)?;
    compare_on(&mut ranks, memory, 8)
}

fn a_rank_that_cannot_be_reached_fails_all() -> Outcome {
    let words = ["rank 2: it cannot reach rank 1", "FERROLANE_NET_DEVICES"];
    assert_all_fail(two_hosts("")?.1, ErrorKind::Unreachable, &words);
    Ok(())
}
