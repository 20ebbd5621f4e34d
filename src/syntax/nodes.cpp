#include "syntax/nodes.h"

#include <algorithm>

#include "text/strings.h"

namespace epweave {

const Node& unparenthesized(const Node& node) {
  const Node* inner = &node;
  while (inner->is("parenthesized_expression")) inner = inner->children.front();
  return *inner;
}

const Node& with_parentheses(const Node& node) {
  const Node* outer = &node;
  while (outer->parent->is("parenthesized_expression")) outer = outer->parent;
  return *outer;
}

std::string_view own_attribute(const Node& node, std::string_view receiver) {
  if (!node.is("attribute") || unparenthesized(node.get("object")).text != receiver) return {};
  return node.get("attribute").text;
}

std::string_view called_name(const Node& call) {
  const Node& callee = unparenthesized(call.get("function"));
  if (callee.is("attribute")) return callee.get("attribute").text;
  return callee.is("identifier") ? callee.text : std::string_view();
}

const Node* dotted_root(const Node& node) {
  const Node* root = &unparenthesized(node);
  while (root->is("attribute")) root = &unparenthesized(root->get("object"));
  return root->is("identifier") ? root : nullptr;
}

std::vector<const Node*> arguments_of(const Node& call) {
  const Node& arguments = call.get("arguments");
  if (!arguments.is("argument_list")) return {&arguments};
  return {arguments.children.begin(), arguments.children.end()};
}

const Node* call_of(const Node& node) {
  const Node& outer = with_parentheses(node);
  return outer.field == "function" ? outer.parent : nullptr;
}

const Node* call_taking(const Node& node) {
  const Node& outer = with_parentheses(node);
  if (outer.field == "arguments") return outer.parent;
  const bool listed = outer.parent->is("argument_list") && outer.parent->parent->is("call");
  return listed ? outer.parent->parent : nullptr;
}

bool is_comprehension(const Node& node) {
  return node.is({"list_comprehension", "set_comprehension", "dictionary_comprehension",
                  "generator_expression"});
}

bool is_loop(const Node& node) { return node.is({"for_statement", "while_statement"}); }

bool is_sequence(const Node& node) {
  return node.is(
      {"tuple", "list", "expression_list", "pattern_list", "tuple_pattern", "list_pattern"});
}

bool opens_scope(const Node& node) {
  return node.is({"function_definition", "lambda", "class_definition"});
}

bool is_variable(const Node& node) {
  return node.is("identifier") && node.field != "attribute" &&
         !(node.field == "name" && node.parent->is("keyword_argument"));
}

const Node* node_at(const Node& root, Span span, std::string_view type) {
  const Node* node = &root;
  while (node->span != span || !node->is(type)) {
    const auto next = std::ranges::lower_bound(node->children, span.end, {},
                                               [](const Node* child) { return child->span.end; });
    if (next == node->children.end()) return nullptr;
    node = *next;
  }
  return node;
}

const Node& statement_of(const Node& node) {
  const Node* statement = &node;
  while (!statement->parent->is({"block", "module"})) statement = statement->parent;
  return *statement;
}

bool always_exits(const Node& node) {
  if (node.is("block")) return !node.children.empty() && always_exits(*node.children.back());
  if (node.is("else_clause")) return always_exits(node.get("body"));
  if (node.is("elif_clause")) return always_exits(node.get("consequence"));
  if (node.is("if_statement")) {
    return node.children.back()->is("else_clause") &&
           std::ranges::all_of(node.children, [](const Node* part) {
             return part->field == "condition" || always_exits(*part);
           });
  }
  return node.is({"return_statement", "raise_statement", "continue_statement", "break_statement"});
}

std::vector<const Node*> find_in_scope(const Node& root,
                                       std::initializer_list<std::string_view> types) {
  std::vector<const Node*> found;
  walk(root, [&](const Node& node) {
    if (node.is(types)) found.push_back(&node);
    return !opens_scope(node);
  });
  return found;
}

std::string quoted(const Node& node) {
  constexpr std::size_t kLongest = 60;
  std::string line;
  for (const char byte : node.text) {
    const bool continues_character = (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U;
    if (line.size() >= kLongest && !continues_character) return concat('`', line, "...`");
    if (static_cast<unsigned char>(byte) > ' ') {
      line += byte;
    } else if (!line.ends_with(' ')) {
      line += ' ';
    }
  }
  return concat('`', line, '`');
}

std::vector<Span> words_in(std::string_view text, Span span) {
  std::vector<Span> words;
  for (std::size_t at = span.begin; at < span.end; ++at) {
    const std::size_t begin = at;
    while (at < span.end && is_word_byte(text[at])) ++at;
    if (at > begin) words.push_back({begin, at});
  }
  return words;
}

}  // namespace epweave
