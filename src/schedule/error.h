#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace epweave::schedule {

enum class Fault : std::uint8_t { kGraph, kTopology, kOverflow, kImage, kReplay };

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& cause, std::size_t line = 1)
      : std::runtime_error(cause), fault_(fault), line_(line) {}

  [[nodiscard]] Fault fault() const { return fault_; }
  [[nodiscard]] std::size_t line() const { return line_; }  // In a graph's text.

 private:
  Fault fault_;
  std::size_t line_;
};

}  // namespace epweave::schedule
