name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          # Compatibility is checked against the released commit.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          # The oldest that the wheel is for.
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install the oldest Rust that is supported
        run: |
          rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
          rustup default 1.95
      - name: Install the cbindgen that made the headers
        run: cargo install --locked --debug cbindgen@0.24.3
      - name: Allow network namespaces, and cma between siblings
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0 kernel.yama.ptrace_scope=0
      - run: .ci/run --full
