// epweave's own JSON and SARIF 2.1.0, which share a file because the JSON header is slow to
// compile.

#include <array>
#include <cctype>
#include <map>
#include <utility>

#include "cli/build/result_json.h"
#include "cli/io/git.h"
#include "cli/io/paths.h"
#include "cli/output/printer.h"
#include "cli/version.h"
#include "text/hash.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr int kReportFormat = 1;
constexpr std::array<std::string_view, 4> kStatusNames = {"unchanged", "changed", "excluded",
                                                          "failed"};

Json region_json(const RegionSummary& region) {
  Json entry{{"method", region.method},      {"kind", name_of(region.kind)},
             {"experts", region.experts},    {"rule", region.rule},
             {"line", region.location.line}, {"column", region.location.column},
             {"runs", region.way()}};
  if (!region.reason.empty()) entry["reason"] = region.reason;
  return entry;
}

Json lowered_patch_json(const Patch& patch) {
  Json entry = patch_json(patch);
  entry["skip_source_lowering"] = patch.skip_source_lowering;
  return entry;
}

Json block_json(const BlockSummary& block) {
  return {{"class", block.class_name},
          {"line", block.location.line},
          {"column", block.location.column},
          {"state", name_of(block.state)},
          {"regions", json_list(block.regions, region_json)},
          {"patches", json_list(block.patches, lowered_patch_json)}};
}

class JsonPrinter final : public Printer {
 public:
  explicit JsonPrinter(const Console& console) : console_(console) {}

  void add(const FileResult& result) override {
    if (!result.source->named && result.status == FileStatus::kUnchanged && result.blocks.empty() &&
        result.findings.empty()) {
      return;
    }
    files_.push_back({{"path", result.source->name},
                      {"status", kStatusNames.at(static_cast<std::size_t>(result.status))},
                      {"blocks", json_list(result.blocks, block_json)},
                      {"findings", json_list(result.findings, finding_json)}});
  }

  void finish(const Summary& /*summary*/) override {
    console_.write(dump_json({{"format", kReportFormat}, {"files", std::move(files_)}}));
  }

 private:
  Console console_;
  Json files_ = Json::array();
};

std::string uri_reference(std::string_view path) {
  constexpr std::string_view kUnreserved = "/-._~";
  std::string uri;
  for (const char byte : path) {
    const auto value = static_cast<unsigned char>(byte);
    if (std::isalnum(value) != 0 || kUnreserved.find(byte) != std::string_view::npos) {
      uri += byte;
    } else {
      uri += percent_escape(byte);
    }
  }
  return uri;
}

// SARIF reads braces as placeholders and square brackets as links.
Json sarif_text(std::string_view text) {
  std::string escaped;
  for (const char byte : text) {
    if (byte == '{' || byte == '}') escaped += byte;
    if (byte == '[' || byte == ']') escaped += '\\';
    escaped += byte;
  }
  return {{"text", escaped}};
}

class SarifPrinter final : public Printer {
 public:
  explicit SarifPrinter(PrinterSetup setup) : setup_(std::move(setup)) {}

  void add(const FileResult& result) override {
    for (const Finding& finding : annotations_of(result, setup_.invocation)) {
      codes_.emplace(finding.code.id, finding.code);
      const Location at = shown_location(finding.location);
      Json place;
      place["artifactLocation"]["uri"] =
          uri_reference(path_in_repository(absolute_path(result.source->path)));
      place["region"] = {{"startLine", at.line}, {"startColumn", at.column}};
      Json& entry = results_.emplace_back();
      entry["ruleId"] = finding.code.id;
      entry["level"] = name_of(finding.severity);
      entry["message"] = sarif_text(message_of(finding));
      entry["locations"][0]["physicalLocation"] = std::move(place);
    }
  }

  void finish(const Summary& /*summary*/) override {
    Json run;
    run["tool"]["driver"] = {{"name", "epweave"}, {"version", kVersion}, {"rules", Json::array()}};
    for (const auto& [id, code] : codes_) {
      run["tool"]["driver"]["rules"].push_back({{"id", id},
                                                {"shortDescription", sarif_text(code.title)},
                                                {"help", sarif_text(code.remedy)}});
    }
    run["columnKind"] = "unicodeCodePoints";
    run["results"] = std::move(results_);
    setup_.results.write(dump_json({{"version", "2.1.0"}, {"runs", Json::array({run})}}));
  }

 private:
  PrinterSetup setup_;
  std::map<std::string_view, Code> codes_;
  Json results_ = Json::array();
};

}  // namespace

std::unique_ptr<Printer> json_printer(const PrinterSetup& setup) {
  return std::make_unique<JsonPrinter>(setup.results);
}

std::unique_ptr<Printer> sarif_printer(const PrinterSetup& setup) {
  return std::make_unique<SarifPrinter>(setup);
}

}  // namespace epweave
