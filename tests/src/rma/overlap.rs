//! A transfer whose source and destination overlap gives `memmove`'s result, or is refused.

use ferrolane::{
    Access, Buffer, Context, Endpoint, ErrorKind::InvalidArgument, Piece, Region, RemoteRegion,
    Stream, Stride, Worker,
};
use ferrolane_cuda::Driver;
use ferrolane_harness::{
    Kind, Launch, Outcome, Pair, Suite, TransportSet, assert_error, cases, check_bytes, pattern,
    warnings,
};

use crate::support::{Finish, MIB};

const LEN: usize = 4 * MIB;

pub(super) fn add(suite: &mut Suite) {
    for set in [TransportSet::ALL, TransportSet::SHM, TransportSet::CMA, TransportSet::TCP] {
        for kind in [Kind::Host, Kind::Heap, Kind::Cuda] {
            let all = move || {
                warnings::allow("not_exportable");
                [ranges, lists, messages].into_iter().try_for_each(|it| it(&Loop::new(kind)?))
            };
            suite.case_on(set, format!("within_{kind}_memory"), all).gpu_if(kind.needs_gpu());
        }
    }
    cases!(suite, [a_mapping_is_the_peers_memory, so_is_one_of_our_own_allocation]);
    cases!(suite, [a_mapping_of_a_gpu_is_too, on_a_stream].gpu());
}

/// A buffer, and a connection within this process to a region that is all of it.
struct Loop {
    buffer: Buffer,
    bytes: Vec<u8>,
    owner: Worker,
    endpoint: Endpoint,
    remote: RemoteRegion,
    _region: Region,
}

impl Loop {
    fn new(kind: Kind) -> Outcome<Self> {
        Self::of(&Context::new()?, kind)
    }

    fn of(context: &Context, kind: Kind) -> Outcome<Self> {
        let (buffer, bytes, owner) =
            (kind.allocate(context, LEN)?, pattern(LEN), context.worker()?);
        buffer.write(0, &bytes)?;
        let _region = owner.expose(&buffer, Access::ReadWrite)?;
        let endpoint = context.worker()?.connect(&owner.address())?;
        let remote = endpoint.import(&_region.key())?;
        Ok(Self { buffer, bytes, owner, endpoint, remote, _region })
    }

    /// Checks that just these ranges have moved, each from an offset to another.
    #[track_caller]
    fn check(&self, moved: &[(usize, usize, usize)]) -> Outcome {
        let mut expected = self.bytes.clone();
        moved.iter().for_each(|&(from, to, len)| expected.copy_within(from..from + len, to));
        check_bytes("the buffer", &self.buffer.to_vec()?, &expected)
    }
}

#[track_caller]
fn assert_refused<T>(result: ferrolane::Result<T>) {
    assert_error(result, InvalidArgument, &["overlap"]);
}

fn ranges(it: &Loop) -> Outcome {
    for (here, there, len) in [(0, 1, 2), (9, 2, 8), (0, MIB - 1, MIB), (4160, 0, 3 * MIB)] {
        assert_refused(it.endpoint.put(it.buffer.slice(here, len), it.remote.at(there)));
        assert_refused(it.endpoint.get(it.buffer.slice(here, len), it.remote.at(there)));
    }
    it.endpoint.put(&it.buffer, &it.remote).finish()?;
    it.endpoint.put(it.buffer.slice(0, MIB), it.remote.at(MIB)).finish()?;
    it.endpoint.get(it.buffer.slice(3 * MIB, 8), it.remote.at(3 * MIB - 8)).finish()?;
    it.check(&[(0, MIB, MIB), (3 * MIB - 8, 3 * MIB, 8)])
}

fn lists(it: &Loop) -> Outcome {
    let Loop { buffer, endpoint, remote, .. } = it;
    // No piece overlaps its own partner.
    let [here, there] = [[0, 1000], [2000, 63]].map(|it| it.map(|at| Piece::new(at, 64)));
    let words = ["overlap", "local piece 0", "remote piece 1"];
    assert_error(endpoint.put_list(buffer, &here, remote, &there), InvalidArgument, &words);
    assert_error(endpoint.get_list(buffer, &here, remote, &there), InvalidArgument, &words);
    let stride = Stride::new(64, 100);
    let (ours, theirs) = (buffer.blocks(stride)?, remote.blocks(stride)?);
    assert_refused(endpoint.put_blocks(&ours, &[0, 1], &theirs, &[1, 0]));
    assert_refused(endpoint.get_blocks(&ours, &[5, 9], &theirs, &[7, 5]));
    endpoint.put_blocks(&ours, &[0, 2, 4, 4], &theirs, &[3, 1, 4, 5]).finish()?;
    it.check(&[(0, 192, 64), (128, 64, 64), (256, 320, 64)])
}

fn messages(it: &Loop) -> Outcome {
    // The second of a size takes the path that the first has proved.
    for (len, shift) in [100, 3000, 20_000, 600_000, 3 * MIB].map(|it| [(it, 0), (it, 40)]).concat()
    {
        it.buffer.write(0, &it.bytes)?;
        let received = it.owner.recv(1, it.buffer.slice(shift, len))?;
        let sent = it.endpoint.send(1, it.buffer.slice(0, len))?;
        match (received.finish(), sent.finish()) {
            (Ok(_), Ok(())) => it.check(&[(0, shift, len)])?,
            (received, sent) => {
                assert_ne!(shift, 0, "{received:?}");
                assert_refused(received);
                assert_refused(sent);
                it.check(&[])?;
            }
        }
    }
    Ok(())
}

fn through_a_mapping(context: &Context, endpoint: &Endpoint, remote: &RemoteRegion) -> Outcome {
    let mapping = remote.map()?;
    // SAFETY: the range lies inside the mapping, which is its owner.
    let part = unsafe { context.register(mapping.as_ptr().add(100), 200, mapping.clone()) }?;
    let mut expected = mapping.to_vec()?;
    assert_refused(endpoint.put(mapping.slice(0, 64), remote.at(63)));
    assert_refused(endpoint.get(&part, remote.at(299)));
    assert_refused(endpoint.put(&part, remote.at(0)));
    endpoint.put(&part, remote.at(300)).finish()?;
    expected.copy_within(100..300, 300);
    check_bytes("the region", &mapping.to_vec()?, &expected)
}

fn through_a_peers_mapping(kind: Kind) -> Outcome {
    let mut pair = Pair::new(&Launch::new())?;
    let (_wakes_the_gpu, window) = (pair.local(kind, 8)?, pair.window(kind, 4096)?);
    through_a_mapping(&pair.context, &pair.endpoint, &window.region)
}

fn a_mapping_is_the_peers_memory() -> Outcome {
    through_a_peers_mapping(Kind::Host)
}

fn a_mapping_of_a_gpu_is_too() -> Outcome {
    through_a_peers_mapping(Kind::Cuda)
}

fn so_is_one_of_our_own_allocation() -> Outcome {
    let context = Context::builder().set("tls", r"\shm").build()?;
    let it = Loop::of(&context, Kind::Host)?;
    assert_ne!(it.remote.map()?.as_ptr(), it.buffer.as_ptr());
    through_a_mapping(&context, &it.endpoint, &it.remote)
}

fn on_a_stream() -> Outcome {
    let it = Loop::new(Kind::Cuda)?;
    let own = ferrolane_cuda::Stream::new(&Driver::init()?.device(0)?.primary_context()?)?;
    // SAFETY: the stream outlives the calls.
    let on = it.endpoint.on(unsafe { Stream::from_raw(own.handle()) });
    assert_refused(on.put(it.buffer.slice(0, MIB), it.remote.at(8)));
    let [here, there] = [0, 8].map(|at| [Piece::new(at, 64)]);
    assert_refused(on.get_list(&it.buffer, &here, &it.remote, &there));
    on.put(it.buffer.slice(0, 8), it.remote.at(8)).finish()?;
    it.check(&[(0, 8, 8)])
}
