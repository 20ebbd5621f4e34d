library_sources += files('diff.cpp', 'edit.cpp', 'lines.cpp', 'word_search.cpp')
