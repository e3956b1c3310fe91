name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", transformers: "5.17.0" }
          - { python: "3.13", transformers: latest }
    env:
      INFLLM_PLUS_TORCH: torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      INFLLM_PLUS_TRANSFORMERS: ${{ matrix.transformers }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            constraints.txt
      - run: scripts/test.sh
