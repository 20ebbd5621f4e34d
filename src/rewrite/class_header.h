#pragma once

#include <string>
#include <vector>

#include "contract/block.h"
#include "syntax/source_index.h"
#include "text/edit.h"

namespace epweave {

// The class attributes that hold the toggle and describe the class to the runtime.
class ClassHeader {
 public:
  // Reads the header, if there is one. Throws Refusal if it is of a newer format.
  ClassHeader(const SourceIndex& index, const ClassInfo& info);

  [[nodiscard]] bool exists() const { return !statements_.empty(); }
  [[nodiscard]] StandingFacts standing() const;
  // A statement that is no longer as it was generated, or null.
  [[nodiscard]] const Node* edited() const;

  // Adds nothing if the header is current. One without the line for type checkers is, unless the
  // class is being `regenerated` anyway.
  void write(const BlockContract& block, bool regenerated, std::vector<Edit>& edits) const;
  void remove(std::vector<Edit>& edits) const;

 private:
  [[nodiscard]] std::vector<std::string> lines_for(const BlockContract& block) const;
  [[nodiscard]] bool says(const std::vector<std::string>& lines) const;
  [[nodiscard]] std::string with_comments(const std::string& text) const;
  [[nodiscard]] const LogicalLine& line_of(const Node& statement) const;

  const SourceIndex& index_;
  const ClassInfo& info_;
  std::vector<const Node*> statements_;
  const Node* own_constants_ = nullptr;
  bool own_boundary_ = false;
};

}  // namespace epweave
