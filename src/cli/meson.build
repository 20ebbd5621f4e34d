configure_file(
  input: 'version.h.in',
  output: 'version.h',
  configuration: {'VERSION': meson.project_version()},
)

cli_sources = files(
  'build/build_file.cpp',
  'build/build_report.cpp',
  'build/excerpt.cpp',
  'build/package_copy.cpp',
  'build/published_folder.cpp',
  'build/records_file.cpp',
  'build/sources.cpp',
  'build/summary.cpp',
  'build/unmatched.cpp',
  'commands/balance_command.cpp',
  'commands/command.cpp',
  'commands/explain_command.cpp',
  'commands/plan_command.cpp',
  'commands/revert_command.cpp',
  'commands/rewrite_command.cpp',
  'commands/schedule_command.cpp',
  'commands/source_command.cpp',
  'io/console.cpp',
  'io/disk.cpp',
  'io/git.cpp',
  'io/gitignore.cpp',
  'io/output_files.cpp',
  'io/path_patterns.cpp',
  'io/paths.cpp',
  'io/replace_file.cpp',
  'io/thread_pool.cpp',
  'output/github_printer.cpp',
  'output/json_printers.cpp',
  'output/message.cpp',
  'output/printer.cpp',
  'output/schedule_text.cpp',
  'output/text_printer.cpp',
  'planning/input_files.cpp',
  'planning/installed_package.cpp',
  'planning/model_folder.cpp',
  'planning/safetensors_files.cpp',
  'settings/boundary_settings.cpp',
  'settings/parallel_settings.cpp',
  'settings/project.cpp',
  'settings/settings.cpp',
  'settings/settings_table.cpp',
)

# Everything but main(), for the program and the tests.
epweave_dep = declare_dependency(
  dependencies: core_dep,
  link_with: static_library('epweave-cli', cli_sources, dependencies: core_dep),
)

executable(
  'epweave',
  'commands/main.cpp',
  dependencies: epweave_dep,
  link_args: self_contained_link_args,
  install: true,
)
