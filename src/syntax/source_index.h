#pragma once

#include <deque>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "syntax/lexer.h"
#include "syntax/tree.h"

namespace epweave {

// A class or function at any depth, found from lines alone.
struct Definition {
  bool is_class = false;
  std::string_view name;
  Span name_span;
  Span span;                    // Whole lines, from its first decorator through its last statement.
  std::size_t header_line = 0;  // Index of the logical line with `def` or `class`.
  std::size_t end_line = 0;     // One past its last logical line.
  const Definition* parent = nullptr;
  std::vector<const Definition*> members;

  [[nodiscard]] std::string qualified_name() const;
};

struct Parameter {
  enum class Kind : std::uint8_t { kPositional, kVarPositional, kKeywordOnly, kVarKeyword };
  Kind kind = Kind::kPositional;
  const Node* name = nullptr;
  const Node* node = nullptr;  // With its annotation and default.
};

struct FunctionInfo {
  std::string_view name;
  const Definition* definition = nullptr;
  const Tree* tree = nullptr;
  const Node* node = nullptr;
  const Node* docstring = nullptr;  // The statement.
  std::vector<const Node*> decorators;
  std::vector<Parameter> parameters;
  // The first parameter, unless the function is a static or class method or has none.
  std::string_view receiver;

  [[nodiscard]] const Node& body() const { return node->get("body"); }
};

// `self.name = value` in some method.
struct AttributeAssignment {
  std::string_view name;
  const Node* value = nullptr;
  std::string_view method;
};

struct ClassInfo {
  const Definition* definition = nullptr;
  const Tree* tree = nullptr;
  const Node* node = nullptr;
  const Node* docstring = nullptr;
  std::vector<const Node*> bases;
  std::vector<FunctionInfo> methods;
  std::vector<AttributeAssignment> attributes;

  // The last definition of that name, as Python would keep it.
  [[nodiscard]] const FunctionInfo* method(std::string_view name) const;
};

// One file's definitions. Lexes at once, and parses a definition only when asked about it. Any
// method may throw SourceError. The source must outlive the index.
class SourceIndex {
 public:
  explicit SourceIndex(std::string_view source);

  [[nodiscard]] std::string_view source() const { return source_; }
  [[nodiscard]] std::string_view masked() const { return lexed_.masked; }
  [[nodiscard]] const std::vector<LogicalLine>& lines() const { return lexed_.lines; }
  [[nodiscard]] const std::deque<Definition>& definitions() const { return definitions_; }

  [[nodiscard]] const Definition* class_named(std::string_view name) const;
  [[nodiscard]] const Definition* module_function_named(std::string_view name) const;
  // The class itself, then those of its ancestors that this file defines. Parses nothing.
  [[nodiscard]] std::vector<const Definition*> lineage(const Definition& definition) const;

  // Refuses at once if parsing all of these would pass the limits.
  void check_size(std::span<const Definition* const> definitions) const;
  [[nodiscard]] const ClassInfo& class_info(const Definition& definition) const;
  [[nodiscard]] const FunctionInfo& function_info(const Definition& definition) const;
  // The logical lines that start in `span`.
  [[nodiscard]] const Tree& parse(Span span) const;

  // The index of the logical line that holds `offset`, or of the last one before it.
  [[nodiscard]] std::size_t line_at(std::size_t offset) const;
  [[nodiscard]] std::string_view indent_of(const LogicalLine& line) const;
  [[nodiscard]] std::span<const Span> comments_in(Span span) const;
  [[nodiscard]] std::span<const Span> hidden_code_in(Span span) const;
  [[nodiscard]] bool inside_string(std::size_t offset) const;
  // Whether an unpacking `*`, which the tree does not show, stands right before the node.
  [[nodiscard]] bool is_starred(const Node& node) const;
  // The node's span with any such star at its start.
  [[nodiscard]] Span with_star(const Node& node) const;

 private:
  void outline();
  [[nodiscard]] FunctionInfo describe_function(const Definition& definition,
                                               const Tree& tree) const;

  std::string_view source_;
  LexedSource lexed_;
  std::deque<Definition> definitions_;
  std::unordered_map<std::string_view, const Definition*> classes_;
  std::unordered_map<std::string_view, const Definition*> module_functions_;
  mutable std::deque<Tree> trees_;
  mutable std::size_t parsed_bytes_ = 0;
  mutable std::map<const Definition*, ClassInfo> class_infos_;
  mutable std::map<const Definition*, FunctionInfo> function_infos_;
};

}  // namespace epweave
