#include "rewrite/function_editor.h"

#include <algorithm>

#include "contract/error.h"
#include "rewrite/branch.h"
#include "rewrite/description.h"
#include "rewrite/source_format.h"
#include "syntax/nodes.h"
#include "syntax/normal_form.h"
#include "text/lines.h"
#include "text/strings.h"

namespace epweave {
namespace {

// The assignments to the function's own `_ep_` attributes that follow it.
std::span<const LogicalLine> description_after(const SourceIndex& index,
                                               const Definition& function) {
  const std::string prefix = concat(function.name, "._ep_");
  const auto rest = std::span(index.lines()).subspan(function.end_line);
  return {rest.begin(), std::ranges::find_if_not(rest, [&](const LogicalLine& line) {
            return line.code.of(index.source()).starts_with(prefix);
          })};
}

std::string original_name_for(const Definition& function) {
  return concat(function.name, format::kBoundSuffix);
}

std::string commented(const SourceIndex& index, const std::string& statements,
                      std::string_view comment) {
  Draft draft(index, statements);
  for (const LogicalLine& line : draft.lines()) draft.add(line, comment);
  return draft.text();
}

}  // namespace

bool FunctionEditor::looks_rewritten(const SourceIndex& index, const Definition& definition) {
  return definition.parent == nullptr && !definition.is_class &&
         (find_marker(index, definition) || !description_after(index, definition).empty());
}

const Definition* FunctionEditor::original_of(const SourceIndex& index,
                                              const Definition& definition) {
  const Definition* original = index.module_function_named(original_name_for(definition));
  return original != nullptr && looks_rewritten(index, definition) ? original : &definition;
}

FunctionEditor::FunctionEditor(const SourceIndex& index, const Definition& definition,
                               std::span<const Install> installs)
    : index_(index),
      function_(index.function_info(definition)),
      original_name_(original_name_for(definition)) {
  const FunctionInfo& original = index.function_info(*original_of(index, definition));
  if (looks_rewritten(index, definition)) {
    split_ = {&function_, &original, find_marker(index, definition),
              description_after(index, definition)};
    check_split(index, *split_);
  }
  original_.definition = original.definition;
  original_.tree = original.tree;
  original_.node = original.node;
  original_.methods.push_back(original);
  original_.methods.back().name = "forward";
  for (const Install& install : installs) {
    const bool forward = install.attribute->text == "forward";
    if (forward && install.function->text == definition.name) installs_.push_back(install);
    if (!forward && split_ && install.function->text == original_name_) added_.push_back(install);
  }
}

StandingFacts FunctionEditor::standing() const {
  const auto table = [&](std::string_view attribute) {
    for (const LogicalLine& line : description_after(index_, *function_.definition)) {
      const std::string_view code = line.code.of(index_.source());
      if (code.substr(function_.name.size() + 1).starts_with(attribute)) return code;
    }
    return std::string_view();
  };
  return read_description(table(format::kRegionsAttribute), table(format::kBoundariesAttribute));
}

Wrapper FunctionEditor::wrapper_for(const BlockContract& block) const {
  FunctionInfo function = original_.methods.front();
  function.name = function_.name;
  const Layout layout = layout_of(index_, function);
  return make_wrapper(
      index_, function, layout,
      {.original = original_name_,
       // The instance's class need not have the toggle.
       .condition = concat("getattr(", function.receiver, ", \"", format::kToggle, "\", False)"),
       .branch =
           print_branch(index_, function, block.methods.front(), layout, format::kBoundOriginal),
       .fallback = original_name_,
       .arguments = forwarded_arguments(function, 0),
       .class_has_header = false});
}

std::string FunctionEditor::description_for(const BlockContract& block) const {
  const LogicalLine& header = index_.lines()[function_.definition->header_line];
  std::string text;
  for (const std::string& line : description_lines(block, concat(function_.name, '.'))) {
    text += concat(index_.indent_of(header), line, newline_near(index_.source(), header.code.end));
  }
  return text;
}

void FunctionEditor::check_installable() const {
  for (const Definition& other : index_.definitions()) {
    const bool twice =
        other.parent == nullptr && other.name == function_.name && &other != function_.definition;
    const bool taken = (other.name == original_name_ && !split_) ||
                       (other.name == format::kBoundOriginal && other.parent != nullptr &&
                        other.parent->span.of(index_.masked()).find(format::kVersionAttribute) ==
                            std::string_view::npos);
    if (twice || taken) {
      throw Refusal(codes::kNameTaken, other.name_span.begin,
                    concat('`', other.name, "` is also defined here"));
    }
  }
  // Through a rewritten class's own wrapper, such a call would come back to this function.
  const Node* inner = find_node(original_.methods.front().body(), [](const Node& node) {
    return node.is("call") && called_name(node).find("forward") != std::string_view::npos;
  });
  if (inner != nullptr) {
    throw Refusal(codes::kMethodShape, inner->span.begin,
                  concat(quoted(*inner), " may call the forward that this one replaces"));
  }
}

void FunctionEditor::bind_originals(std::vector<Edit>& edits) const {
  const std::string_view source = index_.source();
  std::vector<Install> unused = added_;
  for (const Install& install : installs_) {
    const auto current = [&](const Install& added) {
      return added.line + 1 == install.line &&
             normal_form(index_, *added.object) == normal_form(index_, *install.object);
    };
    if (std::erase_if(unused, current) > 0) continue;
    const LogicalLine& line = *install.line;
    const std::string binding = concat(
        index_.indent_of(line), Span{line.code.begin, install.attribute->span.begin}.of(source),
        format::kBoundOriginal,
        Span{install.attribute->span.end, install.function->span.begin}.of(source), original_name_,
        Span{install.function->span.end, line.code.end}.of(source),
        newline_near(source, line.code.end));
    // mypy does not look into a function that has no annotations.
    const bool checked = line.depth == 0 || index_.masked().find("->") != std::string_view::npos;
    edits.push_back({{line.whole.begin, line.whole.begin},
                     checked ? commented(index_, binding, pragmas::kNewMethod) : binding});
  }
  for (const Install& added : unused) edits.push_back({added.line->whole, ""});
}

Change FunctionEditor::apply(const BlockContract& block) const {
  check_installable();
  Change change;
  Wrapper fresh = wrapper_for(block);
  const std::string description = description_for(block);
  const std::string_view newline = newline_near(index_.source(), function_.node->span.begin);
  fresh.text += concat(newline, newline, commented(index_, description, pragmas::kNewAttribute));
  if (!split_) {
    change.edits.push_back(split_function(index_, function_, fresh, original_name_));
  } else {
    check_undecorated(*split_);
    const Freshness state = freshness(index_, *split_, &fresh);
    if (state == Freshness::kEdited) change.hand_edit = function_.node;
    std::string described;
    for (const LogicalLine& line : split_->trailer)
      described += without_comments(index_, line.code);
    if (state > Freshness::kOldMarker || !same_description(described, description)) {
      change.edits.push_back(replace_wrapper(index_, *split_, fresh));
    } else if (state == Freshness::kOldMarker) {
      change.edits.push_back(replace_marker(*split_, fresh));
    }
  }
  bind_originals(change.edits);
  change.settle(split_.has_value());
  return change;
}

Change FunctionEditor::revert(const BlockContract& block) const {
  Change change;
  if (split_) {
    const auto fresh = block.methods.empty() ? std::nullopt : std::optional(wrapper_for(block));
    if (freshness(index_, *split_, fresh ? &*fresh : nullptr) == Freshness::kEdited)
      change.hand_edit = function_.node;
    std::vector<Span> ours;
    ours.reserve(added_.size());
    for (const Install& added : added_) ours.push_back(added.line->whole);
    check_unreferenced(index_, *split_, {0, index_.source().size()}, ours);
  }
  undo(change.edits);
  change.state = change.hand_edit != nullptr ? BlockState::kEdited : BlockState::kObsolete;
  return change;
}

void FunctionEditor::undo(std::vector<Edit>& edits) const {
  if (!split_) return;
  unsplit(index_, *split_, edits);
  for (const Install& added : added_) {
    // If the user has since removed the install, this may be all that its block holds.
    const bool alone =
        std::ranges::find(installs_, added.line + 1, &Install::line) == installs_.end();
    if (alone ||
        !comments_of(index_, {added.line->code.end, added.line->whole.end}).plain.empty()) {
      throw Refusal(codes::kBrokenSplit, added.line->code.begin,
                    "this generated line has a comment, or has lost the line that it preceded");
    }
    edits.push_back({added.line->whole, ""});
  }
}

}  // namespace epweave
