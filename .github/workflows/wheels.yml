# Builds a wheel for each platform and an sdist, tries each wheel, and keeps them as artifacts.
# It publishes nothing.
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
        # Each is built natively, since the extension's build script builds the collector too.
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
          - { runner: macos-15-intel, target: x86_64-apple-darwin }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          # The glibc of RHEL 8, which many clusters run.
          manylinux: "2_28"
          args: --release --locked --out dist
      - name: Analyse the example with the wheel
        run: |
          python -m pip install dist/*.whl
          gpuscope report examples/gpt2-train.bin
          python -c "import gpuscope.tui.app"
      - name: Load the wheel's collector
        if: runner.os == 'Linux'
        run: |
          python -c "import ctypes, gpuscope; \
          ctypes.CDLL(gpuscope.__path__[0] + '/libgpuscope_collector.so').InitializeInjection"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.target }}
          path: dist

  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist
