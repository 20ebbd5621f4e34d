#pragma once

#include <stdexcept>
#include <string>

#include "contract/finding.h"

namespace epweave {

// Ends the work on one file. Other files are still processed.
class Failure : public std::runtime_error {
 public:
  Failure(const Code& code, const std::string& cause, Location location = {})
      : std::runtime_error(cause), code_(code), location_(location) {}

  [[nodiscard]] Finding finding() const { return {Severity::kError, code_, location_, {}, what()}; }

 private:
  Code code_;
  Location location_;
};

// The command line makes no sense. Ends the run.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace epweave
