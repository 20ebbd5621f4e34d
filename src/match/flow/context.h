#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "match/flow/flow.h"
#include "match/rules/vocabulary.h"
#include "syntax/source_index.h"

namespace epweave {

// What the file shows of a class, with what it inherits from other classes of the file.
struct ClassContext {
  const SourceIndex& index;
  const Vocabulary& vocabulary;
  std::map<std::string_view, const FunctionInfo*> methods;
  std::map<std::string_view, std::vector<const Node*>> attributes;
  bool is_container = false;  // A bare `self` then means the experts, not all of its state.
};

struct Callee {
  enum class Kind : std::uint8_t {
    kLibrary,    // torch.where(...), len(...)
    kMethod,     // value.view(...)
    kDefined,    // A method of the class, or a function of the file.
    kSubmodule,  // self.norm(...), self.gates[i](...)
    kUnknown,
  };

  Kind kind = Kind::kUnknown;
  std::string_view name;
  const Node* object = nullptr;  // The method's receiver, the submodule, or the unknown callable.
  const FunctionInfo* function = nullptr;
};

Callee callee_of(const Node& call, const Flow& flow, const ClassContext& context);

// The values passed to a call, without their keywords.
std::vector<const Node*> argument_values(const Node& call);

}  // namespace epweave
