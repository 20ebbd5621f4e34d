# Keep a query to one node and its fields: any other adds milliseconds to each run.
# In order: the first rule that accepts an attribute decides what it is.
rule_files += files(
  'inner-routing.toml',
  'sorted-call.toml',
  'routed-call.toml',
  'dense-call.toml',
  'opaque-call.toml',
  'module-list.toml',
  'named-list.toml',
  'counted-list.toml',
  'container-class.toml',
  'numbered-members.toml',
  'indexed-weights.toml',
  'embedded-experts.toml',
  'layered-weights.toml',
  'named-members.toml',
  'gated-list.toml',
  'ranked-list.toml',
  'gated-weights.toml',
)
