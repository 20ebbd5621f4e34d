#pragma once

#include <unistd.h>

#include <cerrno>
#include <string>
#include <string_view>
#include <system_error>

#include "contract/error.h"
#include "text/strings.h"

namespace epweave {

// Owns an open file, or holds -1.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { reset(-1); }

  void reset(int number) {
    if (is_open()) ::close(number_);
    number_ = number;
  }
  [[nodiscard]] bool is_open() const { return number_ >= 0; }
  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

// Says what failed, with the reason that errno holds.
inline Error system_failure(const Code& code, std::string_view what) {
  const int reason = errno;
  return {code, concat(what, ": ", std::generic_category().message(reason))};
}

}  // namespace epweave
