library_sources += files('agreement.cpp', 'aliases.cpp', 'block_prover.cpp', 'context.cpp',
                         'declared.cpp',
  'effects.cpp', 'fission.cpp', 'flow.cpp', 'halves.cpp', 'kept_values.cpp',
                         'matcher.cpp', 'members.cpp', 'rule_parser.cpp', 'rules.cpp', )
