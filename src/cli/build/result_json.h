#pragma once

#include <nlohmann/json.hpp>

#include "contract/finding.h"
#include "contract/json.h"
#include "contract/region.h"

// What the JSON report and the build report have in common.
namespace epweave {

Json json_list(const auto& items, const auto& convert) {
  Json list = Json::array();
  for (const auto& item : items) list.push_back(convert(item));
  return list;
}

inline Json patch_json(const Patch& patch) {
  return {{"module", patch.module},
          {"class", patch.class_name},
          {"kind", name_of(patch.kind)},
          {"source_form", patch.source_form}};
}

inline Json finding_json(const Finding& finding) {
  const Location at = shown_location(finding.location);
  return {{"severity", name_of(finding.severity)},
          {"code", finding.code.id},
          {"line", at.line},
          {"column", at.column},
          {"class", finding.class_name},
          {"cause", finding.cause},
          {"remedy", finding.code.remedy}};
}

}  // namespace epweave
