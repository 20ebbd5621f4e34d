source_root = include_directories('.')

# Each folder adds its files. Everything but main() is one library, which the tests link too.
library_sources = [embedded_rules]
subdir('text')
subdir('contract')
subdir('syntax')
subdir('match')
subdir('rewrite')

library_deps = [tree_sitter_dep, re2_dep, toml_dep, threads_dep]
epweave_dep = declare_dependency(
  include_directories: source_root,
  dependencies: library_deps,
  link_with: static_library(
    'epweave',
    library_sources,
    include_directories: source_root,
    dependencies: library_deps,
  ),
)

foreach folder : ['cli', 'python/epweave']
  if fs.exists(folder / 'meson.build')
    subdir(folder)
  endif
endforeach
