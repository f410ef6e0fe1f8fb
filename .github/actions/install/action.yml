name: Install repros
description: Put a fresh environment with this checkout and its dev extra first on PATH.
inputs:
  torch-backend:
    description: uv's choice of torch build.
    default: cpu
runs:
  using: composite
  steps:
    - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
      with:
        python-version: "3.12"
    - shell: bash
      env:
        BACKEND: ${{ inputs.torch-backend }}
      run: | # zizmor: ignore[github-env] The path is the runner's own folder, and no input reaches it.
        python -m venv --clear "$RUNNER_TEMP/venv"
        source "$RUNNER_TEMP/venv/bin/activate"
        pip install --quiet uv
        uv pip install --compile-bytecode --torch-backend "$BACKEND" --editable '.[dev]'
        echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
