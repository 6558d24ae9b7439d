"""UCP's calls, from a C program and from `ucx_perftest`. With no GPU, the driver is simulated."""

import re
import subprocess

import pytest
from clients import PROGRAMS, RUN, WORK, assert_carried, execute, moved

CASES = re.findall(r"^    CASE\((\w+)\)", (PROGRAMS / "calls.c").read_text(), re.MULTILINE)
PERFTEST = WORK / "openmpi/bin/ucx_perftest"


@pytest.fixture(scope="module")
def calls(build):
    return build("calls", "openmpi", "ucp")


@pytest.mark.parametrize(
    "case", [it for it in CASES if not re.search("slowly|every_interface", it)]
)
@pytest.mark.parametrize(
    ("memory", "tls"),
    [
        ("host", "all"),
        ("host", "tcp"),
        ("cuda", "all"),
        pytest.param("cuda", "tcp,cuda_copy", marks=pytest.mark.full),
    ],
)
def test_a_case_passes(calls, case, memory, tls):
    reports = moved(execute([*RUN, calls, case, memory], UCX_TLS=tls))
    assert reports and all(tls == "all" or "shm" not in it for it in reports)


@pytest.mark.full
@pytest.mark.parametrize("case", [it for it in CASES if not it.startswith("ours")])
def test_ucx_passes_it_too(calls, case):
    assert not moved(execute([calls, case, "host"], UCX_NET_DEVICES="lo"))


@pytest.mark.full
@pytest.mark.parametrize("tls", ["all", "tcp"])
def test_a_close_gives_up_on_a_message_that_nobody_receives(calls, tls):
    printed = execute([*RUN, calls, "ours_a_close_slowly_fails_a_send", "host"], UCX_TLS=tls)
    assert printed.count("a message that has not been received") == 2


@pytest.mark.parametrize(
    ("settings", "is_refused", "warns"),
    [
        ({}, False, True),
        ({"FERROLANE_TOKEN": "for this test"}, False, False),
        ({"FERROLANE_ALLOW_UNAUTHENTICATED": "y"}, False, False),
        ({"FERROLANE_ALLOW_UNAUTHENTICATED": "n"}, True, False),
    ],
)
def test_an_open_listener_warns_and_can_be_forbidden(calls, settings, is_refused, warns):
    printed = execute([*RUN, calls, "a_listener_may_be_on_every_interface", "host"], **settings)
    assert ("refusing to listen" in printed) == is_refused == ("is listening" not in printed)
    assert ("anybody on another host can connect" in printed) == warns


def test_bad_input_is_explained_once(calls):
    printed = execute([*RUN, calls, "ours_bad_input_is_refused", "host"])
    for words in ("under `ferrolane run`?", "outside its key's 8 bytes", "ucp_ep_evaluate_perf"):
        assert printed.count(words) == 2


def test_our_settings_override_those_of_ucx(calls):
    command = [*RUN, calls, "tags_of_every_size_and_datatype", "host"]
    assert_carried(execute(command, UCX_TLS="sm", FERROLANE_TLS="tcp"), 2, "tcp")
    printed = execute(command, UCX_TLS="sm,nonsense", UCX_NET_DEVICES="eth7")
    assert "`nonsense`, which is no transport" in printed and "leaves no interface" in printed


def test_every_function_of_the_headers_is_exported():
    api = WORK / "openmpi/include/ucp/api"
    headers = "".join(
        (api / it).read_text() for it in ("ucp.h", "ucp_compat.h", "device/ucp_host.h")
    )
    declared = set(re.findall(r"\b(ucp_\w+)\(", re.sub(r"/\*.*?\*/", "", headers, flags=re.DOTALL)))

    def exported(library):
        command = ["nm", "--dynamic", "--defined-only", "--format=just-symbols", library]
        return set(subprocess.check_output(command, text=True).split())

    expected = declared & exported(WORK / "openmpi/lib/libucp.so.0")
    ours = exported(execute([*RUN, "printenv", "LD_PRELOAD"]).strip())
    assert len(expected) > 110 and ours == expected | {"ucs_status_string", "ucs_log_dispatch"}


def test_perftest_runs_its_tests(tmp_path):
    tests = (
        "tag_lat tag_bw tag_sync_lat tag_sync_bw ucp_put_lat ucp_put_bw ucp_get ucp_add ucp_fadd"
    )
    tests += " ucp_swap ucp_cswap stream_bw stream_lat ucp_am_lat ucp_am_bw"
    rows = [f"-t {test}" for test in tests.split()]
    rows += [f"-t {test} -s 300000" for test in ("tag_bw", "ucp_put_bw", "stream_bw", "ucp_am_bw")]
    rows += ["-t tag_bw -D iov -s 8,9000", "-t stream_bw -r recv_data", "-t tag_lat -E sleep"]
    batch = tmp_path / "batch"
    batch.write_text("".join(f"row {row} -n 20 -w 2\n" for row in rows))
    common = f"{PERFTEST} -p 13337 -b {batch} -v -f"
    listens = "until ss -ltn | grep -q :13337; do sleep 0.05; done"
    printed = execute([*RUN, "sh", "-c", f"{common} & {listens}; {common} 127.0.0.1 && wait $!"])
    assert len(re.findall(r"^row,", printed, re.MULTILINE)) == len(rows)
    assert sum(it.get("shm", 0) for it in moved(printed)) > 20 * 300000
