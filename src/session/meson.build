library_sources += files('session.cpp')
