#include "cli/build/build_file.h"

#include <unistd.h>

#include <algorithm>

#include "cli/build/build_report.h"
#include "cli/build/published_folder.h"
#include "cli/io/disk.h"
#include "cli/io/paths.h"
#include "cli/io/replace_file.h"
#include "contract/error.h"
#include "engine/notebook.h"
#include "text/diff.h"
#include "text/strings.h"

namespace epweave {
namespace {

bool has_errors(const std::vector<Finding>& findings) {
  return std::ranges::count(findings, Severity::kError, &Finding::severity) > 0;
}

// transformers generates modeling_x.py from modular_x.py, and says so in a comment at the top.
std::optional<std::string> modular_origin(const std::string& path, std::string_view text) {
  constexpr std::string_view kOrigin = "modular_";
  constexpr std::string_view kProduct = "modeling_";
  const std::string_view own_name = file_name_of(path);
  std::vector<std::string> names;
  if (own_name.starts_with(kProduct)) {
    names.push_back(concat(kOrigin, own_name.substr(kProduct.size())));
  }
  for (std::size_t at = line_begin(text, 0); text.substr(at).starts_with('#');
       at = next_line(text, at)) {
    const std::string_view line = text.substr(at, line_end(text, at) - at);
    const std::size_t begin = line.find(kOrigin, line.find("generated from"));
    const std::size_t end = line.find(".py", begin);
    if (end != std::string_view::npos) names.emplace_back(line.substr(begin, end + 3 - begin));
  }
  for (const std::string& name : names) {
    if (name != own_name && kind_of(concat(folder_of(path), name)) == FileKind::kFile) return name;
  }
  return std::nullopt;
}

FileStatus status_of(const Snapshot& snapshot) {
  switch (snapshot.state) {
    case BuildState::kDerived:
    case BuildState::kGenerated:
      return FileStatus::kChanged;
    case BuildState::kNotRequired:
      return FileStatus::kUnchanged;
    case BuildState::kSkipped:  // With a plan, it is a copy that is already there.
      return snapshot.plan ? FileStatus::kUnchanged : FileStatus::kExcluded;
    default:
      return FileStatus::kFailed;
  }
}

BuildFailure failure_of(std::string stage, const std::vector<Finding>& findings) {
  BuildFailure failure{std::move(stage), {}, {}};
  for (const Finding& finding : findings) {
    if (finding.severity != Severity::kError) continue;
    if (failure.reason.empty()) failure.reason = finding.code.title;
    failure.details.push_back(concat(finding.code.id, ": ", finding.cause));
  }
  return failure;
}

Replacements replacements_of(const FileResult& result) {
  Replacements replacements;
  for (const BlockSummary& block : result.blocks) {
    replacements.applied.insert(replacements.applied.end(), block.patches.begin(),
                                block.patches.end());
    if (block.patches.empty() && !block.regions.empty() && block.state != BlockState::kRefused) {
      replacements.applied.push_back({"*", block.class_name, block.regions[0].kind, "method"});
    }
  }
  if (has_errors(result.findings)) replacements.applied.clear();
  for (const RequestedModule& module : result.matched) {
    const Instance& instance = module.instance;
    replacements.declared.push_back(concat(instance.name, ": ", instance.class_name));
    if (std::ranges::none_of(replacements.applied, [&](const Patch& patch) {
          return patch.module == instance.name && patch.class_name == instance.class_name;
        })) {
      replacements.unmatched.push_back(replacements.declared.back());
    }
  }
  return replacements;
}

// One source on its way through a session.
class FileBuild {
 public:
  FileBuild(const Source& source, const Invocation& invocation)
      : source_(source), invocation_(invocation) {
    result_.source = &source;
    result_.findings = source.problems;
  }

  FileResult run() {
    attempt([&] { read(); });
    session_.record_source({source_.name, was_read_ ? digest(text_) : ""});
    if (has_errors(result_.findings)) {
      session_.fail(failure_of("input", result_.findings));
    } else if (source_.excluded) {
      session_.skip("the settings exclude it");
    } else {
      attempt([&] { analyse(); });
      if (has_errors(result_.findings)) session_.fail(failure_of("analysis", result_.findings));
    }
    session_.record_diagnostics(result_.findings);
    const Session::Publisher publisher = [&](const Snapshot& snapshot) {
      attempt([&] { write(snapshot); });
      if (has_errors(result_.findings)) session_.fail(failure_of("generation", result_.findings));
    };
    result_.snapshot = session_.finish(invocation_.writes() ? publisher : nullptr);
    result_.status = status_of(*result_.snapshot);
    std::ranges::stable_sort(result_.findings, {}, &Finding::location);
    result_.excerpts = excerpts_for(source_.problems.empty() ? text_ : "", result_.findings);
    return std::move(result_);
  }

 private:
  void attempt(const auto& step) {
    try {
      step();
    } catch (const Error& failure) {
      result_.findings.push_back(failure.finding());
    } catch (const std::bad_alloc&) {
      result_.findings.push_back(Error(codes::kUnexpectedFailure, "out of memory").finding());
    } catch (const std::exception& error) {
      result_.findings.push_back(Error(codes::kUnexpectedFailure, error.what()).finding());
    }
  }

  // Hashing would cost more than the prefilter does, so it is done only for a reader.
  [[nodiscard]] std::string digest(std::string_view bytes) const {
    return invocation_.report_path.empty() && invocation_.out.empty() ? "" : digest_of(bytes);
  }

  void read() {
    thread_local FileReader reader;
    if (source_.from_standard_input) {
      text_ = reader.read_stream(STDIN_FILENO);
      // An editor replaces its buffer with whatever comes back, even after an error.
      if (invocation_.writes()) result_.output = text_;
    } else if (source_.problems.empty() && !source_.excluded) {
      text_ = reader.read(source_.path);
    } else {
      return;
    }
    was_read_ = true;
  }

  [[nodiscard]] SourceOutcome rewrite(const std::string& path, std::string_view text) const {
    const Project& project = *source_.project;
    return project.rewriter->rewrite(text, invocation_.options, path, project.settings.boundaries);
  }

  void analyse() {
    const Transform transform = [&](std::string_view text) {
      return invocation_.action == Action::kRevert
                 ? source_.project->rewriter->revert(text, invocation_.options)
                 : rewrite(source_.path, text);
    };
    outcome_ =
        is_notebook_name(source_.name) ? transform_notebook(text_, transform) : transform(text_);
    result_.matched = outcome_.matched;
    result_.blocks = outcome_.blocks;
    result_.findings = outcome_.findings;
    if (!invocation_.out.empty() && !has_errors(result_.findings)) return analyse_copy();
    session_.record_replacements(replacements_of(result_));
    if (has_errors(result_.findings)) return;
    if (outcome_.edits.empty()) return session_.mark_not_required(why_unchanged());

    session_.derive({outcome_.edits.size(), digest(outcome_.text)});
    // The real path, since git does not patch through a symbolic link.
    if (invocation_.diff)
      result_.output = unified_diff(relative_path(source_.path), text_, outcome_.edits);
    if (invocation_.action != Action::kRewrite) return;
    if (const auto origin = modular_origin(source_.path, text_)) {
      const std::string cause = concat("this file is generated from ", *origin,
                                       ", so regeneration will erase the rewrite");
      result_.findings.push_back({Severity::kWarning, codes::kGeneratedFile, {}, {}, cause});
    }
  }

  [[nodiscard]] std::string why_unchanged() const {
    if (result_.blocks.empty()) return "it has no block to change";
    return std::ranges::count(result_.blocks, BlockState::kCurrent, &BlockSummary::state) > 0
               ? "its blocks are up to date"
               : "its blocks are left alone";
  }

  void analyse_copy() {
    // By the name that was given: in the hub's cache, siblings lie beside the link.
    const std::string path = absolute_path(source_.name);
    PackageCopy copy = copy_as_package(
        path, text_, outcome_, [&](const std::string& sibling, std::string_view text) {
          SourceOutcome outcome = rewrite(real_path(sibling).value_or(sibling), text);
          result_.matched.insert(result_.matched.end(), outcome.matched.begin(),
                                 outcome.matched.end());
          for (Finding finding : outcome.findings) {
            if (finding.severity == Severity::kError) continue;
            finding.cause = concat("in ", file_name_of(sibling), ", line ", finding.location.line,
                                   ": ", finding.cause);
            finding.location = {};
            result_.findings.push_back(std::move(finding));
          }
          return outcome;
        });
    result_.blocks.insert(result_.blocks.end(), copy.sibling_blocks.begin(),
                          copy.sibling_blocks.end());
    session_.record_replacements(replacements_of(result_));
    const BuildPlan plan{copy.edits, digest(copy.files.at(std::string(file_name_of(path))))};
    const PublishedFolder& folder =
        folder_.emplace(invocation_.out, std::move(copy.files), invocation_.plan_digest);
    if (folder.holds(source_.path)) {
      throw Error(codes::kCannotPublish, "the source lies in the folder that would be replaced");
    }
    if (invocation_.writes() && !invocation_.options.force && !folder.is_current() &&
        !folder.edited().empty()) {
      throw Error(codes::kForeignFiles,
                  concat('`', as_folder(invocation_.out), folder.edited()[0],
                         "` was edited since epweave wrote it; --force discards the edit"));
    }
    if (plan.edits == 0 && (invocation_.writes() || folder.is_current())) {
      return session_.mark_not_required(why_unchanged());
    }
    session_.derive(plan);
    if (folder.is_current()) return session_.skip("the copy is up to date");
    if (invocation_.diff) result_.output = std::move(copy.patch);
  }

  void write(const Snapshot& snapshot) {
    if (folder_) {
      if (folder_->is_current()) return;
      folder_->publish(snapshot);
      result_.published = true;
    } else if (snapshot.plan && source_.from_standard_input) {
      result_.output = std::move(outcome_.text);
    } else if (snapshot.plan) {
      replace_file(source_.path, text_, outcome_.text);
    }
  }

  const Source& source_;
  const Invocation& invocation_;
  Session session_;
  FileResult result_;
  std::string_view text_;
  bool was_read_ = false;
  SourceOutcome outcome_;
  std::optional<PublishedFolder> folder_;
};

}  // namespace

FileResult build_file(const Source& source, const Invocation& invocation) {
  return FileBuild(source, invocation).run();
}

FileResult unmatched_result(const Source& source, std::vector<Finding> findings,
                            std::vector<std::string> entries) {
  Session session;
  session.record_source({source.name, {}});
  Replacements replacements{entries, {}, {}};
  replacements.unmatched = std::move(entries);
  session.record_replacements(std::move(replacements));
  session.record_diagnostics(findings);
  if (has_errors(findings)) {
    session.fail(failure_of("matching", findings));
  } else {
    session.mark_not_required("it only says what to rewrite");
  }
  FileResult result;
  result.source = &source;
  result.snapshot = session.finish();
  result.status = status_of(*result.snapshot);
  result.findings = std::move(findings);
  result.excerpts = excerpts_for("", result.findings);
  return result;
}

}  // namespace epweave
