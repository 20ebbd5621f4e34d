#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "plan/balance.h"

namespace epweave {

// The rows that each expert of each block was sent.
using Loads = std::map<std::string, std::vector<double>>;

// The loads of a running model, with where its experts are now.
struct BalanceRequest {
  struct Block {
    std::vector<double> loads;
    Owners owners;
    std::vector<std::int64_t> runs;
  };

  std::int64_t ranks = 1;
  std::vector<std::pair<std::string, Block>> blocks;
};

// Both throw Error.
Loads parse_loads(std::string_view text);
BalanceRequest parse_balance_request(std::string_view text);

}  // namespace epweave
