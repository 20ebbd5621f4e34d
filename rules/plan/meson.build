rule_files += files(
  'builtins.py.txt',
  'estimate.py.txt',
  'keys.toml',
  'layers.py.txt',
  'standard.py.txt',
  'torch.py.txt',
  'transformers.py.txt',
)
