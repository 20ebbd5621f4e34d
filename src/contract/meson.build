library_sources += files(
  'boundary.cpp',
  'finding.cpp',
  'json.cpp',
  'json_text.cpp',
  'region.cpp',
  'request.cpp',
  'toml.cpp',
)
