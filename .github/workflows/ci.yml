# Each job only calls a script in this repository, which runs the same way on any Debian machine.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  checks:
    if: github.event_name != 'workflow_dispatch'
    runs-on: ubuntu-24.04
    container: rust:1.95-bookworm
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: target/lanefuse-kernels
          key: kernels-${{ hashFiles('hip/**', 'build/**') }}
          restore-keys: kernels-
      - run: rustup component add clippy rustfmt
      - run: .ci/run

  archives:
    if: github.ref_type == 'tag'
    needs: checks
    runs-on: ubuntu-24.04
    # Its glibc decides which systems the Linux archive runs on.
    container: rust:1.95-bookworm
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          # ci/release compares the API with earlier releases.
          fetch-depth: 0
      # In a container the checkout belongs to another user.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: rustup component add clippy
      - run: ci/release
      - uses: actions/upload-artifact@v4
        with:
          name: archives
          path: target/dist
          if-no-files-found: error

  # This runs on somebody's own machine, so it starts only by hand, which takes write access.
  card:
    if: github.event_name == 'workflow_dispatch'
    runs-on: [self-hosted, linux, amd-gpu]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: ci/on-card
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: card-reports
          path: target/card-reports
