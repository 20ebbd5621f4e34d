#include "cli/planning/model_folder.h"

#include <algorithm>
#include <climits>
#include <map>

#include "cli/build/records_file.h"
#include "cli/io/disk.h"
#include "cli/io/exit.h"
#include "cli/io/paths.h"
#include "cli/planning/input_files.h"
#include "cli/planning/installed_package.h"
#include "cli/planning/safetensors_files.h"
#include "contract/error.h"
#include "plan/recorded_tree.h"
#include "text/strings.h"
#include "trace/traced_tree.h"

namespace epweave {
namespace {

constexpr std::size_t kMostWarnings = 3;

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

// The files of the config's `model_type`, in the transformers package or its `models` folder.
std::vector<std::string> files_of_type(const std::string& package, const JsonField& config) {
  std::string stem =
      config.has("model_type") ? config["model_type"].string().substr(0, NAME_MAX) : "";
  std::ranges::replace(stem, '-', '_');
  // A part's type extends that of its folder, as "x_text" does "x".
  while (!stem.empty() && std::ranges::all_of(stem, is_word_byte)) {
    for (const std::string_view place : {"models/", "models/deprecated/", ""}) {
      const std::string folder = concat(as_folder(package), place, stem, '/');
      if (kind_of(folder) == FileKind::kFolder) return python_files(folder);
    }
    stem.resize(stem.find('_') == std::string::npos ? 0 : stem.rfind('_'));
  }
  return {};
}

std::vector<std::string> source_files(const ModelInputs& inputs, const JsonField& config) {
  if (inputs.source.empty()) return python_files(as_folder(absolute_path(inputs.folder)));
  const std::string given = absolute_path(inputs.source);
  if (kind_of(given) == FileKind::kFile) return {given};
  if (kind_of(given) != FileKind::kFolder) {
    throw Error(codes::kMissingPath, "there is no such file or folder", inputs.source);
  }
  std::vector<std::string> files = files_of_type(given, config);
  if (files.empty()) files = python_files(as_folder(given));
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

ModelTree from_records(const std::string& path, const JsonField& given_config,
                       const ModelKeys& keys, Projects& projects) {
  const auto records = std::make_shared<const Records>(read_records(path));
  SourceCache cache(projects, {.records = records});
  const JsonField document = parse_json(read_whole_file(path), codes::kBadRecords);
  const JsonField config = document.find("config").value_or(given_config);
  about_file(path, [&] { keys.check(config); });
  ModelTree tree = recorded_tree(*records, cache.loader(), routing_of(config, keys));
  complete_from_config(config, keys, tree);
  if (const auto eager = document.find("only_eager_attention")) {
    tree.has_only_eager_attention = about_file(path, [&] { return eager->boolean(); });
  }
  return tree;
}

// The model's own source comes first, and then the installed transformers. Nothing if there is
// no source at all.
std::optional<ModelTree> from_any_source(const ModelInputs& inputs, const JsonField& config,
                                         const ModelKeys& keys, Projects& projects) {
  const std::vector<std::string> own = source_files(inputs, config);
  const bool may_be_installed = inputs.source.empty() && config.has("model_type");
  std::exception_ptr lacking;
  for (const bool is_own : {true, false}) {
    const std::string package = !is_own && may_be_installed ? installed_transformers() : "";
    const auto files = is_own            ? own
                       : package.empty() ? std::vector<std::string>()
                                         : files_of_type(package, config);
    if (files.empty()) continue;
    try {
      return from_source(config, {{}, files, inputs.class_name}, keys, projects);
    } catch (const Error& error) {
      if (error.code().id != codes::kNoSource.id) throw;
      if (is_own) lacking = std::current_exception();
    }
  }
  if (lacking) std::rethrow_exception(lacking);
  return std::nullopt;
}

// Empty if the config names none that weights can have.
std::string configured_dtype(const JsonField& config, const ModelKeys& keys) {
  for (const JsonField& scope : keys.scopes(config)) {
    for (const std::string_view key : {"dtype", "torch_dtype"}) {
      if (scope.has(key) && bytes_of_dtype(scope[key].string()) > 1) return scope[key].string();
    }
  }
  return {};
}

std::string expert_format(const std::string& asked, const JsonField& config,
                          const ModelKeys& keys) {
  if (asked != "auto") return asked;
  for (const JsonField& scope : keys.scopes(config)) {
    const auto settings = scope.find("quantization_config");
    const auto method = settings ? settings->find("quant_method") : std::nullopt;
    if (!method || method->string() == "bitsandbytes") continue;
    if (is_one_of(method->string(), {"mxfp4", "fp8"})) return method->string();
    throw UsageError(
        concat("the checkpoint is quantised by `", method->string(),
               "`, which the planner does not know; give --quantize-experts a format"));
  }
  return "nf4";
}

// Gives the tree what the checkpoint and the flags say. Returns the bytes of any other element.
std::int64_t apply_dtypes(const ModelInputs& inputs, const JsonField& config, const ModelKeys& keys,
                          ModelTree& tree, std::vector<Message>& warnings) {
  const auto tensors = inputs.records.empty() ? read_safetensors_headers(inputs.folder)
                                              : std::vector<StoredTensor>();
  const bool is_packed =
      is_quantised(tensors) || std::ranges::any_of(keys.scopes(config), [](const JsonField& scope) {
        return scope.has("quantization_config");
      });
  std::string dtype = inputs.dtype.empty() ? configured_dtype(config, keys) : inputs.dtype;
  if (dtype.empty()) dtype = is_packed ? "bfloat16" : "float32";
  // The shapes of a quantised checkpoint are those of packed tensors.
  if (is_packed && inputs.expert_format.empty()) {
    warnings.push_back(
        {inputs.folder,
         {Severity::kWarning,
          codes::kQuantised,
          {},
          {},
          concat("the checkpoint is quantised; the plan is for its weights loaded as ", dtype)}});
  } else if (!is_packed) {
    for (Finding& finding : apply_checkpoint(tensors, tree)) {
      warnings.push_back({inputs.folder, std::move(finding)});
    }
  }
  if (is_packed || !inputs.dtype.empty()) {
    for (Weight& weight : tree.weights) weight.element_bytes = 0;
  }
  return bytes_of_dtype(dtype);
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
  } else if (auto traced = from_any_source(inputs, config, keys, projects)) {
    tree = std::move(*traced);
  } else {
    model.has_source = false;
    tree = estimate_model(config, keys);
  }
  model.has_only_eager_attention = tree.has_only_eager_attention;
  model.expert_format = expert_format(inputs.expert_format, config, keys);
  model.sizes = size_model(tree, apply_dtypes(inputs, config, keys, tree, model.warnings));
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
