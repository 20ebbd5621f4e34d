# The whole folder, so that a new module cannot be left out of the wheel.
install_subdir(
  meson.current_source_dir(),
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_files: ['meson.build'],
  exclude_directories: ['__pycache__', '_forms/__pycache__'],
)
