#pragma once

#include <stdexcept>

namespace epweave {

inline constexpr int kExitDone = 0;
inline constexpr int kExitWouldChange = 1;
inline constexpr int kExitError = 2;

// The command line makes no sense. Ends the run, and has no code since no file is at fault.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace epweave
