#include "syntax/regrouping.h"

#include <utility>

namespace epweave {
namespace {

// The tree is still being built, and owns its nodes.
Node& editable(const Node* node) { return *const_cast<Node*>(node); }

void adopt_children(Node& node) {
  for (const Node* child : node.children) editable(child).parent = &node;
}

// Turns outer(inner(…, operand), …) into inner(…, outer(operand, …)), or its mirror image.
void rotate(Node& outer, bool inner_is_first, std::string_view source) {
  const Node*& in_outer = inner_is_first ? outer.children.front() : outer.children.back();
  Node& inner = editable(in_outer);
  const Node*& in_inner = inner_is_first ? inner.children.back() : inner.children.front();
  Node& operand = editable(in_inner);

  // The two trade contents, so that `outer` keeps its place in its parent.
  std::swap(in_outer, in_inner);
  std::swap(inner.field, operand.field);
  std::swap(outer.type, inner.type);
  outer.shape.swap(inner.shape);
  outer.children.swap(inner.children);
  inner.span = inner_is_first ? Span{operand.span.begin, outer.span.end}
                              : Span{outer.span.begin, operand.span.end};
  inner.text = inner.span.of(source);
  adopt_children(outer);
  adopt_children(inner);
}

}  // namespace

void regroup(Node& node, std::string_view source) {
  if (!node.is({"conditional_expression", "lambda"})) return;
  if (node.children.front()->is("named_expression")) {
    rotate(node, /*inner_is_first=*/true, source);
    regroup(editable(node.children.back()), source);
  } else if (node.children.back()->is("as_pattern")) {
    rotate(node, /*inner_is_first=*/false, source);
  }
}

}  // namespace epweave
