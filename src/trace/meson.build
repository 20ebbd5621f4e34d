library_sources += files(
  'calls.cpp',
  'expressions.cpp',
  'names.cpp',
  'natives.cpp',
  'objects.cpp',
  'operators.cpp',
  'statements.cpp',
  'traced_tree.cpp',
  'tree_reader.cpp',
  'unknowns.cpp',
  'value.cpp',
)
