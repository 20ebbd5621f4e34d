#include "session/session.h"

#include <doctest/doctest.h>

#include <algorithm>

namespace epweave {
namespace {

using enum BuildState;
using Action = std::function<void(Session&)>;

struct Operation {
  std::string name;
  Action apply;
  std::vector<BuildState> allowed;
  std::optional<BuildState> result;  // Nothing if the state stays.
};

std::vector<Operation> operations() {
  return {
      {"replacements", [](Session& s) { s.record_replacements({}); }, {kCollecting}, {}},
      {"diagnostics",
       [](Session& s) { s.record_diagnostics({}); },
       {kCollecting, kDerived, kGenerating, kNotRequired, kSkipped, kFailed},
       {}},
      {"derive", [](Session& s) { s.derive({}); }, {kCollecting}, kDerived},
      {"not required", [](Session& s) { s.mark_not_required("r"); }, {kCollecting}, kNotRequired},
      {"skip", [](Session& s) { s.skip("r"); }, {kCollecting, kDerived}, kSkipped},
      {"fail",
       [](Session& s) { s.fail({"stage", "r", {}}); },
       {kCollecting, kDerived, kGenerating, kNotRequired},
       kFailed},
      {"finish",
       [](Session& s) { s.finish(); },
       {kDerived, kGenerated, kNotRequired, kSkipped, kFailed},
       {}},
      {"source again", [](Session& s) { s.record_source({}); }, {}, {}},
  };
}

// `generating` lasts only while a publisher runs, and `generated` is always sealed.
void in_state(BuildState state, const Action& action) {
  Session session;
  session.record_source({"model.py", "digest"});
  if (state == kDerived || state == kGenerating || state == kGenerated) session.derive({3, "new"});
  if (state == kNotRequired) session.mark_not_required("no blocks");
  if (state == kSkipped) session.skip("excluded");
  if (state == kFailed) session.fail({"input", "unreadable", {"details"}});
  if (state == kGenerated) session.finish([](const Snapshot&) {});
  bool has_run = false;
  const auto run = [&](const Snapshot&) {
    CHECK(session.state() == state);
    action(session);
    has_run = true;
  };
  state == kGenerating ? static_cast<void>(session.finish(run)) : run({});
  CHECK(has_run);
}

std::string error_of(const Action& action, Session& session) {
  try {
    action(session);
  } catch (const SessionError& error) {
    return error.what();
  }
  return {};
}

TEST_CASE("every operation in every state") {
  for (const BuildState state :
       {kCollecting, kDerived, kGenerating, kGenerated, kNotRequired, kSkipped, kFailed}) {
    for (const Operation& operation : operations()) {
      INFO(operation.name, " when ", std::string(name_of(state)));
      in_state(state, [&](Session& session) {
        const bool is_allowed = std::ranges::count(operation.allowed, state) > 0;
        const std::string error = error_of(operation.apply, session);
        CHECK(error.empty() == is_allowed);
        CHECK(session.state() == (is_allowed ? operation.result.value_or(state) : state));
        if (is_allowed || state == kCollecting) return;
        CHECK(error.find(name_of(state)) != std::string::npos);
        if (operation.name == "diagnostics") return;  // Only the seal forbids them.
        for (const BuildState expected : operation.allowed) {
          CHECK(error.find(name_of(expected)) != std::string::npos);
        }
      });
    }
  }
}

TEST_CASE("nothing changes after sealing") {
  for (const BuildState state : {kDerived, kGenerated, kNotRequired, kSkipped, kFailed}) {
    in_state(state, [&](Session& session) {
      const auto snapshot = session.finish();
      for (const Operation& operation : operations()) {
        CHECK(error_of(operation.apply, session).empty() == (operation.name == "finish"));
      }
      CHECK(session.finish([](const Snapshot&) { FAIL("published again"); }) == snapshot);
      CHECK(snapshot->state == state);
    });
  }
}

TEST_CASE("the source comes first, parts come once, and reasons are not empty") {
  for (const Operation& operation : operations()) {
    Session fresh;
    const bool needs_source = operation.result && operation.result != kFailed;
    CHECK((error_of(operation.apply, fresh).find("before the source") != std::string::npos) ==
          needs_source);
  }
  in_state(kCollecting, [](Session& session) {
    session.record_replacements({});
    session.record_diagnostics({});
    CHECK_THROWS_AS(session.record_replacements({}), SessionError);
    CHECK_THROWS_AS(session.record_diagnostics({}), SessionError);
    CHECK_THROWS_AS(session.skip(""), SessionError);
    CHECK_THROWS_AS(session.mark_not_required(" "), SessionError);
    CHECK_THROWS_AS(session.fail({"", "reason", {}}), SessionError);
    CHECK_THROWS_AS(session.fail({"stage", "", {}}), SessionError);
    CHECK(session.state() == kCollecting);
  });
}

TEST_CASE("a publisher runs only for derived and not_required") {
  for (const BuildState state : {kDerived, kNotRequired, kSkipped, kFailed}) {
    const bool publishes = state == kDerived || state == kNotRequired;
    in_state(state, [&](Session& session) {
      std::optional<BuildState> shown;
      const auto snapshot = session.finish([&](const Snapshot& next) { shown = next.state; });
      CHECK(snapshot->state == (state == kDerived ? kGenerated : state));
      CHECK(shown == (publishes ? std::optional(snapshot->state) : std::nullopt));
    });
    if (!publishes) continue;
    in_state(state, [&](Session& session) {
      const auto snapshot =
          session.finish([](const Snapshot&) { throw std::runtime_error("full"); });
      CHECK(snapshot->state == kFailed);
      CHECK(snapshot->failure->stage == "generation");
      CHECK(snapshot->failure->reason == "full");
      CHECK(snapshot->plan.has_value() == (state == kDerived));
    });
  }
}

}  // namespace
}  // namespace epweave
