#include "engine/file_pass.h"

#include <algorithm>

#include "contract/error.h"
#include "match/proof/declared.h"
#include "rewrite/elision.h"
#include "text/strings.h"

namespace epweave {
namespace {

std::vector<Patch> patches_for(const Request& request, const BlockContract& block) {
  std::vector<Patch> patches;
  const auto with_region = std::ranges::find_if(
      block.methods, [](const MethodContract& method) { return !method.regions.empty(); });
  for (const RequestedModule& module : request.modules) {
    const Instance& instance = module.instance;
    const auto bound = std::ranges::find_if(block.declared, [&](const BoundModule& entry) {
      return entry.module == "*" || entry.module == instance.name;
    });
    if (!block.declared.empty() && bound == block.declared.end()) continue;
    patches.push_back(
        {instance.name, instance.class_name,
         block.declared.empty() ? with_region->regions.front().kind : bound->contract.form(),
         request.is_function ? "bound-function" : "method"});
  }
  return patches;
}

}  // namespace

FilePass::FilePass(std::string_view source, const RuleSet& rules, const RewriteOptions& options,
                   Direction direction, const Requests& requests)
    : index_(source),
      lines_(source),
      options_(options),
      direction_(direction),
      requests_(requests),
      editors_(index_),
      matcher_(index_, rules, [this](const Definition& definition) -> const ClassInfo& {
        return editors_.of(definition).original();
      }) {}

SourceOutcome FilePass::run() && {
  std::vector<const Definition*> blocks;
  for (const Definition& definition : index_.definitions()) {
    if (is_wanted(definition)) blocks.push_back(&definition);
  }
  index_.check_size(blocks);
  for (const Definition* definition : blocks) process(*definition);
  if (options_.records != nullptr) report_missing_definitions();

  if (!outcome_.edits.empty() && !outcome_.failed()) check_result();
  if (outcome_.failed()) outcome_.edits.clear();
  return std::move(outcome_);
}

const Request* FilePass::request_for(const Definition& definition) const {
  if (requests_.empty() || (!definition.is_class && definition.parent != nullptr)) return nullptr;
  auto found = requests_.find(definition.qualified_name());
  if (found == requests_.end()) found = requests_.find(definition.name);
  return found == requests_.end() || found->second.is_function == definition.is_class
             ? nullptr
             : &found->second;
}

bool FilePass::is_wanted(const Definition& definition) const {
  if (!definition.is_class && definition.parent != nullptr) return false;
  if (const auto& only = options_.only_classes; only && definition.is_class &&
                                                !only->contains(definition.qualified_name()) &&
                                                !only->contains(std::string(definition.name))) {
    return false;
  }
  if (request_for(definition) != nullptr) return true;
  if (options_.records != nullptr) return false;
  return editors_.looks_rewritten(definition) ||
         (direction_ == Direction::kRewrite &&
          (definition.is_class || editors_.is_installed(definition)) &&
          matcher_.may_match(definition));
}

// A record names its file, so what it names must be there.
void FilePass::report_missing_definitions() {
  for (const auto& [name, request] : requests_) {
    const auto named = [&, wanted = &request](const Definition& definition) {
      return request_for(definition) == wanted;
    };
    if (std::ranges::any_of(index_.definitions(), named)) continue;
    outcome_.matched.insert(outcome_.matched.end(), request.modules.begin(), request.modules.end());
    report(Severity::kError, request.is_function ? codes::kNeverInstalled : codes::kNoForward, 0,
           name,
           request.is_function ? "the recorded forward is no module-level function of this file"
                               : "the recorded class is not in this file");
  }
}

void FilePass::process(const Definition& definition) {
  BlockSummary summary{
      definition.qualified_name(), lines_.locate(definition.name_span.begin), BlockState::kNew, {}};
  const Request* request = request_for(definition);
  if (request != nullptr)
    outcome_.matched.insert(outcome_.matched.end(), request->modules.begin(),
                            request->modules.end());
  try {
    Change change = change_for(definition, request, summary);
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
    const bool error = editors_.looks_rewritten(definition) || request != nullptr ||
                       options_.only_classes || options_.strict;
    summary.state = BlockState::kRefused;
    report(error ? Severity::kError : Severity::kWarning, refusal.code(), refusal.offset(),
           summary.class_name, refusal.what());
  }
  outcome_.blocks.push_back(std::move(summary));
}

Change FilePass::change_for(const Definition& definition, const Request* request,
                            BlockSummary& summary) {
  const bool skipped = editors_.has_skip_comment(definition);
  if (skipped && !editors_.looks_rewritten(definition))
    return {.state = BlockState::kSkipped, .edits = {}};
  const Editor& editor = editors_.of(definition);
  if (skipped || direction_ == Direction::kRevert) {
    Change change = editor.revert({});
    if (change.hand_edit == nullptr) return change;
    try {  // A fixer may have changed both copies alike, which only a fresh wrapper shows.
      return editor.revert(contract_for(definition, nullptr));
    } catch (const Refusal&) {
      return change;
    }
  }
  if (!definition.is_class && !editors_.is_installed(definition)) {
    throw Refusal(
        codes::kNeverInstalled, definition.name_span.begin,
        concat("no line of this file is `obj.forward = MethodType(", definition.name, ", obj)`"));
  }
  const BlockContract block = contract_for(definition, request);
  if (block.methods.empty()) return editor.revert(block);
  std::string reason;
  if (const auto& why = block.gathers) {
    reason = concat(why->cause, " (", why->code.id, ')');
    if (options_.strict) {
      report(Severity::kError, why->code, why->offset, summary.class_name,
             concat(why->cause, "; so the block runs gathered"));
    }
  }
  for (const MethodContract& method : block.methods) {
    for (const Region& region : method.regions) {
      summary.regions.push_back({method.name, region.kind, region.experts, region.rule,
                                 lines_.locate(region.offset), region.stepwise, reason});
    }
    if (const auto& obstacle = method.obstacle) {
      report(options_.strict ? Severity::kError : Severity::kWarning, obstacle->code,
             obstacle->offset, summary.class_name,
             concat(obstacle->cause, "; so `", method.name, "` runs stepwise or gathered"));
    }
  }
  Change change = editor.apply(block);
  if (request != nullptr) summary.patches = patches_for(*request, block);
  return change;
}

BlockContract FilePass::contract_for(const Definition& definition, const Request* request) {
  const Editor& editor = editors_.of(definition);
  const std::size_t at = definition.name_span.begin;
  StandingFacts facts = editor.standing();
  Hints hints{{}, facts.regions};
  const bool speaks = request != nullptr &&
                      std::ranges::any_of(request->modules, [](const RequestedModule& module) {
                        return module.record != nullptr || !module.declarations.empty();
                      });
  if (speaks) {
    for (const RequestedModule& module : request->modules) {
      if (module.record == nullptr || module.record->forward) continue;
      throw Refusal(codes::kNoForward, at,
                    concat("the recorded `", module.instance.name, "` has no `forward`"));
    }
    hints.named = request->experts();
    facts.declared = request->bound_modules(at);
  } else if (!facts.declared.empty()) {
    for (const RegionSummary& region : facts.regions) hints.named.push_back(region.experts);
  }
  if (!facts.declared.empty())
    return declared_block(editor.original(), facts.declared, hints.named);
  BlockContract block = matcher_.match(definition, hints);
  if (block.methods.empty() && request != nullptr && request->must_split) {
    if (editor.original().methods.empty() ||
        ((options_.records != nullptr || !hints.named.empty()) &&
         editor.original().method("forward") == nullptr)) {
      throw Refusal(codes::kNoForward, at, "the class defines no `forward` of its own");
    }
    throw Refusal(codes::kNoRegion, at,
                  hints.named.empty()
                      ? "no call of experts was found in it"
                      : concat("the class has no attribute `", hints.named.front(), '`'));
  }
  return block;
}

void FilePass::report(Severity severity, const Code& code, std::size_t offset,
                      std::string class_name, std::string cause) {
  outcome_.findings.push_back(
      {severity, code, lines_.locate(offset), std::move(class_name), std::move(cause)});
}

bool FilePass::undoes_alike_where_touched() const {
  std::vector<Edit> cuts = elide_untouched(index_, outcome_.edits);
  const std::string before = apply_edits(index_.source(), cuts);
  cuts.insert(cuts.end(), outcome_.edits.begin(), outcome_.edits.end());
  const std::string after = apply_edits(index_.source(), std::move(cuts));
  const bool was_plain = std::ranges::none_of(
      index_.definitions(), [&](const Definition& each) { return editors_.looks_rewritten(each); });
  return original_text_of(apply_edits(after, elide_branches(SourceIndex(after)))) ==
         (was_plain ? before : original_text_of(before));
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
    if (!(options_.preview ? undoes_alike_where_touched()
                           : original_text_of(outcome_.text) == editors_.original_text())) {
      fail(codes::kSelfCheck, "undoing the rewrite would not restore the source");
    }
  } catch (const SourceError& error) {
    fail(error.code() == codes::kLimit ? codes::kLimit : codes::kSelfCheck, error.what());
  } catch (const Refusal& error) {
    fail(codes::kSelfCheck, error.what());
  } catch (const EditConflict& error) {
    fail(codes::kSelfCheck, error.what());
  }
}

}  // namespace epweave
