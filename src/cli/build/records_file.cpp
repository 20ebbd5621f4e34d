#include "cli/build/records_file.h"

#include <algorithm>

#include "cli/io/disk.h"
#include "cli/io/paths.h"
#include "contract/error.h"
#include "contract/json.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr int kRecordsFormat = 1;

// These end up in generated source, so they must be plain names.
std::string checked(const JsonField& field, bool (*is_valid)(std::string_view),
                    std::string_view what) {
  const std::string& text = field.string();
  if (!text.empty() && !is_valid(text)) field.reject(concat("must be ", what));
  return text;
}

bool is_module_name(std::string_view text) {
  return std::ranges::all_of(text, [](char byte) {
    return byte >= ' ' && byte <= '~' && byte != '"' && byte != '\'' && byte != '\\';
  });
}

std::string source_path(const JsonField& entry, const std::string& records_path) {
  const std::string written = entry["source_file"].string();
  const std::string path =
      absolute_path(written.starts_with('/') ? written : concat(folder_of(records_path), written));
  return real_path(path).value_or(path);
}

std::vector<ParameterRecord> parameters_of(const JsonField& owner) {
  std::vector<ParameterRecord> parameters;
  for (const auto& [name, entry] : owner["parameters"].members()) {
    std::vector<std::uint64_t> shape;
    for (const JsonField& size : entry["shape"].items()) shape.push_back(size.integer());
    parameters.push_back({name, std::move(shape), entry["dtype"].string()});
  }
  return parameters;
}

BlockRecord block_of(const JsonField& entry, const std::string& records_path) {
  BlockRecord block;
  block.name = checked(entry["name"], is_module_name, "a module's name in ASCII");
  block.class_name = entry["class"].string();
  block.source_file = source_path(entry, records_path);
  if (const JsonField forward = entry["forward"]; !forward.is_null()) {
    block.forward = {forward["function"].string(), source_path(forward, records_path),
                     forward["bound"].string() == "instance"};
  }
  for (const JsonField& attribute : entry["experts"].items()) {
    block.experts.push_back(checked(attribute, is_dotted_name, "an attribute"));
  }
  if (const auto count = entry.find("expert_count")) block.expert_count = count->integer();
  if (const JsonField function = entry["local_compute_fn"]; !function.is_null()) {
    block.compute_fn = checked(function, is_compute_fn, "`module:function`");
  }
  block.parameters = parameters_of(entry);
  return block;
}

}  // namespace

Records parse_records(std::string_view text, const std::string& path) {
  const JsonField document = parse_json(text, codes::kBadRecords);
  document.expect_format("epweave-records", kRecordsFormat);
  Records records;
  for (const JsonField& entry : document["blocks"].items())
    records.blocks.push_back(block_of(entry, path));
  records.parameters = parameters_of(document);
  return records;
}

Records read_records(const std::string& path) {
  return about_file(path, [&] { return parse_records(read_whole_file(path), path); });
}

}  // namespace epweave
