#include "rewrite/class_editor.h"

#include <algorithm>

#include "contract/error.h"
#include "rewrite/branch.h"
#include "rewrite/source_format.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

std::string plain_name_for(std::string_view method) {
  const std::size_t begin = std::min(method.find_first_not_of('_'), method.size());
  const std::size_t end = std::max(begin, method.find_last_not_of('_') + 1);
  return concat('_', method.substr(begin, end - begin), "_impl");
}

std::string own_name_for(std::string_view method, std::string_view class_name) {
  std::string name = plain_name_for(method) + '_';
  for (const char byte : class_name) name += to_lower(byte);
  return name;
}

bool mentions(const Node& root, std::string_view name) {
  return find_node(root, [&](const Node& node) {
           return node.is("identifier") && node.text == name;
         }) != nullptr;
}

bool has_member(const Definition& definition, std::string_view name) {
  return std::ranges::find(definition.members, name, &Definition::name) != definition.members.end();
}

}  // namespace

bool ClassEditor::looks_rewritten(const SourceIndex& index, const Definition& definition) {
  const auto lines =
      std::span(index.lines())
          .subspan(definition.header_line, definition.end_line - definition.header_line);
  const auto in_header = [&](const LogicalLine& line) {
    return line.depth == lines.front().depth + 1 &&
           line.code.of(index.masked()).starts_with(format::kVersionAttribute);
  };
  return std::ranges::any_of(lines, in_header) ||
         std::ranges::any_of(definition.members, [&](const Definition* member) {
           return find_marker(index, *member).has_value();
         });
}

ClassEditor::ClassEditor(const SourceIndex& index, const Definition& definition)
    : index_(index), info_(index.class_info(definition)), header_(index, info_), original_(info_) {
  find_splits();
  original_.methods.clear();
  for (const FunctionInfo& method : info_.methods) {
    if (std::ranges::find(splits_, &method, &Split::wrapper) != splits_.end()) continue;
    original_.methods.push_back(method);
    const auto split = std::ranges::find(splits_, &method, &Split::original);
    if (split != splits_.end()) original_.methods.back().name = split->wrapper->name;
  }
  std::erase_if(original_.attributes, [&](const AttributeAssignment& assignment) {
    return std::ranges::any_of(splits_, [&](const Split& split) {
      return split.wrapper->node->contains(*assignment.value);
    });
  });
}

void ClassEditor::find_splits() {
  for (const FunctionInfo& method : info_.methods) {
    const auto marker = find_marker(index_, *method.definition);
    if (!marker) continue;
    const FunctionInfo* original = info_.method(marker->original);
    if (std::ranges::find(splits_, original, &Split::original) != splits_.end()) original = nullptr;
    check_split(index_, splits_.emplace_back(Split{&method, original, marker}));
  }
  // The header still tells of a wrapper whose marker, or whole self, was deleted.
  for (const RegionSummary& entry : standing().regions) {
    if (split_of(entry.method) != nullptr) continue;
    const FunctionInfo* wrapper = info_.method(entry.method);
    const FunctionInfo* original = info_.method(own_name_for(entry.method, info_.definition->name));
    if (original == nullptr) original = info_.method(plain_name_for(entry.method));
    if (original == nullptr ||
        std::ranges::find(splits_, original, &Split::original) != splits_.end())
      continue;
    if (wrapper == nullptr) {
      throw Refusal(codes::kBrokenSplit, original->node->span.begin,
                    concat('`', original->name, "` has lost its wrapper `", entry.method, '`'));
    }
    if (mentions(*wrapper->node, format::kToggle))
      splits_.push_back({wrapper, original, std::nullopt});
  }
}

const Split* ClassEditor::split_of(std::string_view method) const {
  const auto found =
      std::ranges::find(splits_, method, [](const Split& split) { return split.wrapper->name; });
  return found == splits_.end() ? nullptr : &*found;
}

// A parent's wrapper calls `self._forward_impl`, and must not land in this class's original.
bool ClassEditor::can_collide(std::string_view method, std::string_view name) const {
  if (is_one_of(name, {"_call_impl", "_wrapped_call_impl", "_compiled_call_impl"}))
    return true;  // nn.Module's
  const Split* split = split_of(method);
  const bool calls_parent = find_node(*info_.node, [&](const Node& node) {
                              if (node.is("identifier") && node.text == name)
                                return split == nullptr;
                              if (!node.is("attribute") || node.get("attribute").text != method)
                                return false;
                              const Node& object = node.get("object");
                              return (object.is("call") && called_name(object) == "super") ||
                                     std::ranges::any_of(info_.bases, [&](const Node* base) {
                                       return base->text == object.text;
                                     });
                            }) != nullptr;
  if (calls_parent) return true;
  const Definition* self = info_.definition;
  for (const Definition* ancestor : index_.lineage(*self)) {
    if (ancestor != self && (has_member(*ancestor, method) || has_member(*ancestor, name)))
      return true;
  }
  // Nor may a subclass's own method of that name take the place of ours.
  return split == nullptr &&
         std::ranges::any_of(index_.definitions(), [&](const Definition& other) {
           if (other.name != name || other.parent == nullptr || !other.parent->is_class ||
               looks_rewritten(index_, *other.parent)) {
             return false;
           }
           const auto lineage = index_.lineage(*other.parent);
           return std::ranges::find(lineage, self) != lineage.end();
         });
}

std::string ClassEditor::name_for_original(const FunctionInfo& method) const {
  std::string name = plain_name_for(method.name);
  const Split* split = split_of(method.name);
  if (split != nullptr && split->original->name != name) return std::string(split->original->name);
  // `moe` and `_moe` would both become `_moe_impl`.
  const bool shared = std::ranges::any_of(original_.methods, [&](const FunctionInfo& other) {
    return other.name < method.name && plain_name_for(other.name) == name;
  });
  if (!shared && !can_collide(method.name, name)) return name;
  name = own_name_for(method.name, info_.definition->name);
  if (shared) name += concat('_', method.definition->header_line - info_.definition->header_line);
  while (mentions(*info_.node, name)) name += '_';
  return name;
}

const FunctionInfo& ClassEditor::method_for(const MethodContract& contract) const {
  return *std::ranges::find(original_.methods, contract.offset,
                            [](const FunctionInfo& method) { return method.node->span.begin; });
}

Wrapper ClassEditor::wrapper_for(const FunctionInfo& method, const MethodContract& contract,
                                 const std::string& original) const {
  const Layout layout = layout_of(index_, method);
  return make_wrapper(index_, method, layout,
                      {.original = original,
                       .condition = concat(method.receiver, '.', format::kToggle),
                       .branch = print_branch(index_, method, contract, layout, original),
                       .fallback = concat(method.receiver, '.', original),
                       .arguments = forwarded_arguments(method, 1)});
}

void ClassEditor::check_names_are_free() const {
  const Node* taken = find_node(*info_.node, [&](const Node& node) {
    if (!node.is("identifier") ||
        !is_one_of(node.text, {format::kToggle, format::kBoundary, format::kRegionsAttribute})) {
      return false;
    }
    const Node& target = node.field == "attribute" ? *node.parent : node;
    const bool in_class_body = statement_of(node).parent->parent == info_.node;
    const bool defined =
        target.field == "left" && target.parent->is("assignment") && &target != &node;
    return defined ||
           (in_class_body && !header_.exists() && is_one_of(node.field, {"left", "name"}));
  });
  if (taken != nullptr) {
    throw Refusal(codes::kNameTaken, taken->span.begin,
                  concat("the class sets ", quoted(*taken), " itself"));
  }
}

Change ClassEditor::apply(const BlockContract& block) const {
  check_names_are_free();
  Change change;
  change.hand_edit = header_.edited();
  bool regenerated = false;
  for (const MethodContract& contract : block.methods) {
    const FunctionInfo& method = method_for(contract);
    const std::string name = name_for_original(method);
    const Wrapper fresh = wrapper_for(method, contract, name);
    const Split* split = split_of(method.name);
    if (split == nullptr) {
      regenerated = true;
      change.edits.push_back(split_function(index_, method, fresh, name));
      continue;
    }
    check_undecorated(*split);
    const Freshness state = freshness(index_, *split, &fresh);
    if (state == Freshness::kCurrent) continue;
    if (state == Freshness::kOldMarker) {
      change.edits.push_back(replace_marker(*split, fresh));
      continue;
    }
    regenerated = true;
    if (state == Freshness::kEdited) change.hand_edit = split->wrapper->node;
    change.edits.push_back(replace_wrapper(index_, *split, fresh));
    if (name != split->original->name) {
      check_unreferenced(index_, *split, info_.definition->span, {});
      change.edits.push_back({split->original->definition->name_span, name});
    }
  }
  for (const Split& split : splits_) {
    if (std::ranges::find(block.methods, split.wrapper->name, &MethodContract::name) !=
        block.methods.end())
      continue;
    if (freshness(index_, split, nullptr) == Freshness::kEdited)
      change.hand_edit = split.wrapper->node;
    check_unreferenced(index_, split, info_.definition->span, {});
    unsplit(index_, split, change.edits);
  }
  // First, since the header and a wrapper can be inserted at one place.
  std::vector<Edit> header;
  header_.write(block, regenerated, header);
  change.edits.insert(change.edits.begin(), header.begin(), header.end());
  change.settle(header_.exists() || !splits_.empty());
  return change;
}

Change ClassEditor::revert(const BlockContract& block) const {
  Change change;
  change.hand_edit = header_.edited();
  for (const Split& split : splits_) {
    std::optional<Wrapper> fresh;
    const auto contract =
        std::ranges::find(block.methods, split.wrapper->name, &MethodContract::name);
    if (contract != block.methods.end()) {
      fresh = wrapper_for(method_for(*contract), *contract, std::string(split.original->name));
    }
    if (freshness(index_, split, fresh ? &*fresh : nullptr) == Freshness::kEdited) {
      change.hand_edit = split.wrapper->node;
    }
    check_unreferenced(index_, split, info_.definition->span, {});
  }
  undo(change.edits);
  change.state = change.hand_edit != nullptr ? BlockState::kEdited : BlockState::kObsolete;
  return change;
}

void ClassEditor::undo(std::vector<Edit>& edits) const {
  header_.remove(edits);
  for (const Split& split : splits_) unsplit(index_, split, edits);
}

}  // namespace epweave
