#include "syntax/tree.h"

#include <flat_tree.h>

#include <algorithm>
#include <ranges>
#include <span>

#include "contract/error.h"
#include "syntax/bounds.h"
#include "syntax/parse.h"
#include "syntax/regrouping.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::size_t kBytesForEachInputByte = 128;  // About what the nodes take.

struct GrammarNames {
  std::vector<std::string> symbols;
  std::vector<std::string_view> fields{""};

  GrammarNames() {
    const TSLanguage* grammar = python_grammar();
    while (symbols.size() < ts_language_symbol_count(grammar)) {
      symbols.emplace_back(ts_language_symbol_name(grammar, symbols.size()));
      std::ranges::transform(symbols.back(), symbols.back().begin(), ParserInput::traded);
    }
    while (fields.size() <= ts_language_field_count(grammar)) {
      fields.emplace_back(ts_language_field_name_for_id(grammar, fields.size()));
    }
  }
};

[[noreturn]] void invalid_syntax(std::size_t offset) {
  throw SourceError(codes::kSyntax, offset, "this is not valid Python");
}

}  // namespace

const Node* Node::find(std::string_view field_name) const {
  for (const Node* child : children) {
    if (child->field == field_name) return child;
  }
  return nullptr;
}

const Node& Node::get(std::string_view field_name) const {
  const Node* child = find(field_name);
  if (child == nullptr) invalid_syntax(span.begin);
  return *child;
}

Tree::Tree(std::string_view source, ParserInput input)
    : input_(std::move(input)), memory_(kBytesForEachInputByte * input_.text().size() + 1) {
  const Parse parse(input_.text());
  if (const auto mistake = parse.mistake()) invalid_syntax(input_.in_file(*mistake));
  copy_nodes(source, parse);
  for (Node& node : nodes_ | std::views::reverse) regroup(node, source);
}

void Tree::copy_nodes(std::string_view source, const Parse& parse) {
  static const GrammarNames names;
  std::uint32_t count = 0;
  const FlatNode* first = flatten_tree(parse.root(), &count);  // Its memory is the parse's.
  std::vector<Node*> open;
  for (const FlatNode& raw : std::span(first, count)) {
    open.resize(raw.depth);
    if (!raw.named) {
      open.back()->shape += names.symbols[raw.symbol];
      continue;
    }
    Node& node = nodes_.emplace_back(memory_);
    node.type = names.symbols[raw.symbol];
    node.field = names.fields[raw.field];
    node.span = {input_.in_file(raw.begin), input_.in_file(raw.end)};
    node.text = node.span.of(source);

    if (open.size() > limits::kTreeDepth) {
      throw SourceError(codes::kLimit, node.span.begin,
                        concat("syntax nests more than ", limits::kTreeDepth, " deep"));
    }
    if (!open.empty()) {
      node.parent = open.back();
      if (open.back()->children.empty()) open.back()->children.reserve(2);
      open.back()->children.push_back(&node);
      open.back()->shape += '$';
    }
    open.push_back(&node);
  }
}

}  // namespace epweave
