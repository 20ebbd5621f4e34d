library_sources += files('boundary.cpp', 'finding.cpp', 'region.cpp', 'request.cpp')
