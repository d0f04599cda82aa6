- id: rfcli
  name: rfcli check
  description: Checks the targets that [tool.rfcli] in pyproject.toml lists.
  entry: rfcli check
  language: python
  pass_filenames: false
  types_or: [python, yaml, json, toml]
- id: rfcli-specs
  name: rfcli check (specs)
  description: Checks each changed spec. Set `files` to where yours are.
  entry: rfcli check
  language: python
  files: \.rf\.ya?ml$
