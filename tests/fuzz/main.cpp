// Runs the target that EPWEAVE_FUZZ_TARGET names.

#include <cstdint>
#include <cstdlib>

#include "contract/error.h"
#include "target.h"

namespace epweave::fuzz {
namespace {

void (*chosen)(std::string_view) = nullptr;

}  // namespace

Target::Target(const char* name, void (*read)(std::string_view bytes)) noexcept {
  const char* wanted = std::getenv("EPWEAVE_FUZZ_TARGET");  // NOLINT(concurrency-mt-unsafe)
  if (wanted != nullptr && std::string_view(wanted) == name) chosen = read;
}

}  // namespace epweave::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace epweave;
  fuzz::require(fuzz::chosen != nullptr);
  try {
    fuzz::chosen({reinterpret_cast<const char*>(data), size});
  } catch (const Error& error) {
    fuzz::require(error.code() != codes::kUnexpectedFailure && error.code() != codes::kSelfCheck);
  }
  return 0;
}
