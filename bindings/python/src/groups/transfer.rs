//! Sends and receives between two ranks.

use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;

use super::{Group, calls::blocking};
use crate::{
    buffer::Memory,
    error::{Error, Result},
    interpreter::Detached,
    stream::{Order, Stream},
};

pub(super) fn seconds(time: f64) -> Result<Duration> {
    if time >= 0.0 {
        Ok(Duration::try_from_secs_f64(time).unwrap_or(Duration::MAX))
    } else {
        Err(Error::invalid(format!("a time-out cannot be {time} seconds")))
    }
}

/// A send or a receive that has been started. It goes on if it is dropped.
#[pyclass(frozen, module = "ferrolane.groups")]
pub(crate) struct Transfer {
    transfer: Detached<Mutex<ferrolane_groups::Transfer>>,
    /// That of its array, if it is on a GPU.
    address: Option<usize>,
}

impl Transfer {
    fn start(
        py: Python<'_>,
        (memory, stream): (&Memory, Option<Stream>),
        start: impl FnOnce(ferrolane_groups::Order) -> ferrolane::Result<ferrolane_groups::Transfer>
        + Send,
    ) -> Result<Self> {
        let order = &memory.order(py, stream)?;
        let transfer = py.detach(|| match order {
            Order::Now => start(order.into()),
            Order::After(it) | Order::On(it) => it.enter().and_then(|_entered| start(order.into())),
        })?;
        let address = memory.producer.map(|_| memory.address());
        Ok(Self { transfer: Mutex::new(transfer).into(), address })
    }
}

#[pymethods]
impl Transfer {
    /// Waits until it has ended, and returns the rank at the other end and the message's bytes.
    /// After a `TimeoutError` for this `timeout`, it goes on.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<(usize, usize)> {
        let timeout = timeout.map_or(Ok(Duration::MAX), seconds)?;
        blocking(py, || self.transfer.lock().wait_timeout(timeout)).map(|it| (it.rank, it.len))
    }

    /// Makes the stream's later work wait until it has ended. If it fails after this has returned,
    /// the stream goes on and the group is broken.
    fn wait_on(&self, py: Python<'_>, stream: Stream) -> Result<()> {
        let place = stream.place(self.address)?;
        blocking(py, || place.enter().and_then(|_entered| self.transfer.lock().wait_on(place.0)))
    }

    /// Whether it has ended, with a result or an error.
    fn done(&self, py: Python<'_>) -> bool {
        py.detach(|| self.transfer.try_lock().is_some_and(|mut transfer| transfer.test().is_some()))
    }
}

#[pymethods]
impl Group {
    /// Starts a send to one rank. It may not end until that rank has started its receive.
    #[pyo3(signature = (array, rank, tag = 0, *, stream = None))]
    fn send(
        &self,
        array: &Bound<'_, PyAny>,
        rank: usize,
        tag: u32,
        stream: Option<Stream>,
    ) -> Result<Transfer> {
        let (py, data) = (array.py(), Memory::of(&self.0.context, array)?);
        let send = |order| self.0.group.send(data.slice(), rank, tag, order);
        Transfer::start(py, (&data, stream), send)
    }

    /// Starts a receive from one rank, or with `None` from any.
    #[pyo3(signature = (array, rank = None, tag = 0, *, stream = None))]
    fn recv(
        &self,
        array: &Bound<'_, PyAny>,
        rank: Option<usize>,
        tag: u32,
        stream: Option<Stream>,
    ) -> Result<Transfer> {
        let (py, buffer) = (array.py(), Memory::target(&self.0.context, array)?);
        let receive = |order| self.0.group.recv(buffer.slice(), rank, tag, order);
        Transfer::start(py, (&buffer, stream), receive)
    }
}
