- id: epweave
  name: epweave
  description: Keep the expert-parallel wrappers of MoE blocks up to date
  entry: epweave rewrite
  language: python
  types: [python]
  require_serial: true # epweave is parallel itself, and must see a link and its target together

- id: epweave-check
  name: epweave (check)
  description: Fail if `epweave rewrite` would change a file, and write nothing
  entry: epweave rewrite --check
  language: python
  types: [python]
  require_serial: true
