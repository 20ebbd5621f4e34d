#include "contract/toml.h"

#include <algorithm>

#include "contract/error.h"
#include "text/strings.h"

namespace epweave {
namespace {

// docs/limits.md states these. toml++ recurses on each part of a key, and looks each table up in a
// list of all the others.
constexpr std::size_t kMostBytes = std::size_t{1} << 20U;
constexpr std::size_t kMostKeyParts = 32;
constexpr std::size_t kMostTables = 20'000;

// The offset after the string that starts at `at`, or at which it breaks off.
std::size_t after_string(std::string_view text, std::size_t at) {
  const char quote = text[at];
  const std::string triple(3, quote);
  const bool multiline = text.substr(at).starts_with(triple);
  for (at += multiline ? 3 : 1; at < text.size(); ++at) {
    if (text[at] == '\\' && quote == '"') {
      ++at;
    } else if (multiline && text.substr(at).starts_with(triple)) {
      return std::min(text.find_first_not_of(quote, at), text.size());
    } else if (!multiline && (text[at] == quote || text[at] == '\n')) {
      return at + 1;
    }
  }
  return text.size();
}

void check_limits(std::string_view text, const Code& code) {
  if (text.size() > kMostBytes) throw Error(code, "the file is larger than the limit of 1 MiB");
  std::size_t parts = 1;
  std::size_t tables = 0;
  for (std::size_t at = 0; at < text.size();) {
    const char byte = text[at];
    if (byte == '.') ++parts;
    if (byte == '.' || byte == '[' || byte == '{') ++tables;
    if (byte == '=' || byte == ',' || byte == '\n') parts = 1;
    if (parts > kMostKeyParts || tables > kMostTables) {
      throw Error(code,
                  parts > kMostKeyParts
                      ? concat("a key has more than ", kMostKeyParts, " parts")
                      : concat("the file has more than ", kMostTables, " tables, lists and dots"),
                  LineTable(text).locate(at));
    }
    if (byte == '"' || byte == '\'') {
      at = after_string(text, at);
    } else {
      at = byte == '#' ? text.find('\n', at) : at + 1;
    }
  }
}

}  // namespace

toml::table parse_toml(std::string_view text, const Code& code) {
  if (text.find('\0') != std::string_view::npos) {
    throw Error(code, "the file seems to be UTF-16, and TOML must be UTF-8");
  }
  check_limits(text, code);
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    const toml::source_position at = error.source().begin;
    throw Error(code, concat("this is not valid TOML: ", error.description()),
                Location{at.line, at.column});
  }
}

}  // namespace epweave
