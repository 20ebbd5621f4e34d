library_sources += files(
  'balance.cpp',
  'checkpoint.cpp',
  'costs.cpp',
  'layout.cpp',
  'loads.cpp',
  'model_keys.cpp',
  'plan.cpp',
  'plan_json.cpp',
  'planner.cpp',
  'recorded_tree.cpp',
  'report.cpp',
  'sizes.cpp',
)
