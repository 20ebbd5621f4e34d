project(
  'epweave',
  'c',
  'cpp',
  version: '0.1.0',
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

# Each library: a header that shows it is there, and its package for apt, dnf and conda-forge.
libraries = {
  're2': ['re2/re2.h', 'libre2-dev', 're2-devel', 're2'],
  'CLI11': ['CLI/CLI.hpp', 'libcli11-dev', 'cli11-devel', 'cli11'],
  'nlohmann-json': ['nlohmann/json.hpp', 'nlohmann-json3-dev', 'json-devel', 'nlohmann_json'],
  'toml++': ['toml++/toml.h', 'libtomlplusplus-dev', 'tomlplusplus-devel', 'tomlplusplus'],
}
if get_option('tests')
  libraries += {'doctest': ['doctest/doctest.h', 'doctest-dev', 'doctest-devel', 'doctest']}
endif

# Static where the system has it so, which leaves the program needing only libc and libm.
static_re2 = cpp.find_library('re2', static: true, required: false).found()
re2_dep = dependency(
  're2',
  static: static_re2,
  include_type: 'system',
  method: 'pkg-config',
  required: false,
)
missing = []
apt = []
dnf = []
conda = []
if not re2_dep.found() and not find_program('pkg-config', 'pkgconf', required: false).found()
  missing += 'pkg-config'
  apt += 'pkg-config'
  dnf += 'pkgconf-pkg-config'
  conda += 'pkg-config'
endif
foreach name, library : libraries
  if not cpp.has_header(library[0], dependencies: re2_dep) or (name == 're2' and not re2_dep.found())
    missing += name
    apt += library[1]
    dnf += library[2]
    conda += library[3]
  endif
endforeach
if missing.length() > 0
  error(
    '\n  '.join(
      'epweave cannot be built without ' + ', '.join(missing) + '. Run one of these, then try again:',
      'sudo apt-get install ' + ' '.join(apt),
      'sudo dnf install ' + ' '.join(dnf),
      'conda install -c conda-forge cxx-compiler ' + ' '.join(conda),
    ),
  )
endif
toml_dep = declare_dependency(compile_args: ['-DTOML_HEADER_ONLY=1'])
threads_dep = dependency('threads')

self_contained_link_args = []
if static_re2 and get_option('b_sanitize') == 'none'
  self_contained_link_args = cpp.get_supported_link_arguments('-static-libstdc++', '-static-libgcc')
endif

subdir('grammars')
subdir('rules')
subdir('src')
if get_option('tests')
  subdir('tests/cpp')
  subdir('tests/fuzz')
endif
