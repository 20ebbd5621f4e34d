unpacked = meson.current_build_dir() / 'unpacked'
fetched = run_command(
  python,
  files('fetch.py'),
  unpacked,
  '--archives=' + get_option('parser_archives'),
  check: false,
)
if fetched.returncode() != 0
  error(fetched.stderr())
endif
# Reconfigure, and so fetch again, when a pin changes.
fs.read('packages.json')

tree_sitter_headers = include_directories('unpacked/runtime/include', is_system: true)
tree_sitter_dep = declare_dependency(
  include_directories: tree_sitter_headers,
  link_with: static_library(
    'tree-sitter',
    unpacked / 'runtime/src/lib.c',
    unpacked / 'python/parser.c',
    unpacked / 'python/scanner.c',
    c_args: ['-D_DEFAULT_SOURCE', '-D_POSIX_C_SOURCE=200112L', '-DNDEBUG', '-w'],
    include_directories: [tree_sitter_headers, include_directories('unpacked/runtime/src')],
    override_options: ['optimization=2'],
  ),
)
