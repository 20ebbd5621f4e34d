#pragma once

#include <string>
#include <vector>

#include "cli/settings/project.h"
#include "plan/model_keys.h"
#include "plan/sizes.h"

namespace epweave {

struct ModelInputs {
  std::string folder;  // Ends in a slash.
  std::string source;
  std::string records;
  std::string class_name;
  std::string dtype;
  std::string expert_format;  // Of --quantize-experts.
};

struct LoadedModel {
  ModelSizes sizes;
  bool has_source = true;  // Otherwise it is an estimate from the config, with made-up names.
  bool has_only_eager_attention = false;
  std::string expert_format;  // Never "auto".
  std::vector<Message> warnings;
};

// Reads the config, the source, and any checkpoint headers or records. Throws Error.
LoadedModel load_model(const ModelInputs& inputs, Projects& projects);

// rules/plan/keys.toml.
ModelKeys builtin_keys();

// The project, unless its settings are broken. Throws Error.
const Project& usable(const Project& project);

}  // namespace epweave
