//! Gives a case and each of its peers a network namespace of their own, all on one closed network.

use std::{
    env, fs,
    io::Write,
    net::Ipv4Addr,
    process::{self, Child, Command, Stdio},
};

use nix::sched::{CloneFlags, unshare};

use crate::{Case, Outcome, Stop, fail, options, skip};

/// What each process of a case [between hosts](Case::between_hosts) calls its network interface.
pub const INTERFACE: &str = "net0";
/// The further interface of a case [with two links](Case::with_two_links).
pub const SECOND_INTERFACE: &str = "net1";
/// It holds the number of links.
const WANTED: &str = "FERROLANE_TEST_HOSTS";

impl Case {
    /// Runs it and each of its peer processes in a network namespace of their own, where only
    /// [`INTERFACE`] joins them. It is skipped where namespaces cannot be made.
    pub fn between_hosts(&mut self) -> &mut Self {
        self.env(WANTED, "1").set("net_devices", INTERFACE)
    }

    /// Like [`Self::between_hosts`], with a second network on [`SECOND_INTERFACE`].
    pub fn with_two_links(&mut self) -> &mut Self {
        self.env(WANTED, "2").set("net_devices", "net*")
    }
}

/// Moves this process if its case asks for that. It must have no second thread yet.
pub(crate) fn enter() -> Outcome {
    let Ok(links) = env::var(WANTED) else { return Ok(()) };
    let (pid, mut plug_in, mut set_up) = (process::id(), String::new(), String::new());
    for (name, network) in
        [(INTERFACE, 10), (SECOND_INTERFACE, 11)].into_iter().take(links.parse()?)
    {
        let address = Ipv4Addr::from_bits(network << 24 | pid);
        plug_in += &format!(
            "link add link hub{network} name {name} netns {pid} type macvlan mode bridge\n"
        );
        set_up += &format!("address add {address}/8 dev {name}\nlink set dev {name} up\n");
    }
    if env::var_os(options::PEER).is_some() {
        // It stays behind in the case's namespace, which has the hub.
        let at_the_hub = ip()?;
        unshare(CloneFlags::CLONE_NEWNET)?;
        run(at_the_hub, &plug_in)?;
    } else if let Err(Stop::Failed(why)) = make_network(&plug_in) {
        return skip(format!("no network namespace can be made: {why}"));
    }
    run(ip()?, &(set_up + "link set dev lo up\n"))
}

fn make_network(plug_in: &str) -> Outcome {
    let (user, group) = (nix::unistd::geteuid(), nix::unistd::getegid());
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
    let hubs = [10, 11].map(|n| {
        format!("link add name hub{n} type veth peer name rim{n}\nlink set dev rim{n} up\nlink set dev hub{n} up\n")
    });
    run(ip()?, &(hubs.concat() + plug_in))
}

fn ip() -> Outcome<Child> {
    let child = Command::new("ip")
        .args(["-batch", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    child.or_else(|error| fail(format!("`ip` cannot be run: {error}")))
}

fn run(mut ip: Child, commands: &str) -> Outcome {
    ip.stdin.take().expect("it is a pipe").write_all(commands.as_bytes())?;
    let output = ip.wait_with_output()?;
    if output.status.success() {
        Ok(())
    } else {
        fail(String::from_utf8_lossy(&output.stderr).trim())
    }
}
