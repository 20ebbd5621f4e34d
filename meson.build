project(
  'epweave',
  'c',
  'cpp',
  version: '0.1.0',
  meson_version: '>=1.1',
  default_options: ['cpp_std=c++20', 'c_std=c11', 'warning_level=2', 'optimization=2', 'debug=false'],
)

fs = import('fs')
python = import('python').find_installation(pure: true)

re2_dep = dependency('re2', static: true, include_type: 'system')
toml_dep = declare_dependency(compile_args: ['-DTOML_HEADER_ONLY=1'])
threads_dep = dependency('threads')

subdir('grammars')
subdir('rules')
subdir('src')
if get_option('tests')
  subdir('tests/cpp')
endif
