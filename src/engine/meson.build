library_sources += files(
  'file_pass.cpp',
  'rewriter.cpp',
)
