#include "plan/checkpoint.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "contract/error.h"
#include "contract/json.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::int64_t kMostElements = std::uint64_t{1} << 48U;

Finding warning(const std::string& cause) {
  return {Severity::kWarning, codes::kCheckpointDiffers, {}, {}, cause};
}

// The checkpoint knows a gap's weights only if it names that part of the model as the source does.
void fill_gaps(const std::vector<StoredTensor>& tensors, ModelTree& tree) {
  if (tree.gaps.empty()) return;
  std::map<std::string_view, const StoredTensor*> sorted;
  for (const StoredTensor& tensor : tensors) sorted.emplace(tensor.weight.name, &tensor);
  const auto stored_in = [&](const std::string& module) {
    std::vector<const StoredTensor*> found;
    for (auto at = sorted.lower_bound(module); at != sorted.end() && at->first.starts_with(module);
         ++at) {
      if (is_within(at->first, module)) found.push_back(at->second);
    }
    return found;
  };
  std::erase_if(tree.gaps, [&](const Gap& gap) {
    const auto stored = stored_in(gap.name);
    if (stored.empty() || !std::ranges::all_of(stored, &StoredTensor::is_plain)) return false;
    std::erase_if(tree.weights, [&](const Weight& old) { return is_within(old.name, gap.name); });
    for (const StoredTensor* tensor : stored) tree.weights.push_back(tensor->weight);
    return true;
  });
}

}  // namespace

std::int64_t bytes_of_dtype(std::string_view name) {
  if (name.starts_with("torch.")) name.remove_prefix(name.find('.') + 1);
  if (is_one_of(name, {"float64", "int64", "complex64", "F64", "I64", "U64", "C64"})) return 8;
  if (is_one_of(name, {"float32", "int32", "F32", "I32", "U32"})) return 4;
  if (is_one_of(name, {"bfloat16", "float16", "int16", "BF16", "F16", "I16", "U16"})) return 2;
  const bool is_byte = is_one_of(name, {"int8", "uint8", "bool", "I8", "U8", "BOOL", "F4"}) ||
                       name.starts_with("float8") || name.starts_with("F8_") ||
                       name.starts_with("F6_");
  return is_byte ? 1 : 0;
}

std::int64_t element_count(const Weight& weight, const Code& code) {
  std::int64_t count = 1;
  for (const std::int64_t length : weight.shape) {
    if (length < 0 || __builtin_mul_overflow(count, length, &count) || count > kMostElements) {
      throw Error(code, concat('`', weight.name, "` is impossibly large"));
    }
  }
  return count;
}

std::vector<StoredTensor> parse_safetensors_header(std::string_view header) {
  std::vector<StoredTensor> tensors;
  for (const auto& [name, field] : parse_json(header, codes::kBadHeader).members()) {
    if (name == "__metadata__") continue;
    const std::string dtype = field["dtype"].string();
    Weight weight{name, {}, bytes_of_dtype(dtype)};
    if (weight.element_bytes == 0)
      field["dtype"].reject(concat("is `", dtype, "`, which is no dtype"));
    for (const JsonField& length : field["shape"].items()) weight.shape.push_back(length.integer());
    const std::int64_t bytes = element_count(weight, codes::kBadHeader) * weight.element_bytes;
    const std::vector<JsonField> offsets = field["data_offsets"].items();
    if (offsets.size() != 2 ||
        (weight.element_bytes > 1 && offsets[1].integer() - offsets[0].integer() != bytes)) {
      field["data_offsets"].reject("do not span the tensor's bytes");
    }
    tensors.push_back({std::move(weight), is_one_of(dtype, {"F64", "F32", "F16", "BF16"})});
  }
  return tensors;
}

bool is_quantised(const std::vector<StoredTensor>& tensors) {
  double excess = 0;
  for (const StoredTensor& tensor : tensors) {
    const auto count = static_cast<double>(element_count(tensor.weight, codes::kBadHeader));
    excess += tensor.is_plain ? -count : count;
  }
  return excess > 0;
}

std::vector<Finding> apply_checkpoint(const std::vector<StoredTensor>& tensors, ModelTree& tree) {
  fill_gaps(tensors, tree);
  std::unordered_map<std::string_view, const StoredTensor*> by_name;
  std::map<std::int64_t, double> elements_by_width;
  for (const StoredTensor& tensor : tensors) {
    by_name.emplace(tensor.weight.name, &tensor);
    if (!tensor.is_plain) continue;
    elements_by_width[tensor.weight.element_bytes] +=
        static_cast<double>(element_count(tensor.weight, codes::kBadHeader));
  }
  if (elements_by_width.empty()) return {};
  const auto usual = *std::ranges::max_element(elements_by_width, {},
                                               [](const auto& entry) { return entry.second; });

  std::vector<Finding> findings;
  // Names that differ prove nothing: transformers renames and fuses tensors as it loads them.
  for (Weight& weight : tree.weights) {
    const auto found = by_name.find(weight.name);
    const bool is_stored = found != by_name.end() && found->second->is_plain;
    weight.element_bytes = is_stored ? found->second->weight.element_bytes : usual.first;
    if (!is_stored) continue;
    const std::int64_t stored = element_count(found->second->weight, codes::kBadHeader);
    const std::int64_t built = element_count(weight, codes::kBadConfig);
    if (stored == built) continue;
    if (findings.empty()) {
      findings.push_back(
          warning(concat('`', weight.name, "` has ", stored, " elements in the checkpoint and ",
                         built, " by the config; the plan takes the checkpoint's sizes")));
    }
    weight.shape = found->second->weight.shape;
  }
  return findings;
}

}  // namespace epweave
