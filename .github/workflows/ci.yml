name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # .ci/run installs Debian's packages.
    container: python:3.15-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade tests run the last release from the history.
          fetch-depth: 0
      - uses: actions/setup-go@v5
        with:
          go-version: "1.27"
          cache: false
      - uses: actions/setup-java@v4
        with:
          distribution: temurin
          java-version: "25"
      - uses: actions/setup-node@v4
        with:
          node-version: "26"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: dapr/setup-dapr@v2
        with:
          version: "1.19.0"
      - name: Install Dapr
        run: |
          dapr init --slim --runtime-version 1.19.3
          # Without these, the tests on real Dapr would skip and the job would pass.
          test -x "$HOME/.dapr/bin/daprd"
          test -x "$HOME/.dapr/bin/placement"
          test -x "$HOME/.dapr/bin/scheduler"
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
