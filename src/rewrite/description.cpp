#include "rewrite/description.h"

#include <algorithm>

#include "rewrite/source_format.h"
#include "text/strings.h"

namespace epweave {
namespace {

using Row = std::vector<std::string>;

constexpr std::size_t kLongestTable = 84;

// Tables hold only names, so dropping what formatters change leaves their meaning.
std::string essence(std::string_view text) {
  std::string kept;
  for (const char byte : text) {
    if (byte == '\'' || byte == '"') {
      kept += '"';
    } else if (std::string_view(" \t\r\n\\,").find(byte) == std::string_view::npos) {
      kept += byte;
    }
  }
  return kept;
}

void add_table(const std::string& name, const std::vector<Row>& entries,
               std::vector<std::string>& lines) {
  std::vector<std::string> rows;
  for (const Row& entry : entries) {
    std::string row = concat("(\"", join(entry, "\", \""), "\")");
    if (std::ranges::find(rows, row) == rows.end()) rows.push_back(std::move(row));
  }
  const std::string whole = concat(name, " = (", join(rows, ", "), rows.size() == 1 ? ",)" : ")");
  if (whole.size() <= kLongestTable) {
    lines.push_back(whole);
    return;
  }
  lines.push_back(concat(name, " = ("));
  for (const std::string& row : rows) lines.push_back(concat("    ", row, ','));
  lines.emplace_back(")");
}

// Rows of another width are dropped, so that the table is written afresh.
std::vector<Row> read_table(std::string_view text, std::size_t width) {
  std::vector<Row> rows;
  Row row;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] == ')') {
      if (row.size() == width) rows.push_back(row);
      row.clear();
    } else if (text[at] == '"' || text[at] == '\'') {
      const std::size_t end = std::min(text.find_first_of("\"'\\\r\n", at + 1), text.size());
      row.emplace_back(text.substr(at + 1, end - at - 1));
      at = end;
    }
  }
  return rows;
}

}  // namespace

std::vector<std::string> description_lines(const BlockContract& block, std::string_view prefix) {
  std::vector<std::string> lines{concat(prefix, format::kVersionAttribute, " = ", block.format)};
  std::vector<Row> rows;
  for (const MethodContract& method : block.methods) {
    for (const Region& region : method.regions) {
      rows.push_back({method.name, std::string(name_of(region.kind)), region.experts});
    }
  }
  add_table(concat(prefix, format::kRegionsAttribute), rows, lines);
  rows.clear();
  for (const auto& [module, contract] : block.declared) {
    Row& row = rows.emplace_back(Row{module, contract.compute_fn});
    row.insert(row.end(), contract.placements.begin(), contract.placements.end());
  }
  if (!rows.empty()) add_table(concat(prefix, format::kBoundariesAttribute), rows, lines);
  return lines;
}

StandingFacts read_description(std::string_view regions_table, std::string_view declared_table) {
  StandingFacts facts;
  for (const Row& row : read_table(regions_table, 3)) {
    if (const auto kind = region_kind_named(row[1]))
      facts.regions.push_back({row[0], *kind, row[2], {}, {}, false});
  }
  for (const Row& row : read_table(declared_table, 2 + kPlacementKeys.size())) {
    facts.declared.push_back({row[0], {row[1], {row[2], row[3], row[4], row[5]}}});
  }
  return facts;
}

bool same_description(std::string_view left, std::string_view right) {
  return essence(left) == essence(right);
}

}  // namespace epweave
