//! The settings of this layer. Transports add their own rows.

use crate::uct::{Setting, SettingKind};

pub(super) const SETTINGS: &[Setting] = &[
    Setting {
        name: "tls",
        kind: SettingKind::Text,
        default: "all",
        help: "The transports to use: `all`, a list of names and aliases, or `^` and a list of \
               those to leave out.",
    },
    Setting {
        name: "plugin_path",
        kind: SettingKind::Text,
        default: "",
        help: "The plugins to load: absolute paths of libraries, or of folders of `*.so` files, \
               with `:` or `,` between them.",
    },
    Setting {
        name: "strict",
        kind: SettingKind::Flag,
        default: "n",
        help: "Makes falling back from a direct path an error instead of a warning.",
    },
    Setting {
        name: "proto",
        kind: SettingKind::Choice(&[
            "auto",
            "direct",
            "mapped",
            "peer_copy",
            "message",
            "staged",
            "inline",
            "copied",
            "rndv_get",
            "rndv_put",
            "rndv_map",
            "rndv_staged",
        ]),
        default: "auto",
        help: "Forces a protocol wherever it can carry the operation.",
    },
    Setting {
        name: "shared_gpu",
        kind: SettingKind::Choice(&["auto", "own", "peer"]),
        default: "auto",
        help: "Who copies between two processes on one GPU: whoever has been quickest, always the \
               side that asks, or its peer whenever that answers in time.",
    },
    Setting {
        name: "net_devices",
        kind: SettingKind::Text,
        default: "",
        help: "The network interfaces on which a worker's address can be reached, and to which \
               listeners and outgoing connections are limited: `all`, a list, or `^` and a list. \
               Unless it is set, an address works on its own host only.",
    },
    Setting {
        name: "ports",
        kind: SettingKind::Text,
        default: "",
        help: "The TCP ports that Ferrolane may choose to listen on, as in `20000-20100`. Unless it \
               is set, the kernel chooses.",
    },
    Setting {
        name: "token",
        kind: SettingKind::Secret,
        default: "",
        help: "The secret that a listener demands and a dialer proves. With none, two processes \
               of one host connect only if they are the same user's.",
    },
    Setting {
        name: "allow_unauthenticated",
        kind: SettingKind::Flag,
        default: "n",
        help: "Allows listening outside loopback with no token, for anybody on another host.",
    },
    Setting {
        name: "encrypt",
        kind: SettingKind::Choice(&["auto", "always", "never"]),
        default: "auto",
        help: "Where TCP is encrypted: between hosts, also within a host, or nowhere. It is used if \
               either side wants it. `always` also refuses network transports that cannot encrypt.",
    },
    Setting {
        name: "timeout",
        kind: SettingKind::Duration,
        default: "10s",
        help: "How long connecting and importing wait for a peer, and how long a remote host may \
               stay silent before it counts as dead.",
    },
    Setting {
        name: "spin",
        kind: SettingKind::Duration,
        default: "1ms",
        help: "The longest that a blocking wait polls before it sleeps.",
    },
    Setting {
        name: "copy_threads",
        kind: SettingKind::Text,
        default: "8",
        help: "The most threads that join in a copy by the CPU of 512 KiB or more, from 0 to 64. \
               Two of the CPUs that the caller may use are always left out.",
    },
    Setting {
        name: "message_window",
        kind: SettingKind::Size,
        default: "32M",
        help: "The most memory that one connection's unreceived messages of each kind may take \
               here; at least 64k. Beyond it the sender waits.",
    },
    Setting {
        name: "buffered_send",
        kind: SettingKind::Size,
        default: "0",
        help: "A tagged message of up to this size that goes by rendezvous is buffered by its \
               receiver if no receive comes for it, so that its send ends.",
    },
    Setting {
        name: "log",
        kind: SettingKind::Choice(&["warn", "info", "debug", "trace"]),
        default: "warn",
        help: "Prints events to standard error: connections and fallbacks at `info`; selection, \
               keys and failures too at `debug`; and each operation at `trace`.",
    },
    Setting {
        name: "histograms",
        kind: SettingKind::Flag,
        default: "n",
        help: "Times every operation for the latency histograms, which closes the fast paths.",
    },
    Setting {
        name: "group_root",
        kind: SettingKind::Text,
        default: "",
        help: "The `HOST:PORT` or `unix:PATH` at which rank 0 listens while a group forms, in \
               place of the one that follows from the launcher's variables.",
    },
    Setting {
        name: "group_join_timeout",
        kind: SettingKind::Duration,
        default: "60s",
        help: "How long the ranks of a group wait for each other while it forms.",
    },
    Setting {
        name: "group_timeout",
        kind: SettingKind::Duration,
        default: "600s",
        help: "How long a collective call waits for a rank that is alive but has not made it.",
    },
];
