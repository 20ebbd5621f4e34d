#include "cli/build/build_report.h"

#include "cli/build/result_json.h"
#include "text/hash.h"

namespace epweave {
namespace {

Json unless_empty(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json replacements_json(const Replacements& replacements) {
  return Json{{"declared", replacements.declared},
              {"applied", json_list(replacements.applied, patch_json)},
              {"unmatched", replacements.unmatched}};
}

Json snapshot_json(const Snapshot& snapshot) {
  Json source;
  Json plan;
  Json failure;
  if (const auto& own = snapshot.source) {
    source = Json{{"path", own->path}, {"digest", unless_empty(own->digest)}};
  }
  if (const auto& own = snapshot.plan) {
    plan = Json{{"edits", own->edits}, {"result_digest", unless_empty(own->result_digest)}};
  }
  if (const auto& own = snapshot.failure) {
    failure = Json{{"stage", own->stage}, {"reason", own->reason}, {"details", own->details}};
  }
  return Json{{"source", std::move(source)},
              {"state", name_of(snapshot.state)},
              {"reason", unless_empty(snapshot.reason)},
              {"replacements", replacements_json(snapshot.replacements.value_or(Replacements()))},
              {"plan", std::move(plan)},
              {"failure", std::move(failure)},
              {"diagnostics",
               json_list(snapshot.diagnostics.value_or(std::vector<Finding>()), finding_json)}};
}

Json report_json(const std::vector<Snapshot>& snapshots) {
  Json::array_t builds;
  for (const Snapshot& snapshot : snapshots) builds.push_back(snapshot_json(snapshot));
  return {
      {"format", kBuildReportFormat}, {"kind", kBuildReportKind}, {"builds", std::move(builds)}};
}

}  // namespace

std::string build_report(const std::vector<Snapshot>& snapshots) {
  return dump_json(report_json(snapshots));
}

std::string build_manifest(const Snapshot& snapshot, const std::string& plan_digest,
                           const std::map<std::string, std::string>& files) {
  Json manifest = report_json({snapshot});
  manifest["plan_digest"] = unless_empty(plan_digest);
  Json& digests = manifest["files"] = Json::object();
  for (const auto& [name, content] : files) digests[name] = digest_of(content);
  return dump_json(manifest);
}

std::string digest_of(std::string_view bytes) { return "fnv1a64:" + hex_digits(fnv1a(bytes), 16); }

}  // namespace epweave
