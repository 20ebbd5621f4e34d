#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "contract/boundary.h"

namespace epweave {

// All that is said about one file from outside it.
struct Directions {
  std::string_view path;
  std::span<const Declaration> declarations;
  const Records* records = nullptr;
  const std::vector<Instance>* plan = nullptr;
};

struct RequestedModule {
  Instance instance;  // Its name is "*" when only its class is known.
  std::vector<const Declaration*> declarations;
  const BlockRecord* record = nullptr;
};

// What is asked of one class, or of one function that is bound to instances as their forward.
struct Request {
  std::vector<RequestedModule> modules;
  bool is_function = false;
  bool must_split = false;  // Finding no region in it is an error.

  [[nodiscard]] std::vector<std::string> experts() const;
  // One entry for each module with a contract. Throws Refusal, at `offset`, if they disagree.
  [[nodiscard]] std::vector<BoundModule> bound_modules(std::size_t offset) const;
};

// By the name of the class or function.
using Requests = std::map<std::string, Request, std::less<>>;

Requests requests_for(const Directions& directions);

// The names of the recorded blocks that the plan lacks.
std::vector<std::string> records_missing_from(const std::vector<Instance>& plan,
                                              const Records& records);

}  // namespace epweave
