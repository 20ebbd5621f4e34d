library_sources += files(
  'builder.cpp',
  'counters.cpp',
  'graph.cpp',
  'graph_parser.cpp',
  'image.cpp',
  'ordering.cpp',
  'replay.cpp',
  'topology.cpp',
)
