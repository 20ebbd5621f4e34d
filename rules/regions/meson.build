# Reuse a query, to the letter, where you can: each different one adds a millisecond to a run.
# In order: the first rule that accepts an attribute decides what it is.
rule_files += files(
  'inner-routing.toml',
  'sorted-call.toml',
  'routed-call.toml',
  'dense-call.toml',
  'opaque-call.toml',
  'module-list.toml',
  'counted-list.toml',
  'container-class.toml',
  'indexed-weights.toml',
  'embedded-experts.toml',
)
