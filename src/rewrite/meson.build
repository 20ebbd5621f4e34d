library_sources += files(
  'branch.cpp',
  'class_editor.cpp',
  'class_header.cpp',
  'description.cpp',
  'file_editor.cpp',
  'fingerprint.cpp',
  'function_editor.cpp',
  'installs.cpp',
  'layout.cpp',
  'split.cpp',
  'statement_printer.cpp',
  'wrapper.cpp',
)
