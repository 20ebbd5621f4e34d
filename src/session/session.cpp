#include "session/session.h"

#include <algorithm>
#include <array>

#include "text/strings.h"

namespace epweave {
namespace {

using enum BuildState;

void require_text(std::string_view action, std::string_view what, const std::string& text) {
  if (text.find_first_not_of(" \t\r\n") == std::string::npos) {
    throw SessionError(concat("cannot ", action, " without a ", what));
  }
}

template <typename Part>
void record_once(std::string_view action, std::optional<Part>& slot, Part part) {
  if (slot) throw SessionError(concat("cannot ", action, " twice"));
  slot = std::move(part);
}

}  // namespace

std::string_view name_of(BuildState state) {
  constexpr std::array<std::string_view, 7> kNames = {
      "collecting", "derived", "generating", "generated", "not_required", "skipped", "failed"};
  return kNames.at(static_cast<std::size_t>(state));
}

void Session::require_unsealed(std::string_view action) const {
  if (sealed_) {
    throw SessionError(
        concat("cannot ", action, ": the build is sealed as `", name_of(state()), '`'));
  }
}

void Session::require(std::string_view action, std::initializer_list<BuildState> expected) const {
  if (std::ranges::find(expected, state()) != expected.end()) return require_unsealed(action);
  std::vector<std::string_view> names;
  names.reserve(expected.size());
  for (const BuildState allowed : expected) names.push_back(name_of(allowed));
  throw SessionError(concat("cannot ", action, ": the build is ", sealed_ ? "sealed as `" : "`",
                            name_of(state()), "`, expected `", join(names, "` or `"), '`'));
}

void Session::require_source(std::string_view action) const {
  if (!snapshot_.source)
    throw SessionError(concat("cannot ", action, " before the source is recorded"));
}

void Session::record_source(SourceIdentity source) {
  require("record the source", {kCollecting});
  record_once("record the source", snapshot_.source, std::move(source));
}

void Session::record_replacements(Replacements replacements) {
  require("record replacements", {kCollecting});
  record_once("record replacements", snapshot_.replacements, std::move(replacements));
}

void Session::record_diagnostics(std::vector<Finding> diagnostics) {
  require_unsealed("record diagnostics");
  record_once("record diagnostics", snapshot_.diagnostics, std::move(diagnostics));
}

void Session::derive(BuildPlan plan) {
  require("record a plan", {kCollecting});
  require_source("record a plan");
  snapshot_.plan = std::move(plan);
  snapshot_.state = kDerived;
}

void Session::mark_not_required(std::string reason) {
  constexpr std::string_view kAction = "mark the build as not required";
  require(kAction, {kCollecting});
  require_source(kAction);
  require_text(kAction, "reason", reason);
  snapshot_.reason = std::move(reason);
  snapshot_.state = kNotRequired;
}

void Session::skip(std::string reason) {
  require("skip the build", {kCollecting, kDerived});
  require_source("skip the build");
  require_text("skip the build", "reason", reason);
  snapshot_.reason = std::move(reason);
  snapshot_.state = kSkipped;
}

void Session::fail(BuildFailure failure) {
  require("record a failure", {kCollecting, kDerived, kGenerating, kNotRequired});
  require_text("record a failure", "stage", failure.stage);
  require_text("record a failure", "reason", failure.reason);
  snapshot_.reason.clear();
  snapshot_.failure = std::move(failure);
  snapshot_.state = kFailed;
}

void Session::publish(const Publisher& publisher) {
  Snapshot expected = snapshot_;
  if (state() == kDerived) {
    snapshot_.state = kGenerating;
    expected.state = kGenerated;
  }
  publishing_ = true;
  const auto record = [&](std::string_view reason) {
    if (state() == kFailed) return;  // The publisher has said more itself.
    const bool is_blank = reason.find_first_not_of(" \t\r\n") == std::string_view::npos;
    fail({"generation", std::string(is_blank ? "the publisher failed" : reason), {}});
  };
  try {
    publisher(expected);
  } catch (const std::exception& error) {
    record(error.what());
  } catch (...) {
    record("");
  }
  publishing_ = false;
  if (state() == kGenerating) snapshot_.state = kGenerated;
}

std::shared_ptr<const Snapshot> Session::finish(const Publisher& publisher) {
  if (sealed_) return sealed_;
  require("finish", {kDerived, kGenerated, kNotRequired, kSkipped, kFailed});
  if (publishing_) throw SessionError("cannot finish from inside the publisher");
  if (publisher && (state() == kDerived || state() == kNotRequired)) publish(publisher);
  sealed_ = std::make_shared<const Snapshot>(snapshot_);
  return sealed_;
}

}  // namespace epweave
