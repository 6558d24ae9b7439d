//! The tcp transport, with a look at each header that it is to send.

use std::sync::{Arc, Mutex};

use ferrolane::{Context, Result};
use ferrolane_harness::Mock;

use crate::support::builtin;

type Rule = Box<dyn Fn(&mut [u8]) + Send>;

#[derive(Default)]
struct State {
    rule: Option<Rule>,
    sent: Vec<Vec<u8>>,
}

/// Clones share their rule and their record.
#[derive(Clone, Default)]
pub(super) struct Tap(Arc<Mutex<State>>);

impl Tap {
    /// A context that has no other transport.
    pub(super) fn context(&self) -> Result<Context> {
        let (before, after) = (self.0.clone(), self.0.clone());
        let tapped = Mock::over("tcp", builtin("tcp"))
            .before_send(move |header| {
                before.lock().unwrap().rule.iter().for_each(|rule| rule(header));
            })
            .after_send(move |header| {
                let mut state = after.lock().unwrap();
                state.rule = None;
                state.sent.push(header.to_vec());
            });
        Context::builder().without_builtin_transports().transport(tapped).build()
    }

    /// Lets `rule` change the next header.
    pub(super) fn alter_next(&self, rule: impl Fn(&mut [u8]) + Send + 'static) {
        self.0.lock().unwrap().rule = Some(Box::new(rule));
    }

    /// The headers that have been sent since the last call.
    pub(super) fn take_sent(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.0.lock().unwrap().sent)
    }
}
