rule_files += files(
  'expert-backward.toml',
  'expert-forward.toml',
  'fused-backward.toml',
  'fused-forward.toml',
)
