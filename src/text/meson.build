library_sources += files(
  'align.cpp',
  'diff.cpp',
  'edit.cpp',
  'lines.cpp',
  'suggest.cpp',
  'word_search.cpp',
)
