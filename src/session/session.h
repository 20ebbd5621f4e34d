#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "contract/finding.h"
#include "contract/region.h"

namespace epweave {

enum class BuildState : std::uint8_t {
  kCollecting,
  kDerived,
  kGenerating,
  kGenerated,
  kNotRequired,
  kSkipped,
  kFailed,
};

std::string_view name_of(BuildState state);

struct SourceIdentity {
  std::string path;
  std::string digest;  // Empty if the file was not read, or if nobody will see the snapshot.
};

struct Replacements {
  std::vector<std::string> declared;
  std::vector<Patch> applied;
  std::vector<std::string> unmatched;
};

struct BuildPlan {
  std::size_t edits = 0;
  std::string result_digest;
};

struct BuildFailure {
  std::string stage;
  std::string reason;
  std::vector<std::string> details;
};

struct Snapshot {
  BuildState state = BuildState::kCollecting;
  std::string reason;  // For `not_required` and `skipped`.
  std::optional<SourceIdentity> source;
  std::optional<Replacements> replacements;
  std::optional<BuildPlan> plan;
  std::optional<std::vector<Finding>> diagnostics;
  std::optional<BuildFailure> failure;
};

// An operation that the session's state does not allow. It leaves the session as it was.
class SessionError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

// The record of one source's build. It observes the build and never steers it.
class Session {
 public:
  // It is given the snapshot that will be sealed if it succeeds, and fails by throwing.
  using Publisher = std::function<void(const Snapshot&)>;

  [[nodiscard]] BuildState state() const { return snapshot_.state; }

  void record_source(SourceIdentity source);
  void record_replacements(Replacements replacements);
  void record_diagnostics(std::vector<Finding> diagnostics);
  void derive(BuildPlan plan);
  void mark_not_required(std::string reason);
  void skip(std::string reason);
  void fail(BuildFailure failure);

  // Seals the session. Finishing again returns the same snapshot, and publishes nothing.
  std::shared_ptr<const Snapshot> finish(const Publisher& publisher = {});

 private:
  void require_unsealed(std::string_view action) const;
  void require(std::string_view action, std::initializer_list<BuildState> expected) const;
  void require_source(std::string_view action) const;
  void publish(const Publisher& publisher);

  Snapshot snapshot_;
  std::shared_ptr<const Snapshot> sealed_;
  bool publishing_ = false;
};

}  // namespace epweave
