//! The course of a reduction, a broadcast, a gather or a scatter.
//!
//! There are three algorithms, and the first that is possible is the cheapest:
//!
//! 1. GPU memory of one host is mapped by one rank of each GPU, whose kernel does all the work.
//! 2. Short inputs travel with the vote, and each rank's CPU computes its own output.
//! 3. Anything else goes in [rounds], through workspaces that are mapped or by messages.

mod calls;
mod pattern;
mod rounds;

use ferrolane::{Error, ErrorKind, Result, Slice, Stream};

pub(crate) use self::pattern::{Collective, Kind, Pattern, Task};
use self::rounds::Rounds;
use crate::{
    agreement::{Call, Notes, Vote},
    engine::Engine,
    error::{invalid, malformed},
    gpu::{Direct, GpuLocation, IfMapped},
    host,
    job::Buffers,
    mesh::Stop,
};

/// What the first collectives of a group set up for the later ones.
#[derive(Default)]
pub(crate) struct Collectives {
    /// For host and for GPU memory.
    rounds: [Option<Rounds>; 2],
    direct: Option<IfMapped<Direct>>,
}

/// A collective that this rank can take part in.
struct Prepared<'a> {
    pattern: Pattern,
    buffers: Buffers<'a>,
    on_gpu: Option<bool>,
    location: Option<GpuLocation>,
}

impl Engine {
    fn collective(
        &mut self,
        collective: Collective,
        slices: (Slice<'_>, Slice<'_>),
        stream: Option<Stream>,
    ) -> Result<(), Stop> {
        let call = Call::Collective(collective);
        let Prepared { pattern, buffers, on_gpu, location } =
            match self.prepare_collective(collective, slices, stream) {
                Ok(prepared) => prepared,
                Err(error) => return self.open(Err(error)).map(drop),
            };
        let vote = Vote::default().call(self.mesh.rank, call);
        let vote = vote.memory(self.mesh.rank, on_gpu, location.as_ref());
        match &location {
            Some(location) => self.on_gpu(vote, &pattern, (buffers, location)),
            None if fits_the_vote(&pattern) => self.with_the_vote(vote, &pattern, buffers),
            None => self.open(Ok(vote)).and_then(|_| self.in_rounds(&pattern, buffers, false)),
        }
    }

    fn prepare_collective<'a>(
        &self,
        collective: Collective,
        (input, output): (Slice<'a>, Slice<'a>),
        stream: Option<Stream>,
    ) -> Result<Prepared<'a>> {
        let (rank, pattern) = (self.mesh.rank, Pattern::new(collective, self.mesh.size())?);
        let buffers =
            Buffers::exact((input, pattern.input_len(rank)), (output, pattern.output_len(rank)))?;
        let (Buffers { input, output, .. }, own) = (buffers, pattern.task(rank));
        if input.overlaps(output) && input.address() + own.from != output.address() + own.to {
            return Err(invalid(
                "the input and the output overlap, but not so that this rank's bytes stay in place",
            ));
        }
        let element_size = pattern.reduction().map_or(1, |it| it.data_type.size());
        let on_gpu = buffers.check_memory(element_size, stream)?;
        let location =
            (on_gpu == Some(true)).then(|| GpuLocation::of(buffers, stream, self.gpu.as_ref()));
        Ok(Prepared { pattern, buffers, on_gpu, location: location.transpose()? })
    }

    fn with_the_vote(
        &mut self,
        vote: Vote,
        pattern: &Pattern,
        buffers: Buffers<'_>,
    ) -> Result<(), Stop> {
        let (rank, input) = (self.mesh.rank, buffers.input.to_vec());
        let vote = self.open(input.map(|input| vote.notes(Notes::of(rank, &input))))?;
        let inputs = vote.notes.by_rank(pattern.size);
        if let Some(peer) = (0..pattern.size).find(|&it| inputs[it].len() != pattern.input_len(it))
        {
            return Err(malformed(peer, "an input of the wrong length").into());
        }
        let mut output = vec![0u8; buffers.output.len];
        let tasks = (0..pattern.size).map(|owner| pattern.task(owner));
        for task in tasks.filter(|task| pattern.writes(task, rank)) {
            let sources = inputs[task.sources].iter().map(|it| it.as_ptr() as usize + task.from);
            let (sources, target) =
                (Vec::from_iter(sources), output.as_mut_ptr() as usize + task.to);
            // SAFETY: the inputs and the output have the lengths that the pattern's tasks need.
            unsafe { host::combine(pattern.reduction(), &sources, &[target], task.len) };
        }
        if !output.is_empty() {
            buffers.output.buffer.write(buffers.output.offset, &output)?;
        }
        Ok(())
    }

    fn on_gpu(
        &mut self,
        mut vote: Vote,
        pattern: &Pattern,
        (buffers, location): (Buffers<'_>, &GpuLocation),
    ) -> Result<(), Stop> {
        let mut direct = match self.collectives.direct.take() {
            Some(direct) => direct,
            None => {
                // The first call sets the ranks up, and offers its buffers in a later vote.
                self.open(Ok(std::mem::take(&mut vote)))?;
                self.start_gpu(Some(location))?;
                Direct::set_up(self, buffers.input.buffer)?
            }
        };
        let done = match &mut direct {
            Ok(direct) => direct.run(self, vote, pattern, (buffers, location)),
            Err(_) if fits_the_vote(pattern) && !location.capturing => {
                let ready = location.catch_up(&self.mesh).map_err(Stop::Broken);
                ready.and_then(|()| self.with_the_vote(vote, pattern, buffers)).map(Ok)
            }
            Err(pair) => self.open(Ok(vote)).map(|_| Err(*pair)),
        };
        self.collectives.direct = Some(direct);
        let Err((from, to)) = done? else { return Ok(()) };
        if location.capturing {
            return Err(Stop::Agreed(cannot_capture(from, to)));
        }
        location.catch_up(&self.mesh)?;
        self.in_rounds(pattern, buffers, true)
    }

    fn in_rounds(
        &mut self,
        pattern: &Pattern,
        buffers: Buffers<'_>,
        on_gpu: bool,
    ) -> Result<(), Stop> {
        let mut gpu = self.gpu.as_mut().filter(|_| on_gpu);
        let rounds = match &mut self.collectives.rounds[usize::from(on_gpu)] {
            Some(rounds) => rounds,
            none => none.insert(Rounds::set_up(&self.mesh, &mut self.sharing, gpu.as_deref_mut())?),
        };
        // SAFETY: the buffers were checked against the pattern, and are of the rounds' memory.
        Ok(unsafe { rounds.run(&self.mesh, gpu.as_deref(), pattern, buffers) }?)
    }
}

fn fits_the_vote(pattern: &Pattern) -> bool {
    Notes::have_room((0..pattern.size).map(|rank| pattern.input_len(rank)))
}

pub(crate) fn cannot_capture(from: usize, to: usize) -> Error {
    let message = format!(
        "only direct paths can be captured in a graph, and rank {from} cannot map the memory of \
         rank {to}"
    );
    Error::new(ErrorKind::NoPath, message)
}
