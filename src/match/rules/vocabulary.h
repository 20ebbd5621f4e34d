#pragma once

#include <string>
#include <string_view>

namespace epweave {

// Names separated by white space. Searched as text: there are few look-ups, and start-up is free.
class NameList {
 public:
  NameList() = default;
  explicit NameList(std::string_view names) : names_(' ' + std::string(names) + ' ') {
    for (char& byte : names_) byte = byte == '\n' ? ' ' : byte;
  }

  [[nodiscard]] bool has(std::string_view name) const {
    return !name.empty() && names_.find(' ' + std::string(name) + ' ') != std::string::npos;
  }

 private:
  std::string names_;
};

// What is known about torch and Python by name. rules/vocabulary.toml explains each list.
struct Vocabulary {
  NameList namespaces;
  NameList metadata;
  NameList scalars;
  NameList fresh;
  NameList like;
  NameList views;
  NameList containers;
  NameList mutators;
  NameList harmless;
  NameList walkers;
  NameList exchanges;
  NameList collectives;
  NameList labels;
  NameList modes;

  // Whether a function or method of this name is known to leave its arguments alone.
  [[nodiscard]] bool is_pure(std::string_view name) const {
    return fresh.has(name) || views.has(name) || scalars.has(name) || like.has(name) ||
           containers.has(name) || metadata.has(name);
  }
};

}  // namespace epweave
