"""Finds the clients that `.ci/parts/ucp` has installed, and builds the programs that use them."""

import functools
import subprocess

import pytest
from clients import PROGRAMS, WORK


def pytest_configure(config):
    config.addinivalue_line("markers", "full: takes long, or needs a client that only --full has")


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compiles a program with a client's headers and libraries."""

    @functools.cache
    def build(name, client, library):
        program = tmp_path_factory.mktemp(name) / name
        if client == "debian":
            compiler = ["/usr/bin/oshcc" if library == "oshmem" else "/usr/bin/mpicc.openmpi"]
            linked = []
        else:
            lib = WORK / client / "lib"
            compiler = ["cc", "-isystem", WORK / client / "include"]
            # With an RPATH, as conda's programs have, only a preload can replace a library.
            linked = [f"-L{lib}", f"-Wl,--disable-new-dtags,-rpath,{lib}", f"-l{library}"]
        options = ["-std=gnu2x", "-O1", "-Wall", "-Werror", "-D_GNU_SOURCE", "-pthread"]
        subprocess.run(
            [*compiler, *options, PROGRAMS / f"{name}.c", *linked, "-o", program], check=True
        )
        return program

    return build
