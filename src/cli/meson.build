configure_file(
  input: 'version.h.in',
  output: 'version.h',
  configuration: {'VERSION': meson.project_version()},
)

cli_sources = files(
  'boundary_settings.cpp',
  'build_report.cpp',
  'command.cpp',
  'console.cpp',
  'disk.cpp',
  'excerpt.cpp',
  'explain_command.cpp',
  'file_pass.cpp',
  'github_printer.cpp',
  'gitignore.cpp',
  'json_printers.cpp',
  'model_folder.cpp',
  'output_files.cpp',
  'package_copy.cpp',
  'parallel.cpp',
  'parallel_settings.cpp',
  'path_patterns.cpp',
  'paths.cpp',
  'pipeline.cpp',
  'plan_command.cpp',
  'plan_file.cpp',
  'printer.cpp',
  'process.cpp',
  'project.cpp',
  'published_folder.cpp',
  'records_file.cpp',
  'replace_file.cpp',
  'revert_command.cpp',
  'rewrite_command.cpp',
  'safetensors_files.cpp',
  'schedule_command.cpp',
  'schedule_text.cpp',
  'settings.cpp',
  'settings_table.cpp',
  'source_command.cpp',
  'sources.cpp',
  'suggest.cpp',
  'summary.cpp',
  'text_printer.cpp',
  'unmatched.cpp',
)

# Everything but main(), for the program and the tests.
epweave_dep = declare_dependency(
  dependencies: core_dep,
  link_with: static_library('epweave-cli', cli_sources, dependencies: core_dep),
)

executable(
  'epweave',
  'main.cpp',
  dependencies: epweave_dep,
  link_args: self_contained_link_args,
  install: true,
)
