library_sources += files(
  'encoding.cpp',
  'indentation.cpp',
  'lexer.cpp',
  'nodes.cpp',
  'normal_form.cpp',
  'source_index.cpp',
  'token_order.cpp',
  'tree.cpp',
)
