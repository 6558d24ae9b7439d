//! Thousands of named arrays, such as a `state_dict`, under one key and in one call.
//!
//! The owner exposes a region for each run of arrays, and one more that holds a manifest of them.
//! The key of that one stands for them all, and any binding can import it.
//!
//! This crate is internal to the bindings, and may change in any release. The format does not.

use std::collections::HashMap;

use ferrolane::{
    Access, Endpoint, Error, ErrorKind, Key, MemoryType, Piece, Region, RemoteRegion, Result,
    Slice, Worker,
};
use serde::{Deserialize, Serialize};

/// GPU allocators round sizes up to this, so a smaller gap is padding.
pub const PADDING: usize = 512;

/// It ends in the version of the format.
const MAGIC: &[u8; 8] = b"fl-many1";
/// Room for a million arrays.
const MANIFEST_LIMIT: usize = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Manifest {
    keys: Vec<Key>,
    places: Vec<(String, Place)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Place {
    region: usize,
    offset: usize,
    len: usize,
}

/// A local array.
pub struct Entry<Name> {
    /// What both sides call it.
    pub name: Name,
    /// The number of the stretch of memory that it lies in.
    pub run: usize,
    /// Its place in that.
    pub piece: Piece,
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

fn foreign() -> Error {
    invalid("the key is not from expose_all; import it as one region's key")
}

impl Manifest {
    fn read(bytes: &[u8]) -> Result<Self> {
        match bytes.strip_prefix(MAGIC) {
            Some(fields) => postcard::from_bytes(fields).map_err(|_| foreign()),
            None if bytes.starts_with(&MAGIC[..MAGIC.len() - 1]) => Err(invalid(
                "the peer lists its arrays in a later format; upgrade Ferrolane on this side",
            )),
            None => Err(foreign()),
        }
    }
}

/// Gives the manifest's region, and the regions of the runs.
pub fn expose<'a>(
    worker: &Worker,
    runs: impl Iterator<Item = Slice<'a>>,
    entries: &[Entry<impl AsRef<str>>],
    access: Access,
) -> Result<(Region, Vec<Region>)> {
    let regions = runs.map(|run| worker.expose(run, access)).collect::<Result<Vec<_>>>()?;
    let places = entries.iter().map(|Entry { name, run, piece }| {
        (name.as_ref().to_owned(), Place { region: *run, offset: piece.offset, len: piece.len })
    });
    let keys = regions.iter().map(Region::key).collect();
    let bytes = postcard::to_extend(&Manifest { keys, places: places.collect() }, MAGIC.to_vec())
        .ok()
        .filter(|bytes| bytes.len() <= MANIFEST_LIMIT)
        .ok_or_else(|| invalid("the names of the arrays take over 256 MiB"))?;
    let buffer = worker.context().alloc(MemoryType::Host, bytes.len())?;
    buffer.write(0, &bytes)?;
    Ok((worker.expose(&buffer, Access::ReadOnly)?, regions))
}

/// A peer's named arrays.
pub struct Imported {
    regions: Vec<RemoteRegion>,
    places: HashMap<String, Place>,
}

/// The pieces that one run has in common with one region.
pub struct List<'a> {
    /// The run's number.
    pub run: usize,
    /// The pieces of the run's buffer.
    pub ours: Vec<Piece>,
    /// The region.
    pub region: &'a RemoteRegion,
    /// Its pieces.
    pub theirs: Vec<Piece>,
}

impl Imported {
    /// Fetches the manifest that has this key, and imports its regions.
    pub fn new(endpoint: &Endpoint, key: &Key) -> Result<Self> {
        let listed = endpoint.import(key)?;
        let fits = (MAGIC.len()..=MANIFEST_LIMIT).contains(&listed.len());
        if !fits || !listed.memory_type().is_host() || listed.access() != Access::ReadOnly {
            return Err(foreign());
        }
        let buffer = endpoint.context().alloc(MemoryType::Host, listed.len())?;
        endpoint.get(&buffer, &listed)?.wait()?;
        let Manifest { keys, places } = Manifest::read(&buffer.to_vec()?)?;
        let regions = keys.iter().map(|key| endpoint.import(key)).collect::<Result<Vec<_>>>()?;
        let is_inside = |&(_, Place { region, offset, len }): &(String, Place)| {
            regions.get(region).is_some_and(|region| offset.saturating_add(len) <= region.len())
        };
        if !places.iter().all(is_inside) {
            return Err(foreign());
        }
        Ok(Self { regions, places: places.into_iter().collect() })
    }

    /// Each array's name and length in bytes, by name.
    pub fn sizes(&self) -> Vec<(&str, usize)> {
        let mut sizes: Vec<_> = self.places.iter().map(|(name, it)| (&**name, it.len)).collect();
        sizes.sort_unstable();
        sizes
    }

    /// How many arrays there are, and in how many regions.
    pub fn counts(&self) -> (usize, usize) {
        (self.places.len(), self.regions.len())
    }

    /// Pairs each entry with the peer's array of its name and length. `base` gives a run's offset
    /// in its buffer.
    pub fn lists(
        &self,
        entries: &[Entry<impl AsRef<str>>],
        base: impl Fn(usize) -> usize,
    ) -> Result<Vec<List<'_>>> {
        let pairs = entries.iter().map(|Entry { name, run, piece }| {
            Ok((*run, *piece, self.place_of(name.as_ref(), piece.len)?))
        });
        let mut pairs = pairs.collect::<Result<Vec<_>>>()?;
        pairs.sort_by_key(|(run, _, place)| (*run, place.region));
        let lists = pairs.chunk_by(|a, b| (a.0, a.2.region) == (b.0, b.2.region)).map(|pairs| {
            let (run, region) = (pairs[0].0, &self.regions[pairs[0].2.region]);
            let base = base(run);
            let pieces = pairs.iter().map(|(_, ours, theirs)| {
                (Piece::new(base + ours.offset, ours.len), Piece::new(theirs.offset, theirs.len))
            });
            let (ours, theirs) = pieces.unzip();
            List { run, ours, region, theirs }
        });
        Ok(lists.collect())
    }

    fn place_of(&self, name: &str, ours: usize) -> Result<Place> {
        let missing = || invalid(format!("the peer has no array named `{name}`"));
        let place = *self.places.get(name).ok_or_else(missing)?;
        let theirs = place.len;
        if theirs != ours {
            return Err(invalid(format!(
                "`{name}` has {ours} bytes here and {theirs} at the peer"
            )));
        }
        Ok(place)
    }
}

#[cfg(test)]
mod wire_format {
    use super::*;

    #[test]
    fn manifests() {
        let key = "SwGsAmEgc2VjcmV0IG9mIDE2IEJa3avj";
        let places = vec![("bias".into(), Place { region: 0, offset: 4096, len: 8 })];
        let manifest = Manifest { keys: vec![key.parse().unwrap()], places };
        let record = [&b"fl-many1\x01\x20"[..], key.as_bytes(), b"\x01\x04bias\0\x80\x20\x08"];
        ferrolane_recorded::pin(&(*MAGIC, manifest), &record);
        assert!(Manifest::read(&record.concat()).is_ok());
        assert!(
            Manifest::read(b"fl-many2").is_err_and(|it| it.to_string().contains("later format"))
        );
    }
}
