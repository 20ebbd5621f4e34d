#pragma once

#include <cstdint>
#include <vector>

#include "plan/model_tree.h"

namespace epweave {

// What a layer keeps of each token for the backward pass, in elements. It is read off the shapes of
// the weights, since the planner does not follow `forward`.
struct Widths {
  double stream_normed = 0;  // Goes through a norm at the hidden size.
  double inner = 0;          // Lies between projections. Tensor parallelism divides it.
  double inner_normed = 0;   // The part of that which goes through a norm.
  double widest = 0;         // The `inner` of the widest module.
  double inputs = 0;         // Of all the projections, which is what their adapters keep.
  double outputs = 0;
};

// `weights` are a layer's, without its routed experts.
Widths layer_widths(const std::vector<const Weight*>& weights, std::int64_t hidden_size);

// The `inner` of one module, from the side of each of its matrices that is not the hidden size.
double inner_width(const std::vector<double>& sides, bool is_clamped);

}  // namespace epweave
