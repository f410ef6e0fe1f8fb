name: Bisect

on:
  workflow_dispatch:
    inputs:
      arguments:
        description: What follows `repros bisect`, such as `flux2-checkpoint:diffusers --package diffusers`
        type: string
        required: true
  workflow_call:
    inputs:
      arguments:
        type: string
        required: true
      artifact:
        type: string
        required: true

permissions:
  contents: read

# Not ubuntu-latest: glibc 2.41 and later refuse the wheels of torch 1.11 and 1.12.
jobs:
  bisect:
    name: Bisect on ${{ vars.GPU_RUNNER && 'GPU' || 'CPU' }}
    runs-on: ${{ vars.GPU_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - name: repros bisect
        env:
          ARGUMENTS: ${{ inputs.arguments }}
          DEVICE: ${{ vars.GPU_RUNNER && 'cuda' || 'cpu' }}
          BACKEND: ${{ vars.TORCH_BACKEND || (vars.GPU_RUNNER && 'auto' || 'cpu') }}
          REPROS_CACHE_DIR: ${{ runner.temp }}/cache
        # xargs splits the words and expands nothing. Flags in ARGUMENTS come last, so they win.
        run: xargs repros bisect --json bisect.json --device "$DEVICE" --torch-backend "$BACKEND" <<< "$ARGUMENTS"
      - name: Summary
        if: ${{ !cancelled() && hashFiles('bisect.json') }}
        run: python -c 'import json; print(json.load(open("bisect.json"))["summary"])' >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@330a01c490aca151604b8cf639adc76d48f6c5d4 # v5.0.0
        with:
          name: ${{ inputs.artifact || 'bisect' }}
          path: |
            bisect.json
            ${{ runner.temp }}/cache/repros-store/logs
          overwrite: true
