name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.11", bin: .venv/bin }
          - { os: ubuntu-24.04-arm, python: "3.13", bin: .venv/bin }
          - { os: macos-15, python: "3.13", bin: .venv/bin }
          - { os: windows-2025, python: "3.13", bin: .venv/Scripts }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v5
        with:
          path: ~/.cache/localspec-build
          key: build-${{ matrix.os }}-${{ hashFiles('pyproject.toml', 'scripts/*.py') }}
          restore-keys: build-${{ matrix.os }}-
      - run: python -m scripts.bootstrap --develop
        env:
          # The cached build may next run on another processor.
          CMAKE_ARGS: -DGGML_NATIVE=off
        id: setup
      - run: ${{ matrix.bin }}/python -m pytest
      - if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: ${{ matrix.bin }}/localspec doctor --report report.md
      - if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        uses: actions/upload-artifact@v7
        with:
          name: report-${{ matrix.os }}
          path: report.md
