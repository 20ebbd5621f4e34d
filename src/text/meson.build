library_sources += files(
  'diff.cpp',
  'edit.cpp',
  'lines.cpp',
  'suggest.cpp',
  'word_search.cpp',
)
