unpacked = meson.current_build_dir() / 'unpacked'
fetched = run_command(
  python,
  files('fetch.py'),
  unpacked,
  to_fetch,
  '--archives=' + get_option('parser_archives'),
  check: false,
)
if fetched.returncode() != 0
  error(fetched.stderr())
endif
# Reconfigure, and so fetch again, when a pin changes.
fs.read('packages.json')

install_subdir(
  unpacked / 'notices',
  install_dir: python.get_install_dir() / 'epweave',
  install_tag: 'python-runtime',
  strip_directory: true,
)
if get_option('compiler_notices') != ''
  python.install_sources(get_option('compiler_notices'), subdir: 'epweave')
endif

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

fetched_headers_dep = declare_dependency(
  include_directories: fs.is_dir(unpacked / 'include') ? include_directories(
    'unpacked/include',
    is_system: true,
  ) : [],
)

if 'RE2' in to_fetch
  # Only what the class RE2 needs.
  re2_sources = []
  foreach name : [
    're2/bitstate',
    're2/compile',
    're2/dfa',
    're2/nfa',
    're2/onepass',
    're2/parse',
    're2/perl_groups',
    're2/prog',
    're2/re2',
    're2/regexp',
    're2/simplify',
    're2/stringpiece',
    're2/tostring',
    're2/unicode_casefold',
    're2/unicode_groups',
    'util/rune',
    'util/strutil',
  ]
    re2_sources += configure_file(
      input: 'include.c.in',
      output: fs.name(name) + '.cc',
      configuration: {'SOURCE': 'unpacked/re2' / name + '.cc'},
    )
  endforeach
  re2_headers = include_directories('unpacked/re2', is_system: true)
  re2_dep = declare_dependency(
    include_directories: re2_headers,
    link_with: static_library(
      're2',
      re2_sources,
      cpp_args: ['-DNDEBUG', '-w'],
      dependencies: threads_dep,
      include_directories: re2_headers,
      override_options: ['unity=off'],
    ),
  )
endif
