//! What somebody between two peers can see and change. A relay on loopback stands for the network.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use ferrolane::{Access, Context, ContextBuilder, Endpoint, ErrorKind, MemoryType, Reason, Worker};
use ferrolane_harness::{Mock, Outcome, Suite, assert_error, cases};

use super::elsewhere;
use crate::support::{Finish, assert_rejected, builtin};

const WORDS: &[u8] = b"weights of the model";
/// Where a greeting says whether its sender wants encryption.
const WISH: usize = 26;

pub(super) fn add(suite: &mut Suite) {
    cases!(
        suite,
        [
            it_is_used_between_hosts_if_either_side_wants_it,
            nobody_in_between_turns_it_off,
            within_a_host_only_always_encrypts,
            always_refuses_a_plain_network_transport,
        ]
    );
}

/// Forwards connections to `to`, and records their bytes. `alter` gets the first read each way.
fn relay(to: &str, alter: fn(&mut [u8])) -> Outcome<(String, Arc<Mutex<Vec<u8>>>)> {
    let (listener, seen) = (TcpListener::bind("127.0.0.1:0")?, Arc::<Mutex<Vec<u8>>>::default());
    let (address, to, record) = (listener.local_addr()?.to_string(), to.to_owned(), seen.clone());
    let forward = move |from: &TcpStream, to: &TcpStream| {
        let (mut from, mut to, record) =
            (from.try_clone().unwrap(), to.try_clone().unwrap(), record.clone());
        thread::spawn(move || {
            let (mut bytes, mut alter) = (vec![0; 1 << 16], Some(alter));
            while let Ok(len @ 1..) = from.read(&mut bytes) {
                alter.take().inspect(|alter| alter(&mut bytes[..len]));
                record.lock().unwrap().extend(&bytes[..len]);
                let _ = to.write_all(&bytes[..len]);
            }
            let _ = to.shutdown(Shutdown::Write);
        });
    };
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&to) else { return };
            forward(&near, &far);
            forward(&far, &near);
        }
    });
    Ok((address, seen))
}

fn worker(builder: ContextBuilder, encrypt: &str) -> Outcome<Worker> {
    Ok(builder.set("token", "secret").set("encrypt", encrypt).build()?.worker()?)
}

/// Whether `explain` calls the paths encrypted. They must agree.
fn says_encrypted(endpoint: &Endpoint) -> Outcome<bool> {
    let paths = endpoint.explain(MemoryType::Host, MemoryType::Host)?.paths;
    assert!(paths.iter().all(|path| path.encrypted == paths[0].encrypted));
    Ok(paths[0].encrypted)
}

fn it_is_used_between_hosts_if_either_side_wants_it() -> Outcome {
    for (ours, theirs) in
        [("auto", "auto"), ("never", "auto"), ("auto", "never"), ("never", "never")]
    {
        let (client, server) = (worker(elsewhere()?, ours)?, worker(elsewhere()?, theirs)?);
        let listener = server.listen("127.0.0.1:0")?;
        let (address, seen) = relay(listener.address(), |_| ())?;
        let (endpoint, data) = (client.dial(&address)?, WORDS.repeat(5000));
        let memory = server.context().adopt(vec![0; data.len()]);
        let region = server.expose(&memory, Access::ReadWrite)?;
        let remote = endpoint.import(&region.key())?;
        endpoint.put(&client.context().adopt(data.clone()), &remote).finish()?;
        assert!(memory.to_vec()? == data);

        let is_plain = (ours, theirs) == ("never", "never");
        assert_eq!(says_encrypted(&endpoint)?, !is_plain);
        // The secret is the last field of a key, before its checksum. It crosses the control socket.
        let (key, seen) = (region.key().to_bytes(), seen.lock().unwrap());
        assert!(seen.len() > data.len());
        for secret in [WORDS, &key[key.len() - 20..key.len() - 4]] {
            assert_eq!(
                seen.windows(secret.len()).any(|it| it == secret),
                is_plain,
                "{ours}, {theirs}"
            );
        }
    }
    Ok(())
}

fn nobody_in_between_turns_it_off() -> Outcome {
    let (client, server) = (worker(elsewhere()?, "auto")?, worker(elsewhere()?, "auto")?);
    let listener = server.listen("127.0.0.1:0")?;
    let (address, _) = relay(listener.address(), |greeting| greeting[WISH] = 0)?;
    assert_error(client.dial(&address), ErrorKind::PermissionDenied, &[]);
    assert_eq!(server.counters().connections, 0);
    Ok(())
}

fn within_a_host_only_always_encrypts() -> Outcome {
    for (ours, theirs) in [("auto", "auto"), ("always", "never"), ("never", "always")] {
        let start = |encrypt| worker(Context::builder().set("tls", "tcp"), encrypt);
        let (client, server) = (start(ours)?, start(theirs)?);
        let endpoint = client.connect(&server.address())?;
        assert_eq!(says_encrypted(&endpoint)?, ours != "auto");
        super::assert_delivers((client.context(), &endpoint), (server.context(), &server))?;
    }
    let (client, server) =
        (worker(Context::builder(), "always")?, worker(Context::builder(), "always")?);
    assert!(!says_encrypted(&client.connect(&server.address())?)?, "shared memory is no network");
    Ok(())
}

fn always_refuses_a_plain_network_transport() -> Outcome {
    let with_plain = || -> Outcome<_> {
        let plain = Mock::over("plain", builtin("tcp"))
            .caps(|caps| caps.messages.iter_mut().for_each(|it| it.has_lanes = false));
        Ok(elsewhere()?.transport(plain))
    };
    let server = worker(with_plain()?, "always")?;
    let listener = server.listen("127.0.0.1:0")?;
    let endpoint = worker(with_plain()?, "auto")?.dial(listener.address())?;
    let explanation = endpoint.explain(MemoryType::Host, MemoryType::Host)?;
    assert_rejected(&explanation.rejected, "plain", Reason::Unencrypted);
    let alone = worker(with_plain()?.set("tls", "plain"), "auto")?;
    assert_error(alone.dial(listener.address()), ErrorKind::NoPath, &["FERROLANE_ENCRYPT=always"]);
    Ok(())
}
