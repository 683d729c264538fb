name: gpubin gate
description: Check that a release's CUDA and ROCm code loads, fits its size budget and has not regressed

inputs:
  paths:
    description: Files, folders or patterns to judge, one a line. The default is the key `paths` of the settings
    default: ""
  config:
    description: The settings. The default is the nearest gpubin.toml or pyproject.toml
    default: ""
  working-directory:
    description: The folder to run in
    default: "."
  python-version:
    description: The Python that runs gpubin, 3.11 or later. Later steps keep their own
    default: "3.12"

runs:
  using: composite
  # Inputs reach the scripts as variables. Written into a script, a file's name could run as a command.
  steps:
    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    - id: install
      name: Install gpubin
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        # The Python looks for its library where it was built, and a container has the tool cache somewhere else.
        libraries="${PYTHON%/bin/*}/lib"
        export LD_LIBRARY_PATH="$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        home="$RUNNER_TEMP/gpubin-action"
        "$PYTHON" -m venv --clear "$home"
        python="$home/bin/python"
        [ -e "$python" ] || python="$home/Scripts/python.exe"
        "$python" -m pip install --quiet --disable-pip-version-check "$GITHUB_ACTION_PATH"
        printf '%s\n' "python=$python" "libraries=$libraries" >> "$GITHUB_OUTPUT"

    - id: gate
      name: Run the gate
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ steps.install.outputs.python }}
        GATE_LIBRARIES: ${{ steps.install.outputs.libraries }}
        GATE_PATHS: ${{ inputs.paths }}
        GATE_CONFIG: ${{ inputs.config }}
      run: |
        export LD_LIBRARY_PATH="$GATE_LIBRARIES${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        words=(--format github)
        if [ -n "$GATE_CONFIG" ]; then words+=("--config=$GATE_CONFIG"); fi
        words+=(--)
        while read -r path; do
          if [ -n "$path" ]; then words+=("$path"); fi
        done <<< "${GATE_PATHS//$'\r'/}"
        # -P keeps the project's own modules from standing in for gpubin's dependencies.
        "$PYTHON" -P -m gpubin gate "${words[@]}"
