//! A peer process, which takes orders and answers in lines of text.

use std::{
    env,
    error::Error,
    io::{BufRead, BufReader, Lines, Write},
    process::{Child, ChildStdout, Command, Stdio},
    str::FromStr,
};

use crate::{Outcome, route::Route};

pub(crate) struct Peer {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Peer {
    /// Starts a process that serves this dimension, with these further variables.
    pub(crate) fn start(dimension: &str, route: Route, settings: &[(&str, &str)]) -> Outcome<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["--serve", dimension, route.name]).envs(settings.iter().copied());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(child.stdout.take().ok_or("no pipe")?).lines();
        Ok(Self { child, answers })
    }

    pub(crate) fn tell(&mut self, order: &str) -> Outcome {
        Ok(writeln!(self.child.stdin.as_ref().ok_or("no pipe")?, "{order}")?)
    }

    pub(crate) fn hear<T: FromStr<Err: Error + 'static>>(&mut self) -> Outcome<T> {
        Ok(self.answers.next().ok_or("the peer has gone")??.parse()?)
    }

    pub(crate) fn ask<T: FromStr<Err: Error + 'static>>(&mut self, order: &str) -> Outcome<T> {
        self.tell(order)?;
        self.hear()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
