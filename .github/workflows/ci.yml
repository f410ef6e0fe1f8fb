name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    name: CPU
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.12"
      - name: Make room for two CUDA builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run

  gpu:
    name: GPU
    # A fork's code must never reach a GPU runner.
    if: >-
      vars.GPU_RUNNER != '' &&
      (github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
        with:
          torch-backend: ${{ vars.TORCH_BACKEND || 'auto' }}
      - run: pytest -n auto --device cuda --junitxml junit.xml
      - run: pytest -n auto --device cuda -m slow --junitxml junit-slow.xml
      - name: Candidates, which have never run on a GPU
        if: ${{ !cancelled() }}
        continue-on-error: true
        run: pytest -n auto --device cuda --candidates -m candidate --junitxml junit-candidates.xml
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@330a01c490aca151604b8cf639adc76d48f6c5d4 # v5.0.0
        with:
          name: junit-gpu
          path: junit*.xml
          if-no-files-found: error
