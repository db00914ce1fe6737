name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/cache@v5
        with:
          path: ~/.cache/localspec-build
          key: build-${{ matrix.os }}-${{ hashFiles('pyproject.toml', 'scripts/*.py') }}
          restore-keys: build-${{ matrix.os }}-
      - run: python -m scripts.bootstrap --develop
        env:
          # The cached build may next run on another processor.
          CMAKE_ARGS: -DGGML_NATIVE=off
      # Its configuration is in pyproject.toml.
      - uses: pypa/cibuildwheel@v4.4.0
        with:
          output-dir: dist
      - run: python -m scripts.check_wheel dist
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error
