- id: rfcli
  name: rfcli check
  description: Checks the targets that [tool.rfcli] in pyproject.toml lists.
  entry: rfcli check
  language: python
  additional_dependencies: [".[onnx]"]
  pass_filenames: false
  # pre-commit has no type for ONNX or TorchScript, and their files may have any name.
  types_or: [python, yaml, json, toml, binary]
  exclude_types: [image]
- id: rfcli-specs
  name: rfcli check (specs)
  description: Checks each changed spec. Set `files` to where yours are.
  entry: rfcli check
  language: python
  files: \.rf\.ya?ml$
