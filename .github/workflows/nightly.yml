name: Nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly

env:
  DEVICE: ${{ vars.GPU_RUNNER && 'cuda' || 'cpu' }}
  BACKEND: ${{ vars.TORCH_BACKEND || (vars.GPU_RUNNER && 'auto' || 'cpu') }}
  NIGHTLY_INDEX: ${{ vars.TORCH_NIGHTLY_INDEX }}

# Not ubuntu-latest: glibc 2.41 and later refuse the wheels of torch 1.11 and 1.12.
jobs:
  own-tests:
    name: ${{ matrix.part }} on the newest torch
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        part: [tests, slow, stacks, device-thread, sweeps]
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.12"
      - run: .ci/run "$PART"
        env:
          PART: ${{ matrix.part }}
          TORCH_RELEASE: "2.*"

  plan:
    name: Read the releases from the index
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    outputs:
      legs: ${{ steps.plan.outputs.legs }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - id: plan
        env:
          VERSIONS: ${{ vars.TORCH_VERSIONS || 'minors' }}
        run: python .github/nightly.py plan

  test:
    name: ${{ matrix.leg.name }} on ${{ vars.GPU_RUNNER && 'GPU' || 'CPU' }}
    needs: plan
    runs-on: ${{ vars.GPU_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        leg: ${{ fromJSON(needs.plan.outputs.legs) }}
    env:
      LEG: ${{ matrix.leg.name }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - name: pytest
        env:
          ARGUMENTS: ${{ matrix.leg.arguments }}
        # xargs splits the words and expands nothing.
        run: xargs pytest -n auto -m case --device "$DEVICE" --json "$LEG.json" --junitxml "$LEG.xml" <<< "$ARGUMENTS"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@330a01c490aca151604b8cf639adc76d48f6c5d4 # v5.0.0
        with:
          name: leg-${{ matrix.leg.name }}
          path: |
            ${{ matrix.leg.name }}.json
            ${{ matrix.leg.name }}.xml
          overwrite: true

  report:
    name: Merge the results
    needs: [plan, test]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    outputs:
      bisections: ${{ steps.merge.outputs.bisections }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - uses: actions/download-artifact@634f93cb2916e3fdff6788551b99b062d0335ce0 # v5.0.0
        with:
          pattern: leg-*
          path: legs
          merge-multiple: true
      - id: merge
        env:
          LEGS: ${{ needs.plan.outputs.legs }}
        run: python .github/nightly.py merge
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@330a01c490aca151604b8cf639adc76d48f6c5d4 # v5.0.0
        with:
          name: report
          path: |
            report.html
            report.json
          overwrite: true

  bisect:
    name: Bisect ${{ matrix.surprise.name }}
    needs: report
    if: ${{ !cancelled() && needs.report.outputs.bisections && needs.report.outputs.bisections != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        surprise: ${{ fromJSON(needs.report.outputs.bisections) }}
    uses: ./.github/workflows/bisect.yml
    with:
      arguments: ${{ matrix.surprise.arguments }}
      artifact: bisect-${{ matrix.surprise.name }}
