#include "cli/file_pass.h"

#include <algorithm>

#include "contract/codes.h"
#include "contract/refusal.h"
#include "syntax/source_error.h"
#include "text/strings.h"

namespace epweave {
namespace {

bool is_skip_comment(std::string_view comment) {
  std::string tight(comment);
  std::erase_if(tight, [](char byte) { return byte == ' ' || byte == '\t'; });
  return tight.find("#epweave:skip") != std::string::npos;
}

std::string without_generated_code(const SourceIndex& index) {
  std::vector<Edit> edits;
  for (const Definition& definition : index.definitions()) {
    if (definition.is_class && ClassEditor::looks_rewritten(index, definition)) {
      ClassEditor(index, definition).undo(edits);
    }
  }
  return apply_edits(index.source(), std::move(edits));
}

}  // namespace

FilePass::FilePass(std::string_view source, const RuleSet& rules, const PipelineOptions& options,
                   Direction direction)
    : index_(source),
      lines_(source),
      options_(options),
      direction_(direction),
      matcher_(index_, rules, [this](const Definition& definition) -> const ClassInfo& {
        return editor_for(definition).original();
      }) {}

SourceOutcome FilePass::run() && {
  std::vector<const Definition*> classes;
  for (const Definition& definition : index_.definitions()) {
    if (definition.is_class &&
        (ClassEditor::looks_rewritten(index_, definition) ||
         (direction_ == Direction::kRewrite && matcher_.may_match(definition)))) {
      classes.push_back(&definition);
    }
  }
  index_.check_size(classes);
  for (const Definition* definition : classes) process(*definition);

  const auto failed = [&] {
    return std::ranges::find(outcome_.findings, Severity::kError, &Finding::severity) !=
           outcome_.findings.end();
  };
  if (!outcome_.edits.empty() && !failed()) check_result();
  if (failed()) outcome_.edits.clear();
  return std::move(outcome_);
}

const ClassEditor& FilePass::editor_for(const Definition& definition) {
  return editors_.try_emplace(&definition, index_, definition).first->second;
}

void FilePass::process(const Definition& definition) {
  BlockSummary summary{
      definition.qualified_name(), lines_.locate(definition.name_span.begin), BlockState::kNew, {}};
  const bool rewritten = ClassEditor::looks_rewritten(index_, definition);
  const auto& only = options_.only_classes;
  const bool named =
      only && (only->contains(summary.class_name) || only->contains(std::string(definition.name)));
  if (only && !named) return;
  try {
    ClassChange change = change_for(definition, summary);
    summary.state = change.state;
    if (change.state == BlockState::kObsolete && change.edits.empty()) return;  // No block at all.
    if (change.hand_edit != nullptr && !options_.force) {
      const Node* name = change.hand_edit->find("name");
      report(Severity::kError, codes::kEdited, change.hand_edit->span.begin, summary.class_name,
             name != nullptr ? concat("the generated `", name->text, "` was changed by hand")
                             : "this generated line was changed by hand");
    }
    std::ranges::move(change.edits, std::back_inserter(outcome_.edits));
  } catch (const Refusal& refusal) {
    // An old wrapper that stayed would run old code under EP.
    const bool error = rewritten || named || options_.strict;
    summary.state = BlockState::kRefused;
    report(error ? Severity::kError : Severity::kWarning, refusal.code(), refusal.offset(),
           summary.class_name, refusal.what());
  }
  outcome_.blocks.push_back(std::move(summary));
}

ClassChange FilePass::change_for(const Definition& definition, BlockSummary& summary) {
  const bool skipped = has_skip_comment(definition);
  if (skipped && !ClassEditor::looks_rewritten(index_, definition)) {
    return {.state = BlockState::kSkipped, .edits = {}};
  }
  const ClassEditor& editor = editor_for(definition);
  if (skipped || direction_ == Direction::kRevert) {
    ClassChange change = editor.revert({});
    if (change.hand_edit == nullptr) return change;
    try {  // A fixer may have changed both copies alike, which only a fresh wrapper shows.
      return editor.revert(matcher_.match(definition));
    } catch (const Refusal&) {
      return change;
    }
  }
  const BlockContract block = matcher_.match(definition);
  for (const MethodContract& method : block.methods) {
    for (const Region& region : method.regions) {
      summary.regions.push_back(
          {method.name, region.kind, region.experts, region.rule, lines_.locate(region.offset)});
    }
  }
  return editor.apply(block);
}

// In the class, outside any class nested in it, or in the comments right above it.
bool FilePass::has_skip_comment(const Definition& definition) const {
  const std::string_view source = index_.source();
  const std::size_t first_line = index_.line_at(definition.span.begin);
  const auto reach_of = [&](const Definition& owner, std::size_t line) {
    return Span{line == 0 ? 0 : index_.lines()[line - 1].whole.end, owner.span.end};
  };
  for (const Span comment : index_.comments_in(reach_of(definition, first_line))) {
    if (!is_skip_comment(comment.of(source))) continue;
    const bool nested = std::ranges::any_of(definition.members, [&](const Definition* member) {
      return member->is_class &&
             reach_of(*member, index_.line_at(member->span.begin)).contains(comment);
    });
    // An indented comment above the class is the last line of whatever precedes it.
    const std::size_t column = comment.begin - line_begin(source, comment.begin);
    const bool ours = comment.begin >= definition.span.begin ||
                      column <= index_.indent_of(index_.lines()[first_line]).size();
    if (ours && !nested) return true;
  }
  return false;
}

void FilePass::report(Severity severity, const Code& code, std::size_t offset,
                      std::string class_name, std::string cause) {
  outcome_.findings.push_back(
      {severity, code, lines_.locate(offset), std::move(class_name), std::move(cause)});
}

// The result must parse, and must hold exactly the same code of the user's as before.
void FilePass::check_result() {
  const auto fail = [&](const Code& code, std::string_view cause) {
    report(Severity::kError, code, outcome_.edits.front().span.begin, {},
           concat("in the result, ", cause));
  };
  try {
    outcome_.edits = sorted_edits(outcome_.edits);
    outcome_.text = apply_edits(index_.source(), outcome_.edits);
    if (without_generated_code(SourceIndex(outcome_.text)) != without_generated_code(index_)) {
      fail(codes::kSelfCheck, "undoing the rewrite would not restore the source");
    }
  } catch (const SourceError& error) {
    fail(error.kind() == SourceError::Kind::kLimit ? codes::kLimit : codes::kSelfCheck,
         error.what());
  } catch (const Refusal& error) {
    fail(codes::kSelfCheck, error.what());
  } catch (const EditConflict& error) {
    fail(codes::kSelfCheck, error.what());
  }
}

}  // namespace epweave
