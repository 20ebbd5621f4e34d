library_sources += files(
  'conflicts.cpp',
  'file_pass.cpp',
  'notebook.cpp',
  'notebook_cells.cpp',
  'rewriter.cpp',
  'signatures.cpp',
)
