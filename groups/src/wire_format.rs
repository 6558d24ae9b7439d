//! Version 1 of what ranks tell each other.

use ferrolane::{Error, ErrorKind, Result, uct::Uuid};
use ferrolane_recorded::{assert_recorded, each_variant, pin};

use crate::{
    Axis, DataType, Decomposition, RankOrder, ReduceOp, Way,
    agreement::{Call, Notes, Operation, Vote},
    bootstrap::{RankAddress, gather},
    collective::{Blocks, Collective, Kind},
    exchange::View,
    gpu,
    planning::Offer,
    reduction::Reduction,
    sharing::Share,
};

const ADDRESS: &str = "QQGsAmEgc2VjcmV0IG9mIDE2IEICAAoAAAdQAQAAAAAAAAAAAAAAAAAAAAGAIMojXT0";
const KEY: &str = "SwGsAmEgc2VjcmV0IG9mIDE2IEJa3avj";

/// Gathers this rank's 7 and the slot of another rank.
fn gather_with(other: &[u8]) -> Result<Vec<u8>> {
    let slot = |start: &[u8]| [start, &vec![0; 2048 - start.len()]].concat();
    let mut all_gather = |own: &[u8]| {
        assert_recorded(own, &[&slot(b"fl-group\x01\x01\0\x07")]);
        Ok([own, &slot(other)].concat())
    };
    gather(&mut all_gather, Ok(7))
}

#[test]
fn forming() {
    assert_eq!(gather_with(b"fl-group\x01\x01\0\x08"), Ok(vec![7, 8]));
    let failed = Error::new(ErrorKind::Io, "rank 1: no");
    assert_eq!(gather_with(b"fl-group\x01\x01\x01\x02Io\x02no\0"), Err(failed));
    let (worker, host) = (postcard::from_bytes(b"\x03").unwrap(), Uuid(*b"the host's  uuid"));
    let own_address = RankAddress { worker, host, address: ADDRESS.parse().unwrap() };
    pin(&own_address, &[b"\x03the host's  uuid\x43", ADDRESS.as_bytes()]);
}

#[test]
fn a_later_release_joins_for_as_long_as_it_speaks_our_version() {
    assert_eq!(gather_with(b"fl-group\x01\x05\0\x08later"), Ok(vec![7, 8]));
    let error = gather_with(b"fl-group\x02\x05\xff").unwrap_err().to_string();
    assert!(error.contains("rank 1 speaks versions 2 to 5"), "{error}");
}

#[test]
fn calls() {
    let grid = Decomposition::new([4, 5, 6], [2, 3]).axis_contiguous([Axis::Y]);
    let of_grid = b"\x04\x05\x06\x04\x05\x06\x02\x03\0\0\x01\x02\x01\x02\0\0\x01\x02";
    each_variant!(pin, Call {
        Barrier => &[b"\0"],
        Grid(grid) => &[b"\x01", of_grid],
        Exchange { operation: Operation::AllToAll, automatic: true } => &[b"\x02\0\x01"],
        Collective(Collective { kind: Kind::AllGather, len: 9 }) => &[b"\x03\x04\x09"],
        Split => &[b"\x04"],
        AllToAllV => &[b"\x05"],
    });
    let periodic = [None, Some(false), Some(true)];
    each_variant!(pin, Operation {
        AllToAll => &[b"\0"],
        Transpose { grid, from: Axis::Y, to: Axis::Z, element_size: 8 }
            => &[b"\x01", of_grid, b"\x01\x02\x08"],
        Halo { grid, pencil: Axis::Z, element_size: 8, halo: [3, 4, 5], periodic }
            => &[b"\x02", of_grid, b"\x02\x08\x03\x04\x05", b"\0\x01\0\x01\x01"],
    });
    each_variant!(pin, Axis { X => &[b"\0"], Y => &[b"\x01"], Z => &[b"\x02"], });
    each_variant!(pin, RankOrder { RowMajor => &[b"\0"], ColumnMajor => &[b"\x01"], });
}

#[test]
fn collectives() {
    let it = Reduction { data_type: DataType::Bf16, op: ReduceOp::Max };
    each_variant!(pin, Kind {
        AllReduce(it) => &[b"\0\x09\x03"],
        Reduce(it, 7) => &[b"\x01\x09\x03\x07"],
        ReduceScatter(it) => &[b"\x02\x09\x03"],
        Broadcast(7) => &[b"\x03\x07"],
        AllGather => &[b"\x04"],
        Gather(7) => &[b"\x05\x07"],
        Scatter(7) => &[b"\x06\x07"],
    });
    let types = "I8, U8, I16, U16, I32, U32, I64, U64, F16, Bf16, F32, F64";
    let ops = "Sum, Product, Min, Max, Average, And, Or, Xor";
    assert_eq!(format!("{:?}{:?}", DataType::ALL, ReduceOp::ALL), format!("[{types}][{ops}]"));
    assert_recorded(&Notes::of(3, b"ab").0, &[b"\x03\0\0\0\x02\0\0\0ab"]);
    let shares = [None, Some(Share { number: 2, key: KEY.parse().unwrap(), offset: 8 })];
    let blocks = Some(Blocks { sends: vec![6], receives: vec![7] });
    let offer = gpu::Offer { word: 5, shares, blocks };
    pin(&offer, &[b"\x05\0\x01\x02\x20", KEY.as_bytes(), b"\x08\x01\x01\x06\x01\x07"]);
}

#[test]
fn votes() {
    let mut vote = Vote::of(3, Err(Error::new(ErrorKind::Io, "no"))).call(2, Call::Barrier);
    (vote.plan, vote.workspace_len, vote.on_host, vote.on_gpu) = (Some(4), 5, Some(6), Some(7));
    (vote.eager, vote.retiring, vote.by_messages) = (Some(8), true, Some((9, 10)));
    let record: &[&[u8]] = &[
        b"\x01\0\x02\x01\0\x02",
        b"\x01\x03\x02Io\x02no\0",
        b"\x01\x04\x05\x01\x06\x01\x07",
        b"\0\x01\x08\x01\0\x01\x09\x0a",
    ];
    pin(&vote, record);
}

#[test]
fn plans() {
    let share = |number| Share { number, key: KEY.parse().unwrap(), offset: 8 };
    let of_share = &[b"\x20", KEY.as_bytes(), b"\x08"].concat();
    let offer = Offer {
        view: View { offset: 1, shape: [2, 3, 4], strides: [5, 6, 7] },
        in_place: true,
        output: Some(share(2)),
        workspace: None,
        workspace_offset: 9,
        flag: Some((share(3), 10)),
    };
    let view = b"\x01\x02\x03\x04\x05\x06\x07";
    pin(&offer, &[view, b"\x01", b"\x01\x02", of_share, b"\0\x09", b"\x01\x03", of_share, b"\x0a"]);
    each_variant!(pin, Way { Direct => &[b"\0"], Workspace => &[b"\x01"], Messages => &[b"\x02"], });
}
