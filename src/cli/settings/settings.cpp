#include "cli/settings/settings.h"

#include <cctype>

#include "cli/io/paths.h"
#include "cli/settings/boundary_settings.h"
#include "contract/error.h"
#include "text/strings.h"
#include "text/suggest.h"

namespace epweave {
namespace {

// A pattern that can never match would leave its files unprotected, and nobody would be told.
std::string_view flaw_of_pattern(std::string_view pattern) {
  if (pattern.find_first_not_of("!/ ") == std::string_view::npos) return "is empty";
  if (pattern.starts_with(' ') || pattern.ends_with(' ')) return "starts or ends with a space";
  if (concat('/', pattern, '/').find("/../") != std::string::npos) {
    return "leaves the folder of the settings file";
  }
  for (std::size_t i = 0; i + 1 < pattern.size(); ++i) {
    if (pattern[i] == '\\' && std::isalnum(static_cast<unsigned char>(pattern[i + 1])) != 0) {
      return "has a backslash; separate folders with `/`";
    }
  }
  if (pattern.find(',', pattern.find('{')) != std::string_view::npos) {
    return "has alternatives in braces; write one pattern for each";
  }
  return {};
}

PathPatterns read_exclude(const SettingsTable& table, std::string_view folder) {
  PathPatterns patterns;
  for (const auto& [written, location] : table.strings("exclude")) {
    if (const std::string_view flaw = flaw_of_pattern(written); !flaw.empty()) {
      throw Error(codes::kBadSettings, concat("the pattern `", written, "` ", flaw), location);
    }
    const std::string_view negation = written.starts_with('!') ? "!" : "";
    std::string_view pattern = std::string_view(written).substr(negation.size());
    // Both of these name a path from the settings' folder, which .gitignore spells "/path".
    if (pattern.starts_with("./")) pattern.remove_prefix(1);
    if (pattern.starts_with(folder)) pattern.remove_prefix(folder.size() - 1);
    patterns.add(concat(negation, pattern == "." || pattern == "/" ? "*" : pattern));
  }
  return patterns;
}

std::vector<Setting<std::string>> read_rule_folders(const SettingsTable& table,
                                                    std::string_view folder) {
  std::vector<Setting<std::string>> folders = table.strings("rules");
  for (auto& [path, location] : folders) {
    path = as_folder(absolute_path(path.starts_with('/') ? path : concat(folder, path)));
  }
  return folders;
}

void reject_header(const SettingsTable& document, std::string_view key, const std::string& advice) {
  if (const auto location = document.location_of(key)) {
    throw Error(codes::kBadSettings, advice, *location);
  }
}

// By text, so that a file which never mentions epweave need not be parsed.
void reject_misspelled_tool(std::string_view text) {
  constexpr std::string_view kHeader = "[tool.";
  for (std::size_t at = line_begin(text, 0); at < text.size(); at = next_line(text, at)) {
    if (!text.substr(at).starts_with(kHeader)) continue;
    const std::string_view rest = text.substr(at + kHeader.size());
    const std::string_view tool = rest.substr(0, rest.find_first_of(".] \t\r\n"));
    if (tool == "epweave" || !is_slip_for(tool, "epweave")) continue;
    throw Error(codes::kBadSettings,
                concat("unknown table `tool.", tool, "`; did you mean `tool.epweave`?"),
                LineTable(text).locate(at));
  }
}

std::optional<SettingsTable> epweave_table(std::string_view file_name, std::string_view text) {
  if (file_name == kOwnSettingsFile) {
    SettingsTable document = SettingsTable::parse(text);
    for (const std::string_view key : {"tool", "epweave"}) {
      reject_header(document, key, "epweave.toml takes its keys at the top, under no header");
    }
    return document;
  }
  reject_misspelled_tool(text);
  // Most of these files are about other tools, and their mistakes are not ours to report.
  if (text.find("epweave") == std::string_view::npos && text.find('\0') == std::string_view::npos) {
    return std::nullopt;
  }
  const SettingsTable document = SettingsTable::parse(text);
  reject_header(document, "epweave", "unknown table `epweave`; did you mean `tool.epweave`?");
  const std::optional<SettingsTable> tools = document.table("tool");
  return tools ? tools->table("epweave") : std::nullopt;
}

}  // namespace

std::optional<Settings> parse_settings(const std::string& path, std::string_view text) {
  const std::optional<SettingsTable> table = epweave_table(file_name_of(path), text);
  if (!table) return std::nullopt;
  table->allow_keys({"boundary", "exclude", "parallel", "rules"});
  return Settings{
      .exclude = read_exclude(*table, folder_of(path)),
      .rule_folders = read_rule_folders(*table, folder_of(path)),
      .boundaries = read_declarations(*table),
      .parallel = read_parallel_settings(*table),
  };
}

}  // namespace epweave
