#pragma once

#include <cstddef>
#include <functional>

namespace epweave {

// Calls `work` for each index below `count`, on several threads. Each call returns what is to be
// done with its result, and those steps run one at a time, in index order. Work never runs far
// ahead of them, which bounds the results held. The first exception is rethrown.
void for_each_in_order(std::size_t count,
                       const std::function<std::function<void()>(std::size_t)>& work);

}  // namespace epweave
