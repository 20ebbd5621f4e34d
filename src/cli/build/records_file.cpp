#include "cli/build/records_file.h"

#include <nlohmann/json.hpp>

#include "cli/io/disk.h"
#include "cli/io/exit.h"
#include "cli/io/paths.h"
#include "contract/error.h"
#include "text/strings.h"

namespace epweave {
namespace {

using RecordJson = nlohmann::json;

constexpr int kRecordsFormat = 1;

// These end up in generated source, so they must be plain names.
std::string checked(std::string text, bool (*is_valid)(std::string_view), std::string_view what) {
  if (!text.empty() && !is_valid(text))
    throw std::invalid_argument(concat('`', text, "` is not ", what));
  return text;
}

bool is_module_name(std::string_view text) {
  return std::ranges::all_of(text, [](char byte) {
    return byte >= ' ' && byte <= '~' && byte != '"' && byte != '\'' && byte != '\\';
  });
}

std::string source_path(const RecordJson& entry, const std::string& records_path) {
  const auto written = entry.at("source_file").get<std::string>();
  const std::string path =
      absolute_path(written.starts_with('/') ? written : concat(folder_of(records_path), written));
  return real_path(path).value_or(path);
}

std::vector<ParameterRecord> parameters_of(const RecordJson& owner) {
  std::vector<ParameterRecord> parameters;
  for (const auto& [name, entry] : owner.at("parameters").items()) {
    for (const RecordJson& size : entry.at("shape")) {
      if (!size.is_number_unsigned())
        throw std::invalid_argument(concat('`', name, "` has a bad shape"));
    }
    parameters.push_back({name, entry.at("shape").get<std::vector<std::uint64_t>>(),
                          entry.at("dtype").get<std::string>()});
  }
  return parameters;
}

BlockRecord block_of(const RecordJson& entry, const std::string& records_path) {
  BlockRecord block;
  block.name =
      checked(entry.at("name").get<std::string>(), is_module_name, "a module's name in ASCII");
  block.class_name = entry.at("class").get<std::string>();
  block.source_file = source_path(entry, records_path);
  if (const RecordJson& forward = entry.at("forward"); !forward.is_null()) {
    block.forward = {forward.at("function").get<std::string>(), source_path(forward, records_path),
                     forward.at("bound").get<std::string>() == "instance"};
  }
  for (const RecordJson& attribute : entry.at("experts")) {
    block.experts.push_back(checked(attribute.get<std::string>(), is_dotted_name, "an attribute"));
  }
  if (const RecordJson& count = entry.at("expert_count"); count.is_number_unsigned()) {
    block.expert_count = count.get<std::uint64_t>();
  }
  if (const RecordJson& function = entry.at("local_compute_fn"); !function.is_null()) {
    block.compute_fn = checked(function.get<std::string>(), is_compute_fn, "`module:function`");
  }
  block.parameters = parameters_of(entry);
  return block;
}

Records parse_records(std::string_view text, const std::string& path) {
  const RecordJson document = RecordJson::parse(text);
  if (!document.is_object() || document.value("kind", "") != "epweave-records") {
    throw std::invalid_argument("this is not a records file");
  }
  if (const int format = document.at("format").get<int>(); format != kRecordsFormat) {
    throw std::invalid_argument(concat("format ", format, " needs a newer epweave"));
  }
  Records records;
  for (const RecordJson& entry : document.at("blocks"))
    records.blocks.push_back(block_of(entry, path));
  records.parameters = parameters_of(document);
  return records;
}

}  // namespace

Records read_records(const std::string& path) {
  try {
    FileReader reader;
    return parse_records(reader.read(path), path);
  } catch (const std::exception& error) {
    std::string_view cause = error.what();
    if (cause.starts_with("[json.exception")) cause.remove_prefix(cause.find("] ") + 2);
    throw UsageError(concat(path, ": ", cause, "; write it again with `python -m epweave record`"));
  }
}

}  // namespace epweave
