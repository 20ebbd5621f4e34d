#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "contract/json.h"
#include "session/session.h"

namespace epweave {

inline constexpr std::string_view kBuildReportKind = "epweave-builds";
inline constexpr std::int64_t kBuildReportFormat = 1;

Json::Members build_report(const std::vector<Snapshot>& snapshots);

// Tells files apart. It is no defence against someone who wants two to look alike.
std::string digest_of(std::string_view bytes);

}  // namespace epweave
