#include "syntax/encoding.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "contract/error.h"
#include "text/lines.h"
#include "text/strings.h"

namespace epweave {
namespace {

enum class Family : std::uint8_t { kUtf8, kAsciiSafe, kDoubleByte, kShiftJis };

[[noreturn]] void fail(std::size_t offset, const std::string& cause) {
  throw SourceError(codes::kEncoding, offset, cause);
}

// The name in a PEP 263 comment, in lower case and without separators.
std::string coding_in(std::string_view comment) {
  for (std::size_t at = comment.find("coding"); at != std::string_view::npos;
       at = comment.find("coding", at + 1)) {
    std::string_view rest = comment.substr(at + 6);
    if (!rest.starts_with(':') && !rest.starts_with('=')) continue;
    rest.remove_prefix(std::min(rest.size(), rest.find_first_not_of(" \t", 1)));
    std::string name;
    for (const unsigned char byte : rest) {
      if (std::isalnum(byte) != 0) {
        name += static_cast<char>(std::tolower(byte));
      } else if (byte != '-' && byte != '_' && byte != '.') {
        break;
      }
    }
    if (!name.empty()) return name;
  }
  return {};
}

Family family_of(const std::string& name) {
  const auto among = [&](std::initializer_list<std::string_view> prefixes) {
    return std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
  };
  if (among({"utf8", "u8", "cp65001"})) return Family::kUtf8;
  if (among({"shiftjis", "sjis", "cp932", "ms932", "mskanji"})) return Family::kShiftJis;
  if (among({"gb", "cp936", "ms936", "big5", "cp950", "ms950", "cp949", "ms949", "uhc", "johab"})) {
    return Family::kDoubleByte;
  }
  if (among({"ascii", "usascii", "latin", "l1", "iso8859", "isolatin", "cp125", "windows125", "cp8",
             "cp437", "cp737", "cp775", "koi8", "mac", "euc", "tis620"})) {
    return Family::kAsciiSafe;
  }
  fail(0, concat("the declared encoding '", name, "' is not one that epweave can edit"));
}

std::size_t utf8_length(std::string_view source, std::size_t at) {
  const auto lead = static_cast<unsigned char>(source[at]);
  const std::size_t length = 2U + (lead >= 0xE0 ? 1U : 0U) + (lead >= 0xF0 ? 1U : 0U);
  const std::string_view trail = source.substr(at + 1, length - 1);
  const bool valid = lead >= 0xC2 && lead <= 0xF4 && trail.size() == length - 1 &&
                     std::ranges::all_of(trail, [](unsigned char byte) { return byte >> 6U == 2; });
  if (!valid) fail(at, "this byte is not valid UTF-8, and the file declares no other encoding");
  return length;
}

std::size_t character_length(std::string_view source, std::size_t at, Family family) {
  if (family == Family::kUtf8) return utf8_length(source, at);
  const auto lead = static_cast<unsigned char>(source[at]);
  const bool half_width_kana = family == Family::kShiftJis && lead >= 0xA0 && lead <= 0xDF;
  if (family == Family::kAsciiSafe || half_width_kana || lead == 0x80) return 1;
  if (at + 1 == source.size() || static_cast<unsigned char>(source[at + 1]) < '0') {
    fail(at, "this byte is not valid in the declared encoding");
  }
  return 2;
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

std::string declared_encoding(std::string_view source) {
  std::size_t begin = line_begin(source, 0);
  for (int line = 0; line < 2; ++line, begin = next_line(source, begin)) {
    if (is_blank_line(source, begin)) continue;
    const std::size_t first = source.find_first_not_of(" \t\f", begin);
    if (source[first] != '#') break;
    std::string name = coding_in(source.substr(first, line_end(source, first) - first));
    if (!name.empty()) return name;
  }
  return "utf8";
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
  const Family family = family_of(declared_encoding(source));
  if (source.starts_with(kByteOrderMark) && family != Family::kUtf8) {
    fail(0, "the file has a UTF-8 byte order mark but declares another encoding");
  }
  for (std::size_t at = next_non_ascii(source, 0); at < source.size();) {
    const std::size_t length = character_length(source, at, family);
    masked.replace(at, length, length, '_');
    at = next_non_ascii(source, at + length);
  }
}

}  // namespace epweave
