#include "syntax/encoding.h"

#include <re2/re2.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <nlohmann/json.hpp>

#include "contract/error.h"
#include "text/lines.h"
#include "text/strings.h"

namespace epweave {
namespace {

Codec& installed_codec() {
  static Codec codec = nullptr;
  return codec;
}

[[noreturn]] void fail(std::size_t offset, const std::string& cause) {
  throw SourceError(codes::kEncoding, offset, cause);
}

// Whole words at a time, because nearly all source is ASCII.
std::size_t next_non_ascii(std::string_view source, std::size_t at) {
  constexpr std::size_t kStride = 32;
  for (; at + kStride <= source.size(); at += kStride) {
    std::array<std::uint64_t, 4> words{};
    std::memcpy(words.data(), &source[at], kStride);
    if (((words[0] | words[1] | words[2] | words[3]) & 0x8080808080808080U) != 0) break;
  }
  while (at < source.size() && static_cast<unsigned char>(source[at]) < 0x80) ++at;
  return at;
}

}  // namespace

void use_codec(Codec codec) { installed_codec() = codec; }

std::string declared_encoding(std::string_view source) {
  static const RE2 coding(R"(coding[:=][ \t]*([-\w.]{1,100}))", RE2::Latin1);  // PEP 263
  std::size_t begin = line_begin(source, 0);
  for (int line = 0; line < 2; ++line, begin = next_line(source, begin)) {
    if (is_blank_line(source, begin)) continue;
    const std::size_t first = source.find_first_not_of(" \t\f", begin);
    if (source[first] != '#') break;
    const std::string_view comment = source.substr(first, line_end(source, first) - first);
    if (std::string name; RE2::PartialMatch(comment, coding, &name)) return name;
  }
  return "utf-8";
}

bool has_wide_encoding(std::string_view source) {
  return source.starts_with("\xFF\xFE") || source.starts_with("\xFE\xFF") ||
         source.substr(0, 2).find('\0') != std::string_view::npos;
}

void mask_non_ascii(std::string_view source, std::string& masked) {
  if (has_wide_encoding(source)) {
    fail(0, "the file is saved as UTF-16 or UTF-32, which Python cannot read");
  }
  if (const std::size_t nul = source.find('\0'); nul != std::string_view::npos) {
    fail(nul, "the file holds a NUL byte");
  }
  static const RE2 utf8(R"((?i)utf8|utf[-_]8([-_].*)?)");
  if (const std::string name = declared_encoding(source); !RE2::FullMatch(name, utf8)) {
    if (source.starts_with(kByteOrderMark)) {
      fail(0, "the file has a UTF-8 byte order mark but declares another encoding");
    }
    if (installed_codec() == nullptr) fail(0, concat("there is no codec for '", name, '\''));
    masked = installed_codec()(source, name);
    return;
  }
  for (std::size_t at = next_non_ascii(source, 0); at < source.size();) {
    const std::size_t begin = at;
    while (at < source.size() && static_cast<unsigned char>(source[at]) >= 0x80) masked[at++] = '_';
    // As strict as CPython, which RE2 is not.
    if (!nlohmann::json::accept(concat('"', source.substr(begin, at - begin), '"'))) {
      fail(begin, "this text is not valid UTF-8, and the file declares no other encoding");
    }
    at = next_non_ascii(source, at);
  }
}

}  // namespace epweave
