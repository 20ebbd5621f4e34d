library_sources += files(
  'boundary.cpp',
  'finding.cpp',
  'json.cpp',
  'region.cpp',
  'request.cpp',
  'toml.cpp',
)
