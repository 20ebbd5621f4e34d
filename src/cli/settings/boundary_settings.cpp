#include "cli/settings/boundary_settings.h"

#include <algorithm>
#include <map>

#include "contract/error.h"
#include "text/strings.h"

namespace epweave {
namespace {

using AxisPlacements = std::map<std::string, std::string>;

bool is_placement(std::string_view text) {
  if (text == "R" || text == "P(sum)") return true;
  if (!text.starts_with("S(") || !text.ends_with(')')) return false;
  std::string_view dimension = text.substr(2, text.size() - 3);
  if (dimension.starts_with('-')) dimension.remove_prefix(1);
  return dimension.size() == 1 && dimension.front() >= '0' && dimension.front() <= '9';
}

AxisPlacements read_placements(const SettingsTable& entry, std::string_view key) {
  AxisPlacements placements;
  const auto add = [&](const std::string& axis, const Setting<std::string>& written) {
    if (axis.empty() || !std::ranges::all_of(axis, is_word_byte) || !is_placement(written.value)) {
      throw Error(codes::kBadSettings,
                  concat('`', axis, " = \"", written.value,
                         "\"` is not a mesh axis with a placement such as R, S(1) or P(sum)"),
                  written.location);
    }
    placements[axis] = written.value;
  };
  if (entry.has_table(key)) {
    const SettingsTable axes = *entry.table(key);
    for (const std::string& axis : axes.keys()) add(axis, *axes.value<std::string>(axis));
  } else if (const auto only = entry.value<std::string>(key)) {
    add("ep", *only);
  }
  return placements;
}

std::string spelled(const AxisPlacements& placements) {
  std::vector<std::string> parts;
  for (const auto& [axis, placement] : placements) parts.push_back(concat(axis, '=', placement));
  return join(parts, " ");
}

// A destination that is left out is the same as its source.
void read_move(const SettingsTable& entry, std::size_t first, BoundaryContract& contract) {
  const std::string_view source_key = kPlacementKeys.at(first);
  const std::string_view target_key = kPlacementKeys.at(first + 1);
  const AxisPlacements source = read_placements(entry, source_key);
  AxisPlacements target = source;
  for (const auto& [axis, placement] : read_placements(entry, target_key)) {
    const auto reject = [&, name = axis](std::string_view why) {
      throw Error(codes::kBadSettings, concat('`', target_key, "` on axis `", name, "` ", why),
                  *entry.location_of(target_key));
    };
    if (!source.contains(axis))
      reject(concat("needs `", source_key, "` to say where the tensors are"));
    if (placement == "P(sum)" && source.at(axis) != placement)
      reject("cannot turn a value into a partial sum");
    target[axis] = placement;
  }
  contract.placements.at(first) = spelled(source);
  contract.placements.at(first + 1) = spelled(target);
}

Declaration read_declaration(const SettingsTable& entry) {
  entry.allow_keys(
      {"class", "match", "experts", "local_compute_fn", "in_src", "in_dst", "out_src", "out_dst"});
  const auto text = [&](std::string_view key, bool (*is_valid)(std::string_view),
                        std::string_view wanted) {
    const auto setting = entry.value<std::string>(key);
    if (setting && !is_valid(setting->value)) {
      throw Error(codes::kBadSettings, concat('`', key, "` must be ", wanted), setting->location);
    }
    return setting ? setting->value : std::string();
  };
  Declaration declaration;
  declaration.location = entry.location();
  declaration.class_name = text("class", is_dotted_name, "the name of a class");
  declaration.pattern = text(
      "match", [](std::string_view pattern) { return !pattern.empty(); },
      "a pattern such as \"model.layers.*.mlp\"");
  declaration.experts = text("experts", is_dotted_name, "the name of an attribute");
  BoundaryContract& contract = declaration.contract;
  contract.compute_fn = text("local_compute_fn", is_compute_fn, "written as \"module:function\"");
  read_move(entry, 0, contract);
  read_move(entry, 2, contract);
  if (declaration.class_name.empty() == declaration.pattern.empty()) {
    throw Error(codes::kBadSettings, "a boundary needs either `class` or `match`",
                declaration.location);
  }
  return declaration;
}

}  // namespace

std::vector<Declaration> read_declarations(const SettingsTable& settings) {
  std::vector<Declaration> declarations;
  for (const SettingsTable& entry : settings.tables("boundary"))
    declarations.push_back(read_declaration(entry));
  return declarations;
}

}  // namespace epweave
