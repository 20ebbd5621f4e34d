# Needs clang: tests/fuzz/run builds it.
executable(
  'fuzzer',
  files(
    'main.cpp',
    'planner_targets.cpp',
    'schedule_targets.cpp',
    'settings_targets.cpp',
    'source_targets.cpp',
  ),
  dependencies: epweave_dep,
  build_by_default: false,
  link_args: '-fsanitize=fuzzer',
)
