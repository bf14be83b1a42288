name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # On Linux, PyPI's own PyTorch brings gigabytes of CUDA.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  everything:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm # .ci/run installs a Debian package, as root
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - run: git config --global safe.directory "$PWD" && .ci/run

  oldest:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/oldest

  platforms:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2025, macos-15, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install ".[test,g2p,torch,voice,keras,arrow]"
      # -P keeps the source folder from hiding the installed package.
      - run: python -P -m pytest
        env:
          SEQKERN_TEST_WHEEL: "1"
