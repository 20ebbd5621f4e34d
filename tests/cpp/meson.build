test_sources = files(
  'cli_test.cpp',
  'diff_test.cpp',
  'edit_test.cpp',
  'flow_test.cpp',
  'parser_test.cpp',
  'schedule_test.cpp',
  'session_test.cpp',
  'syntax_test.cpp',
)

doctest_main = static_library(
  'doctest-main',
  'main.cpp',
  override_options: ['optimization=0'],
)
unit_tests = executable(
  'unit-tests',
  test_sources,
  cpp_args: ['-DDOCTEST_CONFIG_SUPER_FAST_ASSERTS', '-DDOCTEST_CONFIG_USE_STD_HEADERS'],
  dependencies: epweave_dep,
  link_with: doctest_main,
  override_options: ['optimization=0'],
)
test('unit', unit_tests, timeout: 300)
