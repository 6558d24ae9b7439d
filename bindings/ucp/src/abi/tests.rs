//! Has the C compiler compare our declarations with UCX's installed headers.

use std::{
    env,
    io::Write,
    process::{Command, Stdio},
};

use super::{CONSTANTS, STRUCTURES};

pub(super) struct Structure {
    pub name: &'static str,
    pub size: usize,
    /// Each one's name, offset and size.
    pub members: &'static [(&'static str, usize, usize)],
}

/// We leave out their last members, which we never use, and no array or other structure holds them.
const SHORTENED: [&str; 5] = [
    "ucp_params_t",
    "ucp_worker_params_t",
    "ucp_ep_params_t",
    "ucp_mem_map_params_t",
    "ucp_request_param_t",
];

#[test]
#[ignore = "needs UCX's headers in UCX_INCLUDE, as `.ci/parts/ucp` arranges"]
fn the_declarations_match_the_headers() {
    let mut facts = vec!["sizeof(ucs_status_t) == 1".to_owned()];
    facts.extend(CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")));
    for Structure { name, size, members } in STRUCTURES {
        let relation = if SHORTENED.contains(name) { ">" } else { "==" };
        facts.push(format!("sizeof({name}) {relation} {size}"));
        for (member, offset, size) in *members {
            facts.push(format!("offsetof({name}, {member}) == {offset}"));
            facts.push(format!("sizeof((({name} *)0)->{member}) == {size}"));
        }
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-include", "ucp/api/ucp.h", "-x", "c", "-", "-I"])
        .arg(env::var_os("UCX_INCLUDE").expect("UCX_INCLUDE is not set"))
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let mut source = compiler.stdin.take().unwrap();
    for fact in facts {
        writeln!(source, "_Static_assert({fact}, \"{fact}\");").unwrap();
    }
    drop(source);
    assert!(compiler.wait().unwrap().success());
}
