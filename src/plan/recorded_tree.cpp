#include "plan/recorded_tree.h"

#include <algorithm>
#include <unordered_set>

#include "contract/error.h"
#include "plan/checkpoint.h"
#include "text/strings.h"

namespace epweave {
namespace {

Weight weight_of(const std::string& name, const ParameterRecord& record) {
  return {name, {record.shape.begin(), record.shape.end()}, bytes_of_dtype(record.dtype)};
}

// An order like a decoder's: the embedding, layer 2 before layer 10, and then the rest.
std::string sort_key(std::string_view name) {
  const bool is_embedding = name.find("emb") != std::string_view::npos;
  std::string key = std::ranges::any_of(name, is_digit) ? "1" : is_embedding ? "0" : "2";
  for (std::size_t at = 0; at < name.size();) {
    const std::size_t end = std::min(name.find_first_not_of("0123456789", at), name.size());
    if (end > at) key += static_cast<char>(end - at);
    key += name.substr(at, end - at + 1);
    at = end + 1;
  }
  return key;
}

// They are written in the model's order, but a formatter may have sorted the keys since.
std::vector<Weight> in_model_order(const std::vector<ParameterRecord>& parameters) {
  std::vector<std::pair<std::string, const ParameterRecord*>> order;
  const bool is_by_name = std::ranges::is_sorted(parameters, {}, &ParameterRecord::name);
  order.reserve(parameters.size());
  for (const ParameterRecord& each : parameters) {
    order.emplace_back(is_by_name ? sort_key(each.name) : "", &each);
  }
  std::ranges::sort(order);
  std::vector<Weight> weights;
  weights.reserve(order.size());
  for (const auto& [key, each] : order) weights.push_back(weight_of(each->name, *each));
  return weights;
}

TreeBlock block_of(const BlockRecord& record, const SourceLoader& loader, const Routing& routing) {
  TreeBlock block{.fqn = record.name,
                  .class_name = record.class_name,
                  .source_classes = {},
                  .experts = record.experts,
                  .counts = {static_cast<std::int64_t>(record.expert_count)},
                  .routing = routing};
  const std::string& path = record.forward ? record.forward->source_file : record.source_file;
  const SourceFile* file = loader(path);
  if (file == nullptr) {
    throw Error(codes::kNoSource, concat("the source of the recorded `", record.name, "` is gone"),
                path);
  }
  for (const BlockSummary& summary : file->blocks) {
    const auto patch = std::ranges::find(summary.patches, record.name, &Patch::module);
    if (patch == summary.patches.end()) continue;
    block.form = patch->kind;
    block.source_classes = {summary.class_name};
    for (const RegionSummary& region : summary.regions) {
      if (record.experts.empty() && std::ranges::count(block.experts, region.experts) == 0) {
        block.experts.push_back(region.experts);
      }
    }
    return block;
  }
  const auto error = std::ranges::find(file->findings, Severity::kError, &Finding::severity);
  if (error != file->findings.end()) throw Error(error->code, error->cause, path, error->location);
  throw Error(codes::kNoBoundary, concat("no region was found in the recorded `", record.name, '`'),
              path);
}

}  // namespace

ModelTree recorded_tree(const Records& records, const SourceLoader& loader,
                        const Routing& routing) {
  ModelTree tree;
  std::unordered_set<std::string_view> names;
  for (const ParameterRecord& parameter : records.parameters) names.insert(parameter.name);
  tree.weights = in_model_order(records.parameters);
  for (const BlockRecord& record : records.blocks) {
    tree.blocks.push_back(block_of(record, loader, routing));
    for (Weight& weight : in_model_order(record.parameters)) {
      weight.name = dotted(record.name, weight.name);
      weight.is_tied = true;
      if (!names.contains(weight.name)) tree.weights.push_back(std::move(weight));
    }
  }
  return tree;
}

}  // namespace epweave
