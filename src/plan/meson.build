library_sources += files('json.cpp', 'json_text.cpp', 'plan.cpp')
