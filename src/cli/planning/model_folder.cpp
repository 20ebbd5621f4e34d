#include "cli/planning/model_folder.h"

#include <algorithm>
#include <map>

#include "cli/build/records_file.h"
#include "cli/io/disk.h"
#include "cli/io/paths.h"
#include "cli/planning/input_files.h"
#include "cli/planning/safetensors_files.h"
#include "contract/error.h"
#include "plan/recorded_tree.h"
#include "text/strings.h"
#include "trace/traced_tree.h"

namespace epweave {
namespace {

constexpr std::int64_t kDefaultElementBytes = 4;
constexpr std::size_t kMostWarnings = 3;

ModelKeys builtin_keys() {
  ModelKeys::Aliases aliases;
  for (const RuleFile& file : builtin_rule_files()) {
    if (file.path != "plan/keys.toml") continue;
    const SettingsTable table = SettingsTable::parse(file.text);
    for (const std::string& key : table.keys()) {
      if (key == "format") continue;
      for (const auto& name : table.strings(key)) aliases[key].push_back(name.value);
    }
  }
  return ModelKeys(std::move(aliases));
}

// Reads each Python file once, and asks the rewriter for its blocks.
class SourceCache {
 public:
  SourceCache(Projects& projects, RewriteOptions options)
      : projects_(projects), options_(std::move(options)) {}

  SourceLoader loader() {
    return [this](const std::string& path) { return load(path); };
  }

 private:
  const SourceFile* load(const std::string& path) {
    if (const auto known = files_.find(path); known != files_.end()) return &known->second;
    if (kind_of(path) != FileKind::kFile) return nullptr;
    const Project& project = usable(*projects_.scope_of_file(path).project);
    SourceFile file{path, read_whole_file(path)};
    SourceOutcome outcome = project.rewriter->rewrite(
        file.text, options_, real_path(path).value_or(path), project.settings.boundaries);
    file.blocks = std::move(outcome.blocks);
    file.findings = std::move(outcome.findings);
    // An error that is about no one class means that the file's blocks are not known.
    for (const Finding& finding : file.findings) {
      if (finding.severity == Severity::kError && finding.class_name.empty()) {
        throw Error(finding.code, finding.cause, path, finding.location);
      }
    }
    return &files_.emplace(path, std::move(file)).first->second;
  }

  Projects& projects_;
  RewriteOptions options_;
  std::map<std::string, SourceFile> files_;
};

// Paths are not resolved: in the hub's cache, a file's siblings lie beside its link.
std::vector<std::string> python_files(const std::string& folder) {
  std::vector<std::string> files;
  for (const FolderEntry& entry : list_folder(folder)) {
    // transformers generates the files that count from these.
    if (entry.name.starts_with("modular_") || entry.name.starts_with('.')) continue;
    if (entry.name.ends_with(".py")) files.push_back(folder + entry.name);
  }
  std::ranges::sort(files);
  return files;
}

std::vector<std::string> source_files(const ModelInputs& inputs, const JsonField& config) {
  if (inputs.source.empty()) return python_files(as_folder(absolute_path(inputs.folder)));
  const std::string given = absolute_path(inputs.source);
  if (kind_of(given) == FileKind::kFile) return {given};
  if (kind_of(given) != FileKind::kFolder) {
    throw Error(codes::kMissingPath, "there is no such file or folder", inputs.source);
  }
  std::string stem = config.has("model_type") ? config["model_type"].string() : "";
  std::ranges::replace(stem, '-', '_');
  // A part's type extends that of its folder, as "x_text" does "x".
  while (!stem.empty() && std::ranges::all_of(stem, is_word_byte)) {
    for (const std::string_view place : {"models/", "models/deprecated/", ""}) {
      const std::string folder = concat(as_folder(given), place, stem, '/');
      if (kind_of(folder) == FileKind::kFolder) return python_files(folder);
    }
    stem.resize(stem.find('_') == std::string::npos ? 0 : stem.rfind('_'));
  }
  std::vector<std::string> files = python_files(as_folder(given));
  if (files.empty()) throw Error(codes::kNoSource, "this folder has no Python file", inputs.source);
  return files;
}

ModelTree from_source(const JsonField& config, ModelSource source, const ModelKeys& keys,
                      Projects& projects) {
  const std::vector<Declaration>& declarations =
      usable(*projects.scope_of_file(source.files.front()).project).settings.boundaries;
  SourceCache cache(projects, {});
  source.loader = cache.loader();
  if (std::ranges::all_of(declarations, &std::string::empty, &Declaration::pattern)) {
    return trace_model(config, source, keys);
  }
  // A pattern makes blocks of modules that only the model's tree can name.
  auto instances = std::make_shared<std::vector<Instance>>();
  source.on_module = [&](const std::string& name, std::string_view class_name) {
    if (std::ranges::any_of(declarations,
                            [&](const auto& d) { return d.picks(name, class_name); })) {
      instances->push_back({name, std::string(class_name)});
    }
  };
  trace_model(config, source, keys);
  SourceCache with_instances(projects, {.plan = instances});
  source.loader = with_instances.loader();
  source.on_module = {};
  return trace_model(config, source, keys);
}

ModelTree from_records(const std::string& path, const JsonField& config, const ModelKeys& keys,
                       Projects& projects) {
  const auto records = std::make_shared<const Records>(read_records(path));
  SourceCache cache(projects, {.records = records});
  ModelTree tree = recorded_tree(*records, cache.loader(), routing_of(config, keys));
  tree.hidden_size = keys.find(config, "hidden_size");
  return tree;
}

std::int64_t configured_element_bytes(const JsonField& config, const ModelKeys& keys) {
  for (const JsonField& field : keys.scopes(config)) {
    for (const std::string_view key : {"dtype", "torch_dtype"}) {
      if (!field.has(key)) continue;
      if (const std::int64_t bytes = bytes_of_dtype(field[key].string())) return bytes;
    }
  }
  return kDefaultElementBytes;
}

LoadedModel load(const ModelInputs& inputs, const std::string& config_path, Projects& projects) {
  const ModelKeys keys = builtin_keys();
  const bool needs_config = inputs.records.empty() || kind_of(config_path) != FileKind::kMissing;
  const JsonField config = parse_json(
      needs_config ? read_input_file(config_path, codes::kBadConfig) : "{}", codes::kBadConfig);
  keys.check(config);

  LoadedModel model;
  ModelTree tree;
  if (!inputs.records.empty()) {
    tree = from_records(inputs.records, config, keys, projects);
  } else if (auto files = source_files(inputs, config); files.empty()) {
    model.has_source = false;
    tree = estimate_model(config, keys);
  } else {
    tree = from_source(config, {{}, std::move(files), inputs.class_name}, keys, projects);
  }
  if (inputs.records.empty()) {
    for (Finding& finding : apply_checkpoint(read_safetensors_headers(inputs.folder), tree)) {
      model.warnings.push_back({inputs.folder, std::move(finding)});
    }
  }
  if (!inputs.dtype.empty()) {
    for (Weight& weight : tree.weights) weight.element_bytes = bytes_of_dtype(inputs.dtype);
  }
  model.sizes = size_model(tree, configured_element_bytes(config, keys));
  model.sizes.exact = model.sizes.exact && model.has_source;

  // The same line of source leaves a gap in every layer.
  std::set<std::pair<std::string, Location>> places;
  for (Gap& gap : tree.gaps) {
    if (places.size() == kMostWarnings) break;
    if (!places.emplace(gap.why.path, gap.why.finding.location).second) continue;
    gap.why.finding.severity = Severity::kWarning;
    model.warnings.push_back(std::move(gap.why));
  }
  return model;
}

}  // namespace

const Project& usable(const Project& project) {
  if (const auto& problem = project.problem) {
    throw Error(problem->code, problem->cause, relative_path(project.settings_path),
                problem->location);
  }
  return project;  // NOLINT(bugprone-return-const-ref-from-parameter): `Projects` owns it.
}

LoadedModel load_model(const ModelInputs& inputs, Projects& projects) {
  const std::string config_path = inputs.folder + "config.json";
  return about_file(config_path, [&] { return load(inputs, config_path, projects); });
}

}  // namespace epweave
