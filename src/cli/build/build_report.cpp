#include "cli/build/build_report.h"

#include "text/hash.h"

namespace epweave {
namespace {

Json unless_empty(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json replacements_json(const Replacements& replacements) {
  Json::Array applied;
  for (const Patch& patch : replacements.applied) {
    applied.emplace_back(Json::Members{{"module", patch.module},
                                       {"class", patch.class_name},
                                       {"kind", name_of(patch.kind)},
                                       {"source_form", patch.source_form}});
  }
  return Json::Members{{"declared", replacements.declared},
                       {"applied", std::move(applied)},
                       {"unmatched", replacements.unmatched}};
}

Json diagnostics_json(const std::vector<Finding>& findings) {
  Json::Array diagnostics;
  for (const Finding& finding : findings) {
    const Location at = shown_location(finding.location);
    diagnostics.emplace_back(Json::Members{{"severity", name_of(finding.severity)},
                                           {"code", finding.code.id},
                                           {"line", at.line},
                                           {"column", at.column},
                                           {"class", finding.class_name},
                                           {"cause", finding.cause},
                                           {"remedy", finding.code.remedy}});
  }
  return diagnostics;
}

Json snapshot_json(const Snapshot& snapshot) {
  Json source;
  Json plan;
  Json failure;
  if (const auto& own = snapshot.source) {
    source = Json::Members{{"path", own->path}, {"digest", unless_empty(own->digest)}};
  }
  if (const auto& own = snapshot.plan) {
    plan =
        Json::Members{{"edits", own->edits}, {"result_digest", unless_empty(own->result_digest)}};
  }
  if (const auto& own = snapshot.failure) {
    failure =
        Json::Members{{"stage", own->stage}, {"reason", own->reason}, {"details", own->details}};
  }
  return Json::Members{
      {"source", std::move(source)},
      {"state", name_of(snapshot.state)},
      {"reason", unless_empty(snapshot.reason)},
      {"replacements", replacements_json(snapshot.replacements.value_or(Replacements()))},
      {"plan", std::move(plan)},
      {"failure", std::move(failure)},
      {"diagnostics", diagnostics_json(snapshot.diagnostics.value_or(std::vector<Finding>()))}};
}

}  // namespace

Json::Members build_report(const std::vector<Snapshot>& snapshots) {
  Json::Array builds;
  for (const Snapshot& snapshot : snapshots) builds.push_back(snapshot_json(snapshot));
  return {
      {"format", kBuildReportFormat}, {"kind", kBuildReportKind}, {"builds", std::move(builds)}};
}

std::string digest_of(std::string_view bytes) { return "fnv1a64:" + hex_digits(fnv1a(bytes), 16); }

}  // namespace epweave
