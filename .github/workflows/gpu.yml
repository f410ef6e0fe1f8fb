name: GPU

# Never on pull_request, which runs the fork's own copy of this file: no condition in it could keep a fork out.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gpu:
    name: GPU
    if: vars.GPU_RUNNER != ''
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
      - run: pytest -n auto --device cuda -m 'slow and not end_to_end' --ignore tests/stacks --junitxml junit-slow.xml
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
