library_sources += files('finding.cpp', 'region.cpp')
