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

# Meson takes sources from the build folder only as the outputs of a step that it knows.
parser_sources = files('flat_tree.c')
foreach source : ['runtime/src/lib.c', 'python/parser.c', 'python/scanner.c']
  parser_sources += configure_file(
    input: 'include.c.in',
    output: fs.name(source),
    configuration: {'SOURCE': 'unpacked' / source},
  )
endforeach

tree_sitter_headers = [
  include_directories('.'),
  include_directories('unpacked/runtime/include', is_system: true),
]
tree_sitter_dep = declare_dependency(
  include_directories: tree_sitter_headers,
  link_with: static_library(
    'tree-sitter',
    parser_sources,
    c_args: ['-D_DEFAULT_SOURCE', '-D_POSIX_C_SOURCE=200112L', '-DNDEBUG', '-w'],
    include_directories: [tree_sitter_headers, include_directories('unpacked/runtime/src')],
    override_options: ['optimization=3', 'unity=off'],
  ),
)
