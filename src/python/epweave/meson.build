caches = ['__pycache__']
foreach package : [
  '_boundary',
  '_checkpoints',
  '_diagnostics',
  '_executors',
  '_experts',
  '_forms',
  '_inspection',
  '_ranks',
  '_sharding',
  '_training',
]
  caches += package / '__pycache__'
endforeach

# The whole folder, so that a new module cannot be left out of the wheel.
install_subdir(
  meson.current_source_dir(),
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_files: ['meson.build'],
  exclude_directories: caches,
)
