rule_files = files('holders.toml', 'vocabulary.toml')
subdir('regions')
subdir('graphs')
subdir('plan')

embedded_rules = custom_target(
  input: rule_files,
  output: 'embedded_rules.cpp',
  command: [python, files('embed.py'), '@OUTPUT@', '@INPUT@'],
)
