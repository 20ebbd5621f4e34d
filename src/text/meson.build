library_sources += files('edit.cpp', 'lines.cpp')
