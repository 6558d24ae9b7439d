//! The whole life of ever more regions. They lie in one allocation, as an allocator's tensors do.

use std::{io, time::Instant};

use ferrolane::{Access, Buffer, Key, Region, Request, Result};

use crate::{
    Dimension, Outcome,
    peer::Peer,
    route::{Route, pattern, require_equal},
    table::{Table, Unit, timed},
    usage::Usage,
};

pub(crate) const DIMENSION: Dimension =
    Dimension { name: "regions", sizes: &[100, 1_000, MOST], routes: &Route::ALL, measure, serve };

const MOST: usize = 10_000;
/// No power of two, which would put the starts of all into one set of the cache.
const REGION: usize = 1024 + 64;
/// The bytes of each put, which goes to the start of a region.
const PUT: usize = 64;

fn collect<T, U>(
    all: impl IntoIterator<Item = T>,
    step: impl FnMut(T) -> Result<U>,
) -> Result<Vec<U>> {
    all.into_iter().map(step).collect()
}

fn finish(requests: Vec<Request>) -> Result<()> {
    requests.into_iter().try_for_each(Request::wait)
}

fn time_drop<T>(all: Vec<T>) -> f64 {
    let started = Instant::now();
    drop(all);
    started.elapsed().as_secs_f64() * 1e6
}

/// This process imports, and its peer is the owner.
fn measure(route: Route) -> Outcome {
    let context = route.context().build()?;
    if route.is_missing(&context) {
        return Ok(());
    }
    let mut owner = Peer::start(DIMENSION.name, route, &[])?;
    let source = route.buffer(&context, pattern(MOST * PUT, 0))?;
    let endpoint = context.worker()?.connect(&owner.hear()?)?;
    // This loads the kernel.
    let first = endpoint.import(&owner.hear()?)?;
    endpoint.put(source.slice(0, PUT), &first)?.wait()?;

    let (mut table, before) = (Table::default(), Usage::now()?);
    for (&count, rounds) in DIMENSION.sizes.iter().zip([9, 3, 1]) {
        table.size = count;
        for round in 0..=rounds {
            table.is_cold = round == 0;
            source.write(0, &pattern(count * PUT, count + round))?;
            table.add("register", Unit::Micros, owner.ask(&format!("{count} {}", count + round))?);
            table.add("expose", Unit::Micros, owner.hear()?);
            let keys = (0..count).map(|_| owner.hear()).collect::<Outcome<Vec<Key>>>()?;
            let remotes = table.time("import", || collect(&keys, |key| endpoint.import(key)))?;
            let put = |at: usize| endpoint.put(source.slice(at * PUT, PUT), &remotes[at]);
            table.time("the first put to each", || finish(collect(0..count, put)?))?;
            for _ in 0..3 {
                table.time("a later put to each", || finish(collect(0..count, put)?))?;
                table.time_each("a put to one of them", 200, || put(0)?.wait())?;
            }
            if table.is_cold {
                let grown = before.growth()?;
                table.add("memory of the importer", Unit::KiB, grown.resident);
                table.add("its descriptors", Unit::Count, grown.descriptors);
                table.add("its mappings", Unit::Count, grown.mappings);
                table.add("memory of the owner", Unit::KiB, owner.ask("memory")?);
            }
            table.add("revoke", Unit::Micros, owner.ask("revoke")?);
            table.add("drop the imports", Unit::Micros, time_drop(remotes));
            table.add("drop the buffers", Unit::Micros, owner.hear()?);
        }
    }
    route.require_carried(&endpoint)?;
    table.print(route, DIMENSION.sizes);
    Ok(())
}

/// Takes as many regions through their life as each order says, and tells what each step cost.
fn serve(route: Route) -> Outcome {
    let context = route.context().build()?;
    let (worker, pool) = (context.worker()?, route.buffer(&context, pattern(MOST * REGION, 0))?);
    let first = worker.expose(pool.slice(0, PUT), Access::ReadWrite)?;
    println!("{}\n{}", worker.address(), first.key());
    let (before, mut orders) = (Usage::now()?, io::stdin().lines());
    while let Some(order) = orders.next().transpose()? {
        let (count, seed) = order.split_once(' ').ok_or("a bad order")?;
        let (count, seed) = (count.parse()?, seed.parse()?);
        // SAFETY: each range lies in the pool, which is its owner, and is only used by copying.
        let register =
            |at| unsafe { context.register(pool.as_ptr().add(at * REGION), REGION, pool.clone()) };
        let (buffers, registering) = timed(|| collect(0..count, register))?;
        let expose = |buffer: &Buffer| worker.expose(buffer, Access::ReadWrite);
        let (regions, exposing) = timed(|| collect(&buffers, expose))?;
        println!("{registering}\n{exposing}");
        regions.iter().for_each(|region| println!("{}", region.key()));

        while orders.next().transpose()?.is_some_and(|order| order == "memory") {
            println!("{}", before.growth()?.resident);
        }
        let ((), revoking) = timed(|| finish(regions.into_iter().map(Region::revoke).collect()))?;
        let dropping = time_drop(buffers);
        let (mut got, sent) = (vec![0; count * REGION], pattern(count * PUT, seed));
        pool.read(0, &mut got)?;
        let mut pairs = got.chunks(REGION).zip(sent.chunks(PUT));
        pairs.try_for_each(|(region, sent)| require_equal(&region[..PUT], sent))?;
        println!("{revoking}\n{dropping}");
    }
    Ok(())
}
