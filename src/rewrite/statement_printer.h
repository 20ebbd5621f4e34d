#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "syntax/source_index.h"

namespace epweave {

// Copies statements to another indentation, with their comments. Multi-line strings keep their
// content, and a body on its header's line gets a line of its own.
class StatementPrinter {
 public:
  StatementPrinter(const SourceIndex& index, std::string unit, std::string newline)
      : index_(index), unit_(std::move(unit)), newline_(std::move(newline)) {}
  StatementPrinter(const StatementPrinter&) = delete;
  StatementPrinter& operator=(const StatementPrinter&) = delete;
  virtual ~StatementPrinter() = default;

  [[nodiscard]] const std::string& output() const { return output_; }
  void line(std::string_view indent, std::string_view text);
  // Prints a statement with the comments above it and after it.
  void copy(const Node& statement, const std::string& indent);

 protected:
  using Renderer = std::function<std::string(const std::string& indent)>;

  // Called for every statement in a nested block.
  virtual void print(const Node& statement, const std::string& indent) { copy(statement, indent); }

  // Wherever `span` would be copied, gives the renderer's text. The outermost one wins.
  void substitute(Span span, Renderer renderer);
  // The text of `span`, for a statement that will stand at `indent`.
  [[nodiscard]] std::string render(Span span, const std::string& indent) const;
  [[nodiscard]] std::string reindented(Span span, const std::string& indent) const;

  void comments_above(const Node& statement, const std::string& indent);
  [[nodiscard]] std::string comment_after(std::size_t code_end) const;
  void copy_without_comments_above(const Node& statement, const std::string& indent);

  [[nodiscard]] const SourceIndex& index() const { return index_; }
  [[nodiscard]] bool at_block_start() const { return at_block_start_; }
  [[nodiscard]] const std::string& unit() const { return unit_; }

 private:
  const SourceIndex& index_;
  std::string unit_;
  std::string newline_;
  std::string output_;
  bool at_block_start_ = true;
  std::vector<std::pair<Span, Renderer>> substitutions_;  // By start, and then longest first.
};

// The offset just past the colon that opens `block`.
std::size_t header_end(const SourceIndex& index, const Node& block);

}  // namespace epweave
