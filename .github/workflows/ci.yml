name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    # scripts/install-tools.sh takes Debian's packages, as root. The init process reaps killed servers' children.
    container:
      image: python:3.11-bookworm
      options: --init --shm-size 2g
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      # The checkout belongs to another user, and the tests ask git for the commit.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
