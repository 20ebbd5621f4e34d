library_sources += files(
  'branch.cpp',
  'class_editor.cpp',
  'class_header.cpp',
  'fingerprint.cpp',
  'layout.cpp',
  'split.cpp',
  'statement_printer.cpp',
  'wrapper.cpp',
)
