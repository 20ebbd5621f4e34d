source_root = include_directories('.')

# Each folder adds its files. All that lies below the command line is one library, free of I/O.
library_sources = [embedded_rules]
subdir('text')
subdir('contract')
subdir('syntax')
subdir('match')
subdir('rewrite')
subdir('engine')
subdir('plan')
subdir('trace')
subdir('schedule')
subdir('session')

library_deps = [tree_sitter_dep, re2_dep, toml_dep, fetched_headers_dep, threads_dep]
core_dep = declare_dependency(
  include_directories: source_root,
  dependencies: library_deps,
  link_with: static_library(
    'epweave',
    library_sources,
    include_directories: source_root,
    dependencies: library_deps,
  ),
)

subdir('cli')
subdir('python/epweave')
