// epweave's own JSON and SARIF 2.1.0, which share a file because the JSON header is slow to
// compile.

#include <array>
#include <cctype>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "cli/io/git.h"
#include "cli/io/paths.h"
#include "cli/output/printer.h"
#include "cli/version.h"
#include "text/hash.h"
#include "text/strings.h"

namespace epweave {
namespace {

using Document = nlohmann::ordered_json;

constexpr int kReportFormat = 1;
constexpr std::array<std::string_view, 4> kStatusNames = {"unchanged", "changed", "excluded",
                                                          "failed"};

void write_document(const Console& console, const Document& document) {
  console.write(document.dump(2, ' ', false, Document::error_handler_t::replace) + '\n');
}

Document to_json_array(const auto& items, const auto& convert) {
  Document array = Document::array();
  for (const auto& item : items) array.push_back(convert(item));
  return array;
}

Document region_json(const RegionSummary& region) {
  return {{"method", region.method},      {"kind", name_of(region.kind)},
          {"experts", region.experts},    {"rule", region.rule},
          {"line", region.location.line}, {"column", region.location.column}};
}

Document patch_json(const Patch& patch) {
  return {{"module", patch.module},
          {"class", patch.class_name},
          {"kind", name_of(patch.kind)},
          {"source_form", patch.source_form},
          {"skip_source_lowering", patch.skip_source_lowering}};
}

Document block_json(const BlockSummary& block) {
  return {{"class", block.class_name},
          {"line", block.location.line},
          {"column", block.location.column},
          {"state", name_of(block.state)},
          {"regions", to_json_array(block.regions, region_json)},
          {"patches", to_json_array(block.patches, patch_json)}};
}

Document finding_json(const Finding& finding) {
  const Location at = shown_location(finding.location);
  return {{"severity", name_of(finding.severity)},
          {"code", finding.code.id},
          {"line", at.line},
          {"column", at.column},
          {"class", finding.class_name},
          {"cause", finding.cause},
          {"remedy", finding.code.remedy}};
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
                      {"blocks", to_json_array(result.blocks, block_json)},
                      {"findings", to_json_array(result.findings, finding_json)}});
  }

  void finish(const Summary& /*summary*/) override {
    write_document(console_, {{"format", kReportFormat}, {"files", std::move(files_)}});
  }

 private:
  Console console_;
  Document files_ = Document::array();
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
Document sarif_text(std::string_view text) {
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
      Document place;
      place["artifactLocation"]["uri"] =
          uri_reference(path_in_repository(absolute_path(result.source->path)));
      place["region"] = {{"startLine", at.line}, {"startColumn", at.column}};
      Document& entry = results_.emplace_back();
      entry["ruleId"] = finding.code.id;
      entry["level"] = name_of(finding.severity);
      entry["message"] = sarif_text(message_of(finding));
      entry["locations"][0]["physicalLocation"] = std::move(place);
    }
  }

  void finish(const Summary& /*summary*/) override {
    Document run;
    run["tool"]["driver"] = {
        {"name", "epweave"}, {"version", kVersion}, {"rules", Document::array()}};
    for (const auto& [id, code] : codes_) {
      run["tool"]["driver"]["rules"].push_back({{"id", id},
                                                {"shortDescription", sarif_text(code.title)},
                                                {"help", sarif_text(code.remedy)}});
    }
    run["columnKind"] = "unicodeCodePoints";
    run["results"] = std::move(results_);
    write_document(setup_.results, {{"version", "2.1.0"}, {"runs", Document::array({run})}});
  }

 private:
  PrinterSetup setup_;
  std::map<std::string_view, Code> codes_;
  Document results_ = Document::array();
};

}  // namespace

std::unique_ptr<Printer> json_printer(const PrinterSetup& setup) {
  return std::make_unique<JsonPrinter>(setup.results);
}

std::unique_ptr<Printer> sarif_printer(const PrinterSetup& setup) {
  return std::make_unique<SarifPrinter>(setup);
}

}  // namespace epweave
