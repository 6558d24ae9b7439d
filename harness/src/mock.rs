//! Transports whose capabilities, costs, verdicts and refusals a case sets.

mod plain;
mod wrappers;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use ferrolane_uct::{
    Caps, Environment, Md, Memory, Query, Refusal, Result, Setting, Transfer, Transport,
};
use wrappers::MockMd;

use crate::Faulty;

type Verdict = Result<(), Refusal>;
type Rule<T> = Option<Arc<T>>;

/// A transport that changes what another one says of itself, and leaves the work to it.
///
/// Clones share their count of transfers, so keep one to see what the library did with it.
#[derive(Clone)]
#[expect(clippy::type_complexity, reason = "each rule is spelled out once")]
pub struct Mock {
    name: String,
    inner: Arc<dyn Transport>,
    /// `None` for those of `inner`.
    aliases: Option<&'static [&'static str]>,
    caps: Vec<Arc<dyn Fn(&mut Caps) + Send + Sync>>,
    open: Verdict,
    reach: Rule<dyn Fn(&Query<'_>) -> Verdict + Send + Sync>,
    import: Rule<dyn Fn(&Memory) -> Verdict + Send + Sync>,
    post: Rule<dyn Fn(&Transfer<'_>) -> Result<()> + Send + Sync>,
    before_send: Rule<dyn Fn(&mut [u8]) + Send + Sync>,
    after_send: Rule<dyn Fn(&[u8]) + Send + Sync>,
    faulty: Option<Faulty>,
    transfers: Arc<AtomicU64>,
}

impl Mock {
    /// A transport that accesses and lends host memory within its process. It has no links until
    /// [`Self::caps`] adds some, and a transfer that touches device memory fails.
    pub fn new(name: &str) -> Self {
        Self::over(name, Arc::new(plain::Plain))
    }

    /// `inner` under this name, without its aliases.
    pub fn over(name: &str, inner: Arc<dyn Transport>) -> Self {
        Self {
            name: name.to_owned(),
            inner,
            aliases: Some(&[]),
            caps: Vec::new(),
            open: Ok(()),
            reach: None,
            import: None,
            post: None,
            before_send: None,
            after_send: None,
            faulty: None,
            transfers: Arc::default(),
        }
    }

    /// `inner` under all its own names, with these faults.
    pub(crate) fn with_faults(inner: Arc<dyn Transport>, faulty: Faulty) -> Self {
        Self { aliases: None, faulty: Some(faulty), ..Self::over(inner.name(), inner.clone()) }
    }

    /// Sets its other names.
    #[must_use]
    pub fn with_aliases(self, aliases: &'static [&'static str]) -> Self {
        Self { aliases: Some(aliases), ..self }
    }

    /// Changes its capabilities and costs.
    #[must_use]
    pub fn caps(mut self, change: impl Fn(&mut Caps) + Send + Sync + 'static) -> Self {
        self.caps.push(Arc::new(change));
        self
    }

    /// Makes it refuse to open.
    #[must_use]
    pub fn unavailable(self, refusal: Refusal) -> Self {
        Self { open: Err(refusal), ..self }
    }

    /// Replaces its verdicts on reachability.
    #[must_use]
    pub fn reach(self, rule: impl Fn(&Query<'_>) -> Verdict + Send + Sync + 'static) -> Self {
        Self { reach: Some(Arc::new(rule)), ..self }
    }

    /// Lets `rule` refuse an import, having seen what it would give.
    #[must_use]
    pub fn on_import(self, rule: impl Fn(&Memory) -> Verdict + Send + Sync + 'static) -> Self {
        Self { import: Some(Arc::new(rule)), ..self }
    }

    /// Lets `rule` fail a put or a get before it starts, with a refusal or any other error.
    #[must_use]
    pub fn on_post(
        self,
        rule: impl Fn(&Transfer<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { post: Some(Arc::new(rule)), ..self }
    }

    /// Lets `rule` change a message's header at each attempt to send it.
    #[must_use]
    pub fn before_send(self, rule: impl Fn(&mut [u8]) + Send + Sync + 'static) -> Self {
        Self { before_send: Some(Arc::new(rule)), ..self }
    }

    /// Shows `rule` the header of each message that a channel has taken.
    #[must_use]
    pub fn after_send(self, rule: impl Fn(&[u8]) + Send + Sync + 'static) -> Self {
        Self { after_send: Some(Arc::new(rule)), ..self }
    }

    /// The puts and gets that it was asked for, refused ones included.
    pub fn transfers(&self) -> u64 {
        self.transfers.load(Relaxed)
    }
}

// SAFETY: it is a test double. A case that changes its capabilities keeps them true of the memory
// that it uses.
unsafe impl Transport for Mock {
    fn name(&self) -> &str {
        &self.name
    }

    fn aliases(&self) -> &[&str] {
        self.aliases.unwrap_or_else(|| self.inner.aliases())
    }

    fn settings(&self) -> &[Setting] {
        self.inner.settings()
    }

    fn open(&self, environment: &Environment) -> Result<Arc<dyn Md>, Refusal> {
        self.open.clone()?;
        let inner = self.inner.open(environment)?;
        let mut caps = inner.caps().clone();
        self.caps.iter().for_each(|change| change(&mut caps));
        Ok(Arc::new(MockMd { mock: Arc::new(self.clone()), inner, caps }))
    }
}
