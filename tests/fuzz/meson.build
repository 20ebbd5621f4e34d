# Needs clang: tests/fuzz/run builds it.
executable(
  'rewrite-fuzzer',
  'rewrite_fuzzer.cpp',
  dependencies: core_dep,
  build_by_default: false,
  link_args: '-fsanitize=fuzzer',
)
