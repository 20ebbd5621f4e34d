#include "plan/loads.h"

#include <numeric>

#include "contract/error.h"
#include "contract/json.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::int64_t kLoadsFormat = 1;
constexpr double kLargestLoad = 1e30;

std::vector<double> read_loads(const JsonField& field) {
  std::vector<double> rows;
  for (const JsonField& load : field.items()) {
    rows.push_back(load.number());
    if (rows.back() < 0 || rows.back() > kLargestLoad) load.reject("must be a count of rows");
  }
  return rows;
}

BalanceRequest::Block read_block(const JsonField& field, std::int64_t ranks) {
  BalanceRequest::Block block{read_loads(field["loads"]), {}, {}};
  const std::int64_t experts = std::ssize(block.loads);
  for (const JsonField& owner : field["owners"].items()) {
    block.owners.push_back(owner.integer(0, ranks - 1));
  }
  if (std::ssize(block.owners) != experts) {
    field["owners"].reject(concat("must have one entry for each of ", experts, " loads"));
  }
  if (!field.has("runs")) {
    block.runs = {experts};
    return block;
  }
  for (const JsonField& run : field["runs"].items()) block.runs.push_back(run.integer(1, experts));
  if (std::accumulate(block.runs.begin(), block.runs.end(), std::int64_t{0}) != experts) {
    field["runs"].reject(concat("must add up to ", experts));
  }
  return block;
}

}  // namespace

Loads parse_loads(std::string_view text) {
  const JsonField root = parse_json(text, codes::kBadLoads);
  root.expect_format("epweave-loads", kLoadsFormat);
  Loads loads;
  for (const auto& [block, field] : root["loads"].members()) loads[block] = read_loads(field);
  return loads;
}

BalanceRequest parse_balance_request(std::string_view text) {
  const JsonField root = parse_json(text, codes::kBadLoads);
  root.expect_format("epweave-balance", kLoadsFormat);
  const auto blocks = root["blocks"].members();
  // Each block keeps a total for each rank.
  const std::int64_t most_ranks = kMostRanks / std::max<std::int64_t>(std::ssize(blocks), 1);
  BalanceRequest request{root["ranks"].integer(1, most_ranks), {}};
  for (const auto& [name, field] : blocks) {
    request.blocks.emplace_back(name, read_block(field, request.ranks));
  }
  return request;
}

}  // namespace epweave
