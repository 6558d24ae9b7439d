//! The workers' metrics in Prometheus's text format.

use std::{collections::BTreeSet, fmt::Display};

use crate::{Error, ErrorKind, LinkCount, Metrics, Result};

/// The labels that the samples have by themselves.
const OWN_LABELS: [&str; 5] = ["worker", "transport", "protocol", "operation", "le"];

pub(super) fn check_names(labels: &[(&str, &str)]) -> Result<()> {
    let mut seen = BTreeSet::new();
    for &(name, _) in labels {
        let is_word = name.starts_with(|first: char| !first.is_ascii_digit())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
        let why = if !is_word || name.starts_with("__") {
            "must be of ASCII letters, digits and `_`, and start with no digit and no `__`"
        } else if OWN_LABELS.contains(&name) {
            "is one that the metrics have already"
        } else if !seen.insert(name) {
            "is given twice"
        } else {
            continue;
        };
        let message = format!("the label's name {name:?} {why}");
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    Ok(())
}

/// Writes the samples of one family for one worker.
struct Samples<'a> {
    text: &'a mut String,
    family: &'a str,
    labels: Vec<(&'a str, &'a str)>,
}

impl Samples<'_> {
    fn add(&mut self, labels: &[(&str, &str)], value: impl Display) {
        self.add_part("", labels, value);
    }

    fn add_part(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        let labels = self.labels.iter().chain(labels).map(|(name, text)| {
            let text = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            format!("{name}=\"{text}\"")
        });
        let (family, labels) = (self.family, Vec::from_iter(labels).join(","));
        *self.text += &format!("ferrolane_{family}{suffix}{{{labels}}} {value}\n");
    }
}

pub(super) fn render(workers: &[Metrics], labels: &[(&str, &str)]) -> String {
    let mut text = String::new();
    let mut family =
        |family: &str, kind: &str, help: &str, write: fn(&Metrics, &mut Samples<'_>)| {
            text +=
                &format!("# HELP ferrolane_{family} {help}\n# TYPE ferrolane_{family} {kind}\n");
            for metrics in workers {
                let worker = metrics.worker.to_string();
                let labels = [labels, &[("worker", &worker)]].concat();
                write(metrics, &mut Samples { text: &mut text, family, labels });
            }
        };
    family("connections", "gauge", "Open connections.", |it, out| out.add(&[], it.connections));
    let help = "Connections dropped for a failed handshake or a malformed frame.";
    family("dropped_connections_total", "counter", help, |it, out| {
        out.add(&[], it.dropped_connections)
    });
    let help = "Operations that have not ended.";
    family("pending_operations", "gauge", help, |it, out| out.add(&[], it.pending));
    family("oldest_pending_seconds", "gauge", "The age of the oldest of them.", |it, out| {
        out.add(&[], it.oldest_pending.as_secs_f64())
    });
    let help = "Puts, gets, atomics and sends that have succeeded.";
    family("operations_total", "counter", help, |it, out| {
        for it in &it.traffic.paths {
            out.add(
                &[("transport", &it.transport), ("protocol", it.protocol.name())],
                it.operations,
            );
        }
    });
    family("bytes_total", "counter", "The bytes of those operations.", |it, out| {
        for it in &it.traffic.paths {
            out.add(&[("transport", &it.transport), ("protocol", it.protocol.name())], it.bytes);
        }
    });
    let help = "Messages that have come, and requests served for peers.";
    family("inbound_operations_total", "counter", help, |it, out| {
        for it in &it.traffic.inbound {
            out.add(&[("operation", &it.operation.to_string())], it.operations);
        }
    });
    family("inbound_bytes_total", "counter", "The bytes of those.", |it, out| {
        for it in &it.traffic.inbound {
            out.add(&[("operation", &it.operation.to_string())], it.bytes);
        }
    });
    let help = "Operations that took a slower path because this transport was refused.";
    family("fallbacks_total", "counter", help, |it, out| {
        for it in &it.traffic.troubles {
            out.add(&[("transport", &it.transport)], it.fallbacks);
        }
    });
    family("errors_total", "counter", "Operations that have failed.", |it, out| {
        for it in &it.traffic.troubles {
            out.add(&[("transport", &it.transport)], it.errors);
        }
    });
    let help = "Copies within a shared GPU that the peer did not claim in time.";
    family("taken_back_total", "counter", help, |it, out| out.add(&[], it.traffic.taken_back));
    let help = "The bytes that a network link has been given.";
    family("link_sent_bytes_total", "counter", help, |it, out| write_links(it, out, |it| it.sent));
    let help = "The bytes that have come over it.";
    family("link_received_bytes_total", "counter", help, |it, out| {
        write_links(it, out, |it| it.received)
    });
    let help = "How often it has failed.";
    family("link_failures_total", "counter", help, |it, out| {
        write_links(it, out, |it| it.failures)
    });
    let help = "The time from an operation's start to its success.";
    family("latency_seconds", "histogram", help, write_latencies);
    text
}

fn write_links(metrics: &Metrics, out: &mut Samples<'_>, value: fn(&LinkCount) -> u64) {
    for it in &metrics.traffic.links {
        out.add(
            &[("interface", &it.link.interface), ("peer", &it.link.peer.to_string())],
            value(it),
        );
    }
}

fn write_latencies(metrics: &Metrics, out: &mut Samples<'_>) {
    for histogram in &metrics.latencies {
        let operation = ("operation", &*histogram.operation.to_string());
        for bucket in &histogram.buckets {
            let bound = (bucket.at_most.as_nanos() as f64 / 1e9).to_string();
            out.add_part("_bucket", &[operation, ("le", &bound)], bucket.count);
        }
        out.add_part("_bucket", &[operation, ("le", "+Inf")], histogram.count);
        out.add_part("_sum", &[operation], histogram.sum.as_secs_f64());
        out.add_part("_count", &[operation], histogram.count);
    }
}
