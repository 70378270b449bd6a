name: test
on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 5 * * 1"
permissions:
  contents: read
env:
  # The CPU build of torch is several gigabytes smaller.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      matrix:
        python: ["3.11", "3.12", "3.14"]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: make test test-avx2
  # The engine makes private calls of torch, so it is also tried on the oldest and on the next.
  torch:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    continue-on-error: ${{ contains(matrix.torch, 'nightly') }}
    strategy:
      fail-fast: false
      matrix:
        torch:
          - torch==2.9.* torchvision==0.24.*
          - --pre --index-url https://download.pytorch.org/whl/nightly/cpu torch torchvision
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install ${{ matrix.torch }} && pip install . pytest
      - run: pytest tests/engine
