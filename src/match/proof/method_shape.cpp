#include "match/proof/method_shape.h"

#include <algorithm>

#include "contract/error.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

[[noreturn]] void refuse_method(const FunctionInfo& function, const Node& node,
                                std::string_view why) {
  throw Refusal(codes::kMethodShape, node.span.begin, concat('`', function.name, "` ", why));
}

}  // namespace

void check_wrappable(const FunctionInfo& function, const BlockContract& earlier) {
  if (std::ranges::find(earlier.methods, function.name, &MethodContract::name) !=
      earlier.methods.end()) {
    refuse_method(function, *function.node, "is defined twice");
  }
  if (function.node->shape.starts_with("async"))
    refuse_method(function, *function.node, "is a coroutine");
  for (const Node* node : find_in_scope(function.body(), {"yield"}))
    refuse_method(function, *node, "is a generator");
  // Such a line is itself edited, which a split method does not allow for.
  const Node* install = find_node(function.body(), [](const Node& node) {
    return node.is("assignment") && node.get("left").text.ends_with("forward") &&
           node.text.find("MethodType") != std::string_view::npos;
  });
  if (install != nullptr) refuse_method(function, *install, "binds a `forward`");
}

void check_copyable(const FunctionInfo& function, const Flow& flow) {
  walk(function.body(), [&](const Node& node) {
    if (node.is("class_definition")) refuse_method(function, node, "defines a class");
    if (node.is("call") &&
        is_one_of(node.get("function").text, {"locals", "vars", "eval", "exec"})) {
      refuse_method(function, node, "reaches its variables by name");
    }
    return true;
  });
  for (const Binding& binding : flow.bindings()) {
    if (binding.kind != Binding::Kind::kParameter && binding.target->text == function.receiver) {
      refuse_method(function, *binding.target, "rebinds its own first parameter");
    }
  }
}

}  // namespace epweave
