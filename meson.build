project(
  'epweave',
  'c',
  'cpp',
  version: '0.2.0',
  meson_version: '>=1.1',
  default_options: [
    'cpp_std=c++20',
    'c_std=c11',
    'warning_level=2',
    'optimization=2',
    'debug=false',
    'b_staticpic=false',
    # Most of a file's compile time goes to headers, and every install of the hook compiles.
    'unity=on',
    'unity_size=20',
  ],
)

fs = import('fs')
python = import('python').find_installation(pure: true)
cpp = meson.get_compiler('cpp')

# The system's copy of a library serves if it is new enough. grammars/ fetches the others.
header_libraries = {
  'CLI11': ['CLI/Version.hpp', 'CLI11_VERSION_MAJOR * 100 + CLI11_VERSION_MINOR >= 201'],
  'nlohmann-json': [
    'nlohmann/json_fwd.hpp',
    'NLOHMANN_JSON_VERSION_MAJOR * 100 + NLOHMANN_JSON_VERSION_MINOR >= 311',
  ],
  'toml++': ['toml++/toml.h', 'TOML_LIB_MAJOR * 100 + TOML_LIB_MINOR >= 303'],
}
use_system = get_option('system_libraries')
to_fetch = ['tree-sitter']
foreach name, check : header_libraries
  trial = '#include <@0@>\n#if !(@1@)\n#error\n#endif'.format(check[0], check[1])
  if not (use_system and cpp.compiles(trial, name: name))
    to_fetch += name
  endif
endforeach

threads_dep = dependency('threads')
toml_dep = declare_dependency(compile_args: ['-DTOML_HEADER_ONLY=1'])

# Static where the system has it so, which leaves the program needing only libc and libm.
static_re2 = use_system and cpp.find_library('re2', static: true, required: false).found()
re2_dep = dependency(
  use_system and meson.can_run_host_binaries() ? 're2' : '',
  static: static_re2,
  include_type: 'system',
  method: 'pkg-config',
  required: false,
)
# It is run, since a shared one in a private prefix would link, and then not be found.
trial = '#include <re2/re2.h>\nint main() { return RE2::PartialMatch("a", "a") ? 0 : 1; }'
if not re2_dep.found() or cpp.run(trial, dependencies: [re2_dep, threads_dep], name: 'RE2').returncode() != 0
  to_fetch += 'RE2'
  static_re2 = true
endif

self_contained_link_args = []
if static_re2 and host_machine.system() == 'linux' and get_option('b_sanitize') == 'none'
  # Fedora and RHEL keep the static C++ library in a package of its own.
  wanted = ['-static-libstdc++', '-static-libgcc']
  if cpp.links('#include <string>\nint main() { return std::stoi("0"); }', args: wanted)
    self_contained_link_args = wanted
  endif
endif

subdir('grammars')
subdir('rules')
subdir('src')
if get_option('tests')
  subdir('tests/cpp')
  subdir('tests/fuzz')
endif
