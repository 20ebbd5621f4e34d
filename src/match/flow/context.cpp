#include "match/flow/context.h"

#include "syntax/nodes.h"

namespace epweave {

Callee callee_of(const Node& call, const Flow& flow, const ClassContext& context) {
  using Kind = Callee::Kind;
  const Node& callee = unparenthesized(call.get("function"));
  const std::string_view name = called_name(call);
  const Vocabulary& known = context.vocabulary;

  const Node* holder = &callee;
  while (holder->is("subscript")) holder = &unparenthesized(holder->get("value"));
  if (const auto own = own_attribute(*holder, flow.function().receiver); !own.empty()) {
    if (context.attributes.contains(own)) return {Kind::kSubmodule, name, holder};
    if (const auto method = context.methods.find(own); method != context.methods.end()) {
      return {Kind::kDefined, name, &holder->get("object"), method->second};
    }
    return {Kind::kUnknown, name, &holder->get("object")};
  }

  const Node* root = dotted_root(callee);
  if (root == nullptr || flow.is_local(root->text)) {
    if (callee.is("attribute")) return {Kind::kMethod, name, &callee.get("object")};
    return {Kind::kUnknown, {}, &callee};
  }
  if (root == &callee) {
    if (const Definition* defined = context.index.module_function_named(name)) {
      return {Kind::kDefined, name, nullptr, &context.index.function_info(*defined)};
    }
    if (known.is_pure(name) || known.harmless.has(name)) return {Kind::kLibrary, name};
  } else if (known.namespaces.has(root->text)) {
    return {Kind::kLibrary, name};
  }
  return {Kind::kUnknown, name, root};
}

std::vector<const Node*> argument_values(const Node& call) {
  std::vector<const Node*> values = arguments_of(call);
  for (const Node*& value : values) {
    if (value->is({"keyword_argument", "dictionary_splat"})) value = value->children.back();
  }
  return values;
}

}  // namespace epweave
