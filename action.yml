name: rfcli check
description: Fails if a neural network reads the future, or sees too little. Installs PyTorch's CPU build.
branding:
  icon: eye
  color: blue

inputs:
  args:
    description: The arguments of `rfcli check`, quoted as in a shell. Without any, it checks the targets in pyproject.toml.
    default: ""
  install:
    description: What your models need, as arguments of `pip install`, such as `.` or `-r requirements.txt`.
    default: ""
  extras:
    description: The extras of rfcli, with commas between them, of onnx, hf and timm.
    default: onnx
  torch:
    description: What to take from PyTorch's CPU index, as arguments of `pip install`. Pin your versions here.
    default: torch torchvision
  python-version:
    description: The version of Python, 3.11 or later.
    default: "3.11"
  working-directory:
    description: The folder in which to install and check.
    default: .
  sarif-file:
    description: If given, the findings go to this file as SARIF, in place of annotations.
    default: ""

# Inputs reach the shell through `env`, and xargs splits them, so nothing in one is run or expanded.
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}

    - name: Install rfcli
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        TORCH: ${{ inputs.torch }}
        EXTRAS: ${{ inputs.extras }}
        INSTALL: ${{ inputs.install }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/rfcli"
        pip="$RUNNER_TEMP/rfcli/bin/pip"
        xargs "$pip" install --index-url https://download.pytorch.org/whl/cpu <<< "$TORCH"
        xargs "$pip" install "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}" <<< "$INSTALL"

    - name: Check
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ARGS: ${{ inputs.args }}
        SARIF_FILE: ${{ inputs.sarif-file }}
      run: |
        # xargs would turn rfcli's exit status into its own, so it only writes the words down.
        xargs -r printf '%s\0' <<< "$ARGS" > "$RUNNER_TEMP/rfcli/args"
        mapfile -d '' args < "$RUNNER_TEMP/rfcli/args"
        if [ -n "$SARIF_FILE" ]; then
          "$RUNNER_TEMP/rfcli/bin/rfcli" check --format sarif "${args[@]}" > "$SARIF_FILE"
        else
          "$RUNNER_TEMP/rfcli/bin/rfcli" check --format github "${args[@]}"
        fi
