library_sources += files(
  'calls.cpp',
  'doubt.cpp',
  'expressions.cpp',
  'names.cpp',
  'natives.cpp',
  'objects.cpp',
  'operators.cpp',
  'statements.cpp',
  'tree_reader.cpp',
  'value.cpp',
)
