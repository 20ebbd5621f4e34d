#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "syntax/tree.h"

// Small questions about Python syntax that every pass asks.
namespace epweave {

const Node& unparenthesized(const Node& node);
// The outermost parentheses around the node, or the node itself.
const Node& with_parentheses(const Node& node);

// `name` if the node is `<receiver>.name`, else empty.
std::string_view own_attribute(const Node& node, std::string_view receiver);
// `c` for a call of `a.b.c` or of `c`, else empty.
std::string_view called_name(const Node& call);
// `a` for `a.b.c`, or null if the chain does not start with a name.
const Node* dotted_root(const Node& node);
// Positional and keyword arguments. A bare generator is the only argument.
std::vector<const Node*> arguments_of(const Node& call);
// The call that the node is the callee of, or null.
const Node* call_of(const Node& node);
// The call that the node is a positional argument of, or null.
const Node* call_taking(const Node& node);

bool is_comprehension(const Node& node);
bool is_loop(const Node& node);
bool is_sequence(const Node& node);  // A tuple or list display, or such a target.
bool opens_scope(const Node& node);  // A def, lambda or class.
// Whether an identifier is a variable, and not an attribute's or keyword's name.
bool is_variable(const Node& node);

// The node of this type and span under `root`, or null.
const Node* node_at(const Node& root, Span span, std::string_view type);
// The statement, directly in some block, that holds the node.
const Node& statement_of(const Node& node);
// Whether control never runs off the end of the block or statement.
bool always_exits(const Node& node);
// Nodes of these types under `root`, outside nested scopes.
std::vector<const Node*> find_in_scope(const Node& root,
                                       std::initializer_list<std::string_view> types);

// The node's text on one line, in backquotes, cut to a length that suits a message.
std::string quoted(const Node& node);

// The runs of letters, digits and underscores in `text[span]`.
std::vector<Span> words_in(std::string_view text, Span span);

}  // namespace epweave
