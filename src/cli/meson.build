configure_file(
  input: 'version.h.in',
  output: 'version.h',
  configuration: {'VERSION': meson.project_version()},
)

# What io/platform.cpp uses beyond POSIX, each with its header.
features = []
foreach name, header : {
  'O_TMPFILE': 'fcntl.h',
  '_NSGetExecutablePath': 'mach-o/dyld.h',
  'fcopyfile': 'copyfile.h',
  'listxattr': 'sys/xattr.h',
  'pipe2': 'unistd.h',
  'renameat2': 'stdio.h',
  'renamex_np': 'stdio.h',
  'sched_getaffinity': 'sched.h',
}
  if cpp.has_header_symbol(header, name)
    features += '-DHAVE_' + name.strip('_').to_upper()
  endif
endforeach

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
  'io/python.cpp',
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

cli_library = static_library('epweave-cli', cli_sources, dependencies: core_dep)

# Everything but main(), for the program and the tests.
epweave_dep = declare_dependency(
  dependencies: core_dep,
  link_with: [
    cli_library,
    static_library('epweave-platform', 'io/platform.cpp', cpp_args: features, dependencies: core_dep),
  ],
)

program = executable(
  'epweave',
  'commands/main.cpp',
  dependencies: epweave_dep,
  link_args: self_contained_link_args,
  install: true,
)

if get_option('tests')
  # The same program with none of the features, to test the fallbacks.
  executable(
    'epweave-posix',
    'io/platform.cpp',
    dependencies: core_dep,
    link_args: self_contained_link_args,
    link_with: cli_library,
    objects: program.extract_all_objects(recursive: false),
  )
endif
