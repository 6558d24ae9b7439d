//! One transfer of ever more blocks, scattered over two pools whose size stays the same.

use std::io;

use ferrolane::{Access, Piece, Stride};

use crate::{
    Dimension, Outcome,
    peer::Peer,
    route::{Route, pattern, require_equal},
    table::{Table, Unit},
    usage::Usage,
};

pub(crate) const DIMENSION: Dimension = Dimension {
    name: "pieces",
    sizes: &[1_000, 10_000, 100_000],
    routes: &Route::ALL,
    measure,
    serve,
};

const BLOCK: usize = 256;
const POOL_BLOCKS: usize = 1 << 17;
const POOL: usize = BLOCK * POOL_BLOCKS;
const ROUNDS: usize = 5;

/// Distinct blocks in no order, and other ones for each seed.
fn scatter(count: usize, seed: usize) -> Vec<u32> {
    let mix = |at: usize| (at ^ at >> 7).wrapping_mul(0x9e37_79b1) % POOL_BLOCKS;
    (0..count).map(|at| mix(mix(at) ^ mix(seed)) as u32).collect()
}

fn as_pieces(blocks: &[u32]) -> Vec<Piece> {
    blocks.iter().map(|&at| Piece::new(at as usize * BLOCK, BLOCK)).collect()
}

fn block(pool: &[u8], at: u32) -> &[u8] {
    &pool[at as usize * BLOCK..][..BLOCK]
}

fn measure(route: Route) -> Outcome {
    let context = route.context().build()?;
    if route.is_missing(&context) {
        return Ok(());
    }
    let mut peer = Peer::start(DIMENSION.name, route, &[])?;
    let (sent, mut got) = (pattern(POOL, 1), pattern(POOL, 2));
    let (source, sink) =
        (route.buffer(&context, sent.clone())?, route.buffer(&context, got.clone())?);
    let endpoint = context.worker()?.connect(&peer.hear()?)?;
    let target = endpoint.import(&peer.hear()?)?;
    let stride = Stride::new(BLOCK, POOL_BLOCKS);
    let (ours, back, theirs) =
        (source.blocks(stride)?, sink.blocks(stride)?, target.blocks(stride)?);
    // This maps the pool, loads the kernel and starts the copy threads.
    let warm = scatter(DIMENSION.sizes[0], 0);
    endpoint.put_blocks(&ours, &warm, &theirs, &warm)?.wait()?;
    endpoint.get(&sink, &target)?.wait()?;

    let (mut table, mut seeds) = (Table::default(), 1..);
    let (before, peer_before) = (Usage::now()?, peer.ask::<f64>("")?);
    for &count in DIMENSION.sizes {
        table.size = count;
        let mut lists = || [(); 2].map(|()| scatter(count, seeds.next().unwrap_or(0)));
        for _ in 0..ROUNDS {
            let [from, to] = lists();
            table
                .time("`put_blocks`", || endpoint.put_blocks(&ours, &from, &theirs, &to)?.wait())?;
            let [to, from] = lists();
            table
                .time("`get_blocks`", || endpoint.get_blocks(&back, &to, &theirs, &from)?.wait())?;
            let [from, to] = lists().map(|blocks| as_pieces(&blocks));
            table.time("`put_list`", || endpoint.put_list(&source, &from, &target, &to)?.wait())?;
        }
        let [from, to] = lists();
        let put = endpoint.put_blocks(&ours, &from, &theirs, &to)?;
        let (here, there) = (before.growth()?.resident, peer.ask::<f64>("")? - peer_before);
        table.add("memory of both sides, with the lists", Unit::KiB, here + there);
        put.wait()?;

        endpoint.get_blocks(&back, &from, &theirs, &to)?.wait()?;
        sink.read(0, &mut got)?;
        require_blocks(&got, &from, &sent, &from)?;
        endpoint.get(&sink, &target)?.wait()?;
        sink.read(0, &mut got)?;
        require_blocks(&got, &to, &sent, &from)?;
    }
    route.require_carried(&endpoint)?;
    table.print(route, DIMENSION.sizes);
    Ok(())
}

fn require_blocks(copy: &[u8], to: &[u32], source: &[u8], from: &[u32]) -> Outcome {
    let mut pairs = to.iter().zip(from);
    pairs.try_for_each(|(&to, &from)| require_equal(block(copy, to), block(source, from)))
}

/// Exposes a pool, and answers each line with its resident memory.
fn serve(route: Route) -> Outcome {
    let context = route.context().build()?;
    let worker = context.worker()?;
    let region = worker.expose(&route.buffer(&context, pattern(POOL, 3))?, Access::ReadWrite)?;
    println!("{}\n{}", worker.address(), region.key());
    for _ in io::stdin().lines() {
        println!("{}", Usage::now()?.resident);
    }
    Ok(())
}
