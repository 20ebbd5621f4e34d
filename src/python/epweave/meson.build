caches = ['__pycache__']
foreach package : [
  '_balancing',
  '_boundary',
  '_checkpoints',
  '_compat',
  '_diagnostics',
  '_dispatch',
  '_dispatch/scheduled',
  '_inspection',
  '_probes',
  '_ranks',
  '_replay',
  '_routing',
  '_run',
  '_setup',
  '_sharding',
  '_training',
  'integrations',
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
