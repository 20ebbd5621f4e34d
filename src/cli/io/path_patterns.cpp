#include "cli/io/path_patterns.h"

#include <fnmatch.h>

#include <algorithm>
#include <ranges>

#include "cli/io/paths.h"
#include "text/lines.h"

namespace epweave {
namespace {

constexpr std::string_view kAnyFolders = "**";

std::vector<std::string> split_path(std::string_view path) {
  std::vector<std::string> names;
  for (std::size_t begin = 0; begin < path.size();) {
    const std::size_t end = std::min(path.find('/', begin), path.size());
    if (end > begin) names.emplace_back(path.substr(begin, end - begin));
    begin = end + 1;
  }
  return names;
}

// Only the latest "**" ever needs to take more names, so there is no exponential backtracking.
bool segments_match(const std::vector<std::string>& segments,
                    const std::vector<std::string>& names) {
  std::size_t segment = 0;
  std::size_t retry_segment = 0;
  std::size_t retry_name = 0;
  for (std::size_t name = 0; name < names.size();) {
    const bool has_more = segment < segments.size();
    if (has_more && segments[segment] == kAnyFolders) {
      retry_segment = ++segment;
      retry_name = name;
    } else if (has_more && ::fnmatch(segments[segment].c_str(), names[name].c_str(), 0) == 0) {
      ++segment;
      ++name;
    } else if (retry_segment > 0) {
      segment = retry_segment;
      name = ++retry_name;
    } else {
      return false;
    }
  }
  return segment == segments.size();
}

}  // namespace

void PathPatterns::add(std::string_view pattern) {
  Pattern added;
  added.negated = pattern.starts_with('!');
  if (added.negated) pattern.remove_prefix(1);
  added.folders_only = pattern.ends_with('/');
  if (added.folders_only) pattern.remove_suffix(1);
  added.segments = split_path(pattern);
  if (added.segments.empty()) return;

  if (added.segments.back() == kAnyFolders) added.segments.emplace_back("*");
  if (pattern.find('/') == std::string_view::npos) {
    added.segments.emplace(added.segments.begin(), kAnyFolders);
  }
  constexpr std::string_view kWildcards = "*?[]\\";
  const std::string& last = added.segments.back();
  added.prefix = last.substr(0, last.find_first_of(kWildcards));
  added.suffix = last.substr(last.find_last_of(kWildcards) + 1);
  patterns_.push_back(std::move(added));
}

void PathPatterns::add_lines(std::string_view text) {
  for (std::size_t at = line_begin(text, 0); at < text.size(); at = next_line(text, at)) {
    std::string_view line = text.substr(at, line_end(text, at) - at);
    while (line.ends_with(' ') && !line.ends_with("\\ ")) line.remove_suffix(1);
    if (!line.starts_with('#')) add(line);
  }
}

std::optional<bool> PathPatterns::verdict(std::string_view path, bool is_folder) const {
  const std::string_view name = file_name_of(path);
  std::vector<std::string> names;
  for (const Pattern& pattern : std::views::reverse(patterns_)) {
    if (pattern.folders_only && !is_folder) continue;
    if (!name.ends_with(pattern.suffix) || !name.starts_with(pattern.prefix)) continue;
    if (names.empty()) names = split_path(path);
    if (segments_match(pattern.segments, names)) return !pattern.negated;
  }
  return std::nullopt;
}

}  // namespace epweave
