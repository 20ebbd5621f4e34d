#include "contract/request.h"

#include <algorithm>

#include "contract/error.h"
#include "text/strings.h"

namespace epweave {
namespace {

RequestedModule requested(Instance instance, const Directions& directions,
                          const BlockRecord* record) {
  RequestedModule module{std::move(instance), {}, record};
  for (const Declaration& declaration : directions.declarations) {
    if (declaration.picks(module.instance.name, module.instance.class_name)) {
      module.declarations.push_back(&declaration);
    }
  }
  return module;
}

void add_record(const BlockRecord& record, const Directions& directions, Requests& requests) {
  const RequestedModule module = requested({record.name, record.class_name}, directions, &record);
  const bool class_here = record.source_file == directions.path;
  if (!record.forward) {
    if (class_here) requests[record.class_name] = {{module}, false, true};
    return;
  }
  const ForwardRecord& forward = *record.forward;
  const std::string owner = forward.on_instance
                                ? forward.function
                                : forward.function.substr(0, forward.function.rfind('.'));
  const bool forward_here = forward.source_file == directions.path;
  if (forward_here) {
    Request& request = requests[owner];
    request.modules.push_back(module);
    request.is_function = forward.on_instance;
    request.must_split |= forward.on_instance || owner == record.class_name;
  }
  // A class that takes its forward from elsewhere may still hold regions in other methods.
  if (class_here && !(forward_here && owner == record.class_name)) requests[record.class_name];
}

BoundaryContract contract_of(const RequestedModule& module, std::size_t offset) {
  BoundaryContract merged;
  const auto merge = [&](std::string& field, const std::string& value, std::string_view key) {
    if (!field.empty() && !value.empty() && field != value) {
      throw Refusal(codes::kDisagreement, offset,
                    concat("two declarations give `", module.instance.name,
                           "` different values of ", key, ": ", field, " and ", value));
    }
    if (!value.empty()) field = value;
  };
  for (const Declaration* declaration : module.declarations) {
    if (module.record == nullptr) {
      merge(merged.compute_fn, declaration->contract.compute_fn, "local_compute_fn");
    }
    for (std::size_t i = 0; i < kPlacementKeys.size(); ++i) {
      merge(merged.placements.at(i), declaration->contract.placements.at(i), kPlacementKeys.at(i));
    }
  }
  if (module.record != nullptr) merged.compute_fn = module.record->compute_fn;
  return merged;
}

std::string describe_module(const BoundModule& bound) {
  std::vector<std::string> parts{bound.contract.compute_fn};
  for (std::size_t i = 0; i < kPlacementKeys.size(); ++i) {
    const std::string& placement = bound.contract.placements.at(i);
    if (!placement.empty()) parts.push_back(concat(kPlacementKeys.at(i), ' ', placement));
  }
  return concat('`', bound.module, "` (", join(parts, ", "), ')');
}

}  // namespace

std::vector<std::string> Request::experts() const {
  std::set<std::string> names;
  for (const RequestedModule& module : modules) {
    if (module.record != nullptr)
      names.insert(module.record->experts.begin(), module.record->experts.end());
    for (const Declaration* declaration : module.declarations) {
      if (!declaration->experts.empty()) names.insert(declaration->experts);
    }
  }
  return {names.begin(), names.end()};
}

std::vector<BoundModule> Request::bound_modules(std::size_t offset) const {
  std::vector<BoundModule> bound;
  std::vector<BoundModule> computing;
  for (const RequestedModule& module : modules) {
    const BoundModule entry{module.instance.name, contract_of(module, offset)};
    if (!entry.contract.empty()) bound.push_back(entry);
    if (!entry.contract.compute_fn.empty()) computing.push_back(entry);
  }
  const auto all_alike = [](const std::vector<BoundModule>& entries) {
    return std::ranges::adjacent_find(entries, std::not_equal_to{}, &BoundModule::contract) ==
           entries.end();
  };
  if (!all_alike(computing)) {
    std::vector<std::string> listed;
    std::ranges::transform(computing, std::back_inserter(listed), describe_module);
    throw Refusal(
        codes::kDisagreement, offset,
        concat("these modules share one forward but not one compute function and contract: ",
               join(listed, "; ")));
  }
  if (bound.size() == modules.size() && !bound.empty() && all_alike(bound)) {
    return {{"*", bound.front().contract}};
  }
  return bound;
}

Requests requests_for(const Directions& directions) {
  Requests requests;
  if (directions.records != nullptr) {
    for (const BlockRecord& record : directions.records->blocks)
      add_record(record, directions, requests);
    return requests;
  }
  if (directions.plan != nullptr) {
    for (const Instance& instance : *directions.plan) {
      Request& request = requests[instance.class_name];
      request.modules.push_back(requested(instance, directions, nullptr));
      request.must_split |= !request.modules.back().declarations.empty();
    }
    return requests;
  }
  for (const Declaration& declaration : directions.declarations) {
    if (declaration.class_name.empty()) continue;
    Request& request = requests[declaration.class_name];
    request.must_split = true;
    if (request.modules.empty()) request.modules.push_back({{"*", declaration.class_name}, {}});
    request.modules.front().declarations.push_back(&declaration);
  }
  return requests;
}

std::vector<std::string> records_missing_from(const std::vector<Instance>& plan,
                                              const Records& records) {
  std::vector<std::string> missing;
  for (const BlockRecord& record : records.blocks) {
    if (std::ranges::find(plan, record.name, &Instance::name) == plan.end())
      missing.push_back(record.name);
  }
  return missing;
}

}  // namespace epweave
