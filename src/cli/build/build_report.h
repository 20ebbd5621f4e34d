#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "session/session.h"

namespace epweave {

inline constexpr std::string_view kBuildReportKind = "epweave-builds";
inline constexpr std::int64_t kBuildReportFormat = 1;

std::string build_report(const std::vector<Snapshot>& snapshots);
// A report of one build, with the digests of its plan and of the files that it published.
std::string build_manifest(const Snapshot& snapshot, const std::string& plan_digest,
                           const std::map<std::string, std::string>& files);

// Tells files apart. It is no defence against someone who wants two to look alike.
std::string digest_of(std::string_view bytes);

}  // namespace epweave
