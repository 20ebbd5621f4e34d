#include "cli/io/console.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "text/strings.h"

namespace epweave {
namespace {

bool output_was_lost = false;

std::string_view environment_value(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets any
  return value == nullptr ? "" : value;
}

bool wants_color(std::FILE* stream) {
  return ::isatty(::fileno(stream)) != 0 && environment_value("NO_COLOR").empty() &&
         environment_value("TERM") != "dumb";
}

}  // namespace

Console::Console(std::FILE* stream, std::string_view color)
    : stream_(stream), colored_(color == "always" || (color == "auto" && wants_color(stream))) {}

void Console::write(std::string_view text) const {
  if (text.empty()) return;
  if (stream_ != stdout) flush_standard_output();  // Keeps the order when both go to one place.
  const bool complete = std::fwrite(text.data(), 1, text.size(), stream_) == text.size();
  if (!complete && stream_ == stdout && errno != EPIPE) output_was_lost = true;
}

void Console::write_patch(std::string_view patch) const {
  if (!colored_) return write(patch);
  for (std::size_t number = 1; !patch.empty(); ++number) {
    const std::string_view line = patch.substr(0, patch.find('\n'));
    patch.remove_prefix(line.size() + 1);
    const Tint tint = number <= 2             ? Tint::kBold
                      : line.starts_with('+') ? Tint::kGreen
                      : line.starts_with('-') ? Tint::kRed
                                              : Tint::kCyan;
    write(concat(line.starts_with(' ') ? std::string(line) : tinted(tint, line), '\n'));
  }
}

std::string Console::tinted(Tint tint, std::string_view text) const {
  if (!colored_) return std::string(text);
  return concat("\x1b[", static_cast<int>(tint), 'm', text, "\x1b[0m");
}

bool flush_standard_output() {
  if (std::fflush(stdout) != 0 && errno != EPIPE) output_was_lost = true;
  return !output_was_lost;
}

}  // namespace epweave
