//! Opens tickets on the background thread.
//!
//! A transfer of thousands of tensors opens as many. Reporting each one alone would take the
//! worker's lock away from the thread that is posting the next, so they go in batches.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;

use super::KeyEvent;
use crate::{
    base::{LeaseId, TransportId},
    memory::BufferRef,
    select::Verdict,
    sys::{Background, EventSender},
    uct::Device,
};

/// A job of the background thread must stay short, or the driver would be taken to be blocked.
const MAX_BATCH: usize = 32;

pub(crate) struct Finished {
    pub lease: LeaseId,
    pub by: (TransportId, Option<Device>),
    pub result: Verdict<BufferRef>,
}

type Job = Box<dyn FnOnce() -> Finished + Send>;

#[derive(Clone)]
pub(super) struct ImportQueue {
    jobs: Arc<Mutex<VecDeque<Job>>>,
    background: Background,
    events: EventSender<KeyEvent>,
}

impl ImportQueue {
    pub(super) fn new(background: &Background, events: EventSender<KeyEvent>) -> Self {
        Self { jobs: Arc::default(), background: background.clone(), events }
    }

    pub(super) fn push(&self, job: impl FnOnce() -> Finished + Send + 'static) {
        let mut jobs = self.jobs.lock();
        jobs.push_back(Box::new(job));
        if jobs.len() == 1 {
            let this = self.clone();
            self.background.run(move || this.start_batches());
        }
    }

    fn start_batches(self) {
        let mut jobs = std::mem::take(&mut *self.jobs.lock());
        let Self { background, events, .. } = self;
        // Queuing them twice lets an earlier import of memory that has since been freed be closed first.
        background.run(move || {
            while !jobs.is_empty() {
                let batch = Vec::from_iter(jobs.drain(..jobs.len().min(MAX_BATCH)));
                events.send_after(move || {
                    KeyEvent::Imported(batch.into_iter().map(|job| job()).collect())
                });
            }
        });
    }
}
