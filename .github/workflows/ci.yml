name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      npu:
        description: Also test on the self-hosted NPU runner
        type: boolean
        default: false

permissions:
  contents: read

env:
  VLLM_NO_USAGE_STATS: "1"

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Make room for vLLM and its CUDA libraries (9 GB)
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install uv
      - run: .ci/run

  # The runner needs an Atlas A2 or A3 card, its driver, CANN and Python 3.11 to 3.13.
  npu:
    if: github.event_name == 'workflow_dispatch' && inputs.npu
    runs-on: [self-hosted, linux, npu]
    timeout-minutes: 120
    env:
      VLLM_NPU_SPEC_DEVICE: npu
      TORCH_DEVICE_BACKEND_AUTOLOAD: "0"
      CANN_ENV: ${{ vars.CANN_ENV || '/usr/local/Ascend/cann/set_env.sh' }}
    steps:
      - uses: actions/checkout@v4
      - name: Install as docs/install.md does
        run: |
          python3 -m venv --clear .venv
          .venv/bin/pip install --upgrade pip
          .venv/bin/pip install torch==2.14.0 torchvision==0.29.2 torchaudio==2.11.1 \
            --index-url https://download.pytorch.org/whl/cpu
          .venv/bin/pip install -e '.[npu]' --group dev
      - name: Self-check
        run: |
          source "$CANN_ENV"
          .venv/bin/vllm-npu-spec check --json > check.json || { cat check.json; exit 1; }
      - name: End-to-end tests
        if: ${{ !cancelled() }}
        run: |
          source "$CANN_ENV"
          .venv/bin/pytest tests/e2e --device npu
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: check
          path: check.json
