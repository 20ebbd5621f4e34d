#pragma once

#include <map>
#include <string>
#include <vector>

#include "match/flow/context.h"

namespace epweave {

// The code that makes a class's attributes, followed through variables and the file's functions.
// Texts are masked, with one piece a line.
class Origins {
 public:
  explicit Origins(const ClassContext& context) : context_(context) {}

  // Each value that is assigned to the attribute, and what that stands for.
  [[nodiscard]] const std::string& constructor(std::string_view attribute) const;
  // What the loops run over that make its members.
  [[nodiscard]] std::string loops(std::string_view attribute) const;

 private:
  [[nodiscard]] std::vector<const Node*> values_of(std::string_view attribute) const;
  void follow(const Node& value, int depth, std::vector<const Node*>& found) const;
  [[nodiscard]] std::vector<const Node*> results_of(const Node& value) const;

  const ClassContext& context_;
  mutable std::map<std::string, std::string, std::less<>> constructors_;
};

}  // namespace epweave
