//! The kernels of `kernels/reduce.cu`, whose structs and constants these mirror.

use std::ffi::CStr;

use ferrolane::Result;
use ferrolane_cuda::{Context, Kernel, Module, Stream};

use crate::{
    DataType, ReduceOp, board::MAX_RANKS, collective::Task, error::OnGpu, reduction::Reduction,
};

const PTX: &str = concat!(include_str!("../../kernels/reduce.ptx"), "\0");
const THREADS: u32 = 256;
const BYTES_PER_BLOCK: usize = THREADS as usize * 16 * 4;

/// The first four take integers of 1, 2, 4 and 8 bytes.
const NAMES: [&CStr; 9] = [
    c"reduce_8",
    c"reduce_16",
    c"reduce_32",
    c"reduce_64",
    c"reduce_f16",
    c"reduce_bf16",
    c"reduce_f32",
    c"reduce_f64",
    c"average_integers",
];

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct KernelTask {
    from: usize,
    to: usize,
    len: usize,
    sources: [u32; 2],
    targets: [u32; 2],
}

/// The addresses that one launch uses, and its tasks.
#[derive(Default)]
#[repr(C)]
pub(super) struct Job {
    pub inputs: [usize; MAX_RANKS],
    /// One that is 0 is left out.
    pub outputs: [usize; MAX_RANKS],
    tasks: [KernelTask; MAX_RANKS],
    /// Unless this is 0, `inputs[0]` is the input of `rank`, and each other rank's is in its slot.
    pub slots: usize,
    pub slot_len: usize,
    /// Unless this is 0, it is the address of 32 bits. Unless those are 0, nothing is done.
    pub cancelled: usize,
    pub rank: u32,
    blocks_per_task: u32,
    op: u32,
    is_signed: u32,
    element_size: u32,
}

pub(super) struct Reductions(Vec<Kernel<Job>>);

impl Reductions {
    pub(super) fn load(context: &Context) -> Result<Self> {
        let ptx = CStr::from_bytes_with_nul(PTX.as_bytes()).expect("PTX is text");
        let module = Module::load(context, ptx).on_gpu()?;
        NAMES.iter().map(|name| module.kernel(name).on_gpu()).collect::<Result<_>>().map(Self)
    }

    /// # Safety
    /// `stream` is of the kernels' context, and the tasks' ranges stay valid until it has passed
    /// this.
    pub(super) unsafe fn launch(
        &self,
        stream: &Stream,
        mut job: Job,
        reduction: Option<Reduction>,
        tasks: &[Task],
    ) -> Result<()> {
        // SAFETY: the caller vouches for all of them.
        let launch = |some| unsafe { self.launch_once(stream, &mut job, reduction, some) };
        tasks.chunks(MAX_RANKS).try_for_each(launch)
    }

    unsafe fn launch_once(
        &self,
        stream: &Stream,
        job: &mut Job,
        reduction: Option<Reduction>,
        tasks: &[Task],
    ) -> Result<()> {
        let (mut count, mut longest) = (0, 0);
        let mut bits =
            job.inputs.iter().chain(&job.outputs).fold(0, |bits, address| bits | address);
        for Task { sources, from, targets, to, len } in
            tasks.iter().filter(|it| it.len > 0).cloned()
        {
            let [sources, targets] = [sources, targets].map(|it| [it.start as u32, it.end as u32]);
            job.tasks[count] = KernelTask { from, to, len, sources, targets };
            (count, longest, bits) = (count + 1, longest.max(len), bits | from | to | len);
        }
        if count == 0 {
            return Ok(());
        }
        let data_type = reduction.map(|it| it.data_type);
        job.op = reduction.map_or(ReduceOp::Sum, |it| it.op) as u32;
        let kernel = match data_type {
            Some(DataType::F16) => 4,
            Some(DataType::Bf16) => 5,
            Some(DataType::F32) => 6,
            Some(DataType::F64) => 7,
            Some(_) if job.op == ReduceOp::Average as u32 => 8,
            Some(integer) => integer.size().ilog2(),
            // A copy is a sum of one source, in the widest integers that are aligned.
            None => bits.trailing_zeros().min(3),
        };
        job.element_size = data_type.map_or(1, DataType::size) as u32;
        job.is_signed =
            matches!(data_type, Some(DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64))
                .into();
        job.blocks_per_task = longest.div_ceil(BYTES_PER_BLOCK) as u32;
        let blocks = job.blocks_per_task * count as u32;
        // SAFETY: `job` is the kernels' parameter, and the caller vouches for the rest.
        unsafe { self.0[kernel as usize].launch(stream, blocks, THREADS, job) }.on_gpu()
    }
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    use super::*;

    #[test]
    fn the_ptx_is_of_this_source_and_takes_this_job() {
        let source = Sha256::digest(include_bytes!("../../kernels/reduce.cu"));
        let stamp = format!("// SHA-256 of reduce.cu: {source:x}\n");
        assert!(PTX.starts_with(&stamp), "run transports/cuda/kernels/build_ptx.py");
        for name in NAMES.map(CStr::to_string_lossy) {
            let parameter = format!("{name}_param_0[{}]", size_of::<Job>());
            assert!(PTX.contains(&parameter), "the PTX lacks `{parameter}`");
        }
    }
}
