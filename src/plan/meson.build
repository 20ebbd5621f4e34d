library_sources += files(
  'checkpoint.cpp',
  'costs.cpp',
  'layout.cpp',
  'model_keys.cpp',
  'placement.cpp',
  'plan.cpp',
  'planner.cpp',
  'recorded_tree.cpp',
  'report.cpp',
  'sizes.cpp',
)
