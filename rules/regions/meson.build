# Queries here spell a parent as `_`: tree-sitter takes a millisecond to analyse each named one.
# In order: the first rule that accepts an attribute decides what it is.
rule_files += files(
  'inner-routing.toml',
  'sorted-call.toml',
  'routed-call.toml',
  'dense-call.toml',
  'opaque-call.toml',
  'module-list.toml',
  'container-class.toml',
  'indexed-weights.toml',
  'embedded-experts.toml',
)
