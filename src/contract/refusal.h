#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

#include "contract/finding.h"

namespace epweave {

// Ends the work on one class. The rest of the file is still examined.
class Refusal : public std::runtime_error {
 public:
  Refusal(const Code& code, std::size_t offset, const std::string& cause)
      : std::runtime_error(cause), code_(code), offset_(offset) {}

  [[nodiscard]] const Code& code() const { return code_; }
  [[nodiscard]] std::size_t offset() const { return offset_; }

 private:
  Code code_;
  std::size_t offset_;
};

}  // namespace epweave
