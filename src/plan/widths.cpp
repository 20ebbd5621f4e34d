#include "plan/widths.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace epweave {
namespace {

std::string_view before_last(char separator, std::string_view name) {
  const std::size_t at = name.rfind(separator);
  return at == std::string_view::npos ? "" : name.substr(0, at);
}

// "attention.q" for both "attention.q_proj.weight" and "attention.q_norm.weight".
std::string_view stem_of(const Weight& weight) {
  const std::string_view module = before_last('.', weight.name);
  const std::string_view stem = before_last('_', module);
  return stem.size() > before_last('.', module).size() ? stem : module;
}

}  // namespace

double inner_width(const std::vector<double>& sides, bool is_clamped) {
  if (sides.empty()) return 0;
  const double all = std::accumulate(sides.begin(), sides.end(), 0.0);
  const double narrowest = std::ranges::min(sides);
  // Besides gate, up and their product, a gated unit keeps the activated gate. With clamps it also
  // keeps both clamped halves and a sigmoid.
  const bool is_gated = sides.size() <= 3 && all == 3 * narrowest;
  return all + (is_gated ? narrowest * (is_clamped ? 4 : 1) : 0);
}

Widths layer_widths(const std::vector<const Weight*>& weights, std::int64_t hidden_size) {
  // A projection into the stream keeps its input. Any other one's output is kept by what follows.
  std::map<std::string_view, std::vector<double>> sides_by_module;
  std::map<std::string_view, std::int64_t> outputs;
  Widths widths;
  for (const Weight* weight : weights) {
    const std::vector<std::int64_t>& shape = weight->shape;
    if (shape.size() < 2 || weight->name.find("embed") != std::string::npos) continue;
    const std::int64_t side = shape.size() == 2 && shape[0] == hidden_size ? shape[1] : shape[0];
    sides_by_module[before_last('.', before_last('.', weight->name))].push_back(
        static_cast<double>(side));
    outputs[stem_of(*weight)] = shape[0];
    if (shape.size() != 2) continue;
    widths.inputs += static_cast<double>(shape[1]);
    widths.outputs += static_cast<double>(shape[0]);
  }
  for (const auto& [module, sides] : sides_by_module) {
    const double inner = inner_width(sides, false);
    widths.inner += inner;
    widths.widest = std::max(widths.widest, inner);
  }
  for (const Weight* weight : weights) {
    if (weight->shape.size() != 1 || !weight->name.ends_with(".weight")) continue;
    // A norm of one head's size is applied to all the heads of its projection.
    const auto projected = outputs.find(stem_of(*weight));
    if (projected != outputs.end()) {
      widths.inner_normed += static_cast<double>(projected->second);
    } else {
      (weight->shape[0] == hidden_size ? widths.stream_normed : widths.inner_normed) +=
          static_cast<double>(weight->shape[0]);
    }
  }
  return widths;
}

}  // namespace epweave
