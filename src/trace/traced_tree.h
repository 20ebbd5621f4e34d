#pragma once

#include <string>
#include <vector>

#include "contract/json.h"
#include "plan/model_keys.h"
#include "plan/model_tree.h"
#include "plan/source_file.h"

namespace epweave {

struct ModelSource {
  SourceLoader loader;
  std::vector<std::string> files;  // Where to look for the model's class and its config's.
  std::string class_name;          // Empty to take it from the config or the source.
  ModuleObserver on_module = {};
};

// Follows the model's constructors on this config. Throws Error where they do not show which
// blocks there are.
ModelTree trace_model(const JsonField& config, const ModelSource& source, const ModelKeys& keys);

// A typical model with the config's sizes. Its names are made up. Throws Error.
ModelTree estimate_model(const JsonField& config, const ModelKeys& keys);

// From the config alone.
Routing routing_of(const JsonField& config, const ModelKeys& keys);

// Gives the tree those of the config's sizes that it lacks.
void complete_from_config(const JsonField& config, const ModelKeys& keys, ModelTree& tree);

}  // namespace epweave
