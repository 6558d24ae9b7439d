//! Processes on the simulator, and short forms of the calls that most tests make.

use std::{
    env,
    io::{BufRead, BufReader, Read, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::{Child, Command, Stdio},
    ptr, thread,
    time::Duration,
};

pub(crate) use cudarc::driver::sys::{cudaError_enum::*, *};

pub(crate) const MIB: usize = 1 << 20;
const ROLE: &str = "SIM_CUDA_TEST_ROLE";

/// Makes a driver call and gives its status.
macro_rules! status {
    ($call:expr) => {
        // SAFETY: every test passes live host pointers, and the simulator checks all else.
        unsafe { $call }
    };
}

/// Makes a driver call that must succeed.
macro_rules! ok {
    ($call:expr) => {
        assert_eq!(status!($call), CUDA_SUCCESS, "{}", stringify!($call))
    };
}

/// Makes a driver call that must succeed, and gives what it wrote through `$out`.
macro_rules! get {
    ($out:ident => $call:expr) => {
        written(|$out| ok!($call))
    };
}

pub(crate) fn written<T>(call: impl FnOnce(*mut T)) -> T {
    let mut value = MaybeUninit::zeroed();
    call(value.as_mut_ptr());
    // SAFETY: the driver has written one of its plain C types there.
    unsafe { value.assume_init() }
}

pub(crate) fn role() -> String {
    env::var(ROLE).unwrap_or_default()
}

/// The running test again, on two simulated GPUs, behind the words of `wrapper`.
pub(crate) fn rerun(role: &str, wrapper: &[&str]) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(ROLE, role);
    ferrolane_sim_cuda::apply(&mut command, 2);
    command
}

/// Runs `body` in a process of its own, with these settings.
pub(crate) fn simulated(settings: &[(&str, &str)], body: impl FnOnce()) {
    if !role().is_empty() {
        return body();
    }
    let output = rerun("main", &[]).envs(settings.iter().copied()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"));
}

/// A process in the role "peer", whose standard input is the other end of `socket`.
pub(crate) struct Peer {
    pub(crate) socket: UnixStream,
    child: Child,
}

impl Peer {
    pub(crate) fn start(wrapper: &[&str]) -> Self {
        let (socket, theirs) = UnixStream::pair().unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let mut command = rerun("peer", wrapper);
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn().unwrap();
        Self { socket, child }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

/// In a peer, the socket to the process that started it.
pub(crate) fn parent() -> UnixStream {
    std::io::stdin().as_fd().try_clone_to_owned().unwrap().into()
}

pub(crate) fn send_handle(mut socket: &UnixStream, address: u64) {
    let handle: CUipcMemHandle = get!(out => cuIpcGetMemHandle(out, address));
    socket.write_all(&handle.reserved.map(|byte| byte.to_ne_bytes()[0])).unwrap();
}

pub(crate) fn receive_handle(mut socket: &UnixStream) -> CUipcMemHandle {
    let mut bytes = [0; 64];
    socket.read_exact(&mut bytes).unwrap();
    CUipcMemHandle { reserved: bytes.map(|byte| byte as _) }
}

pub(crate) fn signal(mut socket: &UnixStream) {
    socket.write_all(b"\n").unwrap();
}

/// Returns at the other side's signal, or at its end.
pub(crate) fn wait(socket: &UnixStream) {
    BufReader::with_capacity(1, socket).read_line(&mut String::new()).unwrap();
}

/// Makes a GPU's primary context current.
pub(crate) fn enter(device: i32) -> CUcontext {
    ok!(cuInit(0));
    let context = get!(out => cuDevicePrimaryCtxRetain(out, device));
    ok!(cuCtxSetCurrent(context));
    context
}

pub(crate) fn allocate(size: usize) -> u64 {
    get!(out => cuMemAlloc_v2(out, size))
}

pub(crate) fn upload(address: u64, bytes: &[u8]) {
    ok!(cuMemcpyHtoD_v2(address, bytes.as_ptr().cast(), bytes.len()));
}

pub(crate) fn download(address: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0_u8; size];
    ok!(cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), address, size));
    bytes
}

pub(crate) fn pattern(size: usize) -> Vec<u8> {
    (0..size).map(|i| (i % 251) as u8).collect()
}

pub(crate) fn free_memory() -> usize {
    get!(out => cuMemGetInfo_v2(out, ptr::null_mut()))
}

/// Runs a kernel of `probe.cu` on `count` elements of 16 bytes, and gives how it ended.
pub(crate) fn probe(name: &str, blocks: u32, to: u64, from: u64, count: usize) -> CUresult {
    let ptx = format!(".version 8.0\n.target sm_70\n.visible .entry {name}()\0");
    let module = get!(out => cuModuleLoadData(out, ptx.as_ptr().cast()));
    let name = format!("{name}\0");
    let kernel = get!(out => cuModuleGetFunction(out, module, name.as_ptr().cast()));
    let mut parameter = [to, from, count as u64];
    let mut list = [parameter.as_mut_ptr().cast()];
    let (stream, extra) = (ptr::null_mut(), ptr::null_mut());
    ok!(cuLaunchKernel(kernel, blocks, 1, 1, 256, 1, 1, 0, stream, list.as_mut_ptr(), extra));
    status!(cuCtxSynchronize())
}
