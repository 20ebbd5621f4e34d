#include "plan/sizes.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "contract/error.h"
#include "plan/checkpoint.h"
#include "plan/plan.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::int64_t kMostParameters = std::uint64_t{1} << 56U;

using Weights = std::vector<const Weight*>;

// "model.layers.3" for a name in that layer, and empty for a name with no number in it.
std::string_view layer_of(std::string_view name) {
  for (std::size_t begin = 0; begin < name.size();) {
    const std::size_t end = std::min(name.find('.', begin), name.size());
    if (std::ranges::all_of(name.substr(begin, end - begin), is_digit)) return name.substr(0, end);
    begin = end + 1;
  }
  return {};
}

void check_routing(const TreeBlock& block, std::int64_t experts) {
  const Routing& routing = block.routing;
  const auto at_most = [&](std::string_view verb, std::int64_t some, std::string_view of,
                           std::int64_t all, std::string_view noun) {
    if (some <= all) return;
    throw Error(
        codes::kBadConfig,
        concat("with this config, ", block.fqn.empty() ? "the model" : concat('`', block.fqn, '`'),
               verb, some, of, all, noun));
  };
  at_most(" chooses ", routing.top_k, " of only ", experts, " experts");
  at_most(" makes ", routing.groups, " groups of only ", experts, " experts");
  if (routing.groups == 0) return;
  at_most(" chooses ", routing.chosen_groups, " of only ", routing.groups, " groups of experts");
}

class Sizer {
 public:
  Sizer(const ModelTree& tree, std::int64_t element_bytes)
      : tree_(tree), default_bytes_(element_bytes) {}

  ModelSizes run() {
    sizes_.hidden_size = tree_.hidden_size;
    sizes_.dimensions = tree_.dimensions;
    sizes_.exact = tree_.gaps.empty();
    sizes_.element_bytes = default_bytes_;
    for (const Weight& weight : tree_.weights) {
      if (!weight.is_tied) sizes_.total_parameters += element_count(weight, codes::kBadConfig);
      if (sizes_.total_parameters > kMostParameters) {
        throw Error(codes::kBadConfig, "the model is impossibly large");
      }
    }
    is_expert_.resize(tree_.weights.size());
    gather_sets();
    std::string listed;  // A block inside a listed expert lives whole on that expert's rank.
    for (const TreeBlock& block : tree_.blocks) {
      if (!listed.empty() && block.fqn.starts_with(listed)) continue;
      add_block(block);
      if (block.form == RegionKind::kLoop && !block.experts.empty() && !block.experts[0].empty()) {
        listed = dotted(block.fqn, block.experts[0]) + '.';
      }
    }
    if (sizes_.blocks.empty()) {
      if (!tree_.gaps.empty()) give_up(tree_.gaps.front());
      throw Error(codes::kNoBoundary, "with this config, the model has no MoE block");
    }
    add_dense();
    return std::move(sizes_);
  }

 private:
  [[noreturn]] static void give_up(const Gap& gap) {
    throw Error(codes::kCannotTell, gap.why.finding.cause, gap.why.path, gap.why.finding.location);
  }

  void gather_sets() {
    for (const TreeBlock& block : tree_.blocks) {
      for (const std::string& attribute : block.experts) sets_[dotted(block.fqn, attribute)];
    }
    auto list = sets_.end();  // Where the last listed expert's weight went, as most do.
    for (const Weight& weight : tree_.weights) {
      const std::string_view name = weight.name;
      if (list != sets_.end() && is_within(name, list->first)) {
        list->second.push_back(&weight);
        continue;
      }
      for (std::size_t end = 0; end != std::string_view::npos; end = name.find('.', end + 1)) {
        if (const auto set = sets_.find(name.substr(0, end)); set != sets_.end()) {
          set->second.push_back(&weight);
          // Below a numbered member there are only blocks that stay whole.
          if (end == 0 || !is_digit(weight.name[end + 1]) || !is_listed_set(set->first)) continue;
          list = set;
          break;
        }
      }
    }
  }

  [[nodiscard]] bool is_listed_set(const std::string& set) const {
    return std::ranges::any_of(tree_.blocks, [&](const TreeBlock& block) {
      return block.form == RegionKind::kLoop && block.experts.size() == 1 &&
             !block.experts[0].empty() && set.starts_with(block.fqn) &&
             set == dotted(block.fqn, block.experts[0]);
    });
  }

  [[nodiscard]] std::int64_t bytes_of(const Weight& weight) const {
    return weight.element_bytes > 0 ? weight.element_bytes : default_bytes_;
  }

  // Divides a weight evenly among `count` experts from `first` on.
  void claim(const Weight& weight, std::size_t first, std::int64_t count, bool is_matrix,
             SizedBlock& sized) {
    const std::size_t end = first + static_cast<std::size_t>(count);
    sized.expert_bytes.resize(std::max(sized.expert_bytes.size(), end));
    const auto position = static_cast<std::size_t>(&weight - tree_.weights.data());
    const std::int64_t elements = element_count(weight, codes::kBadConfig);
    if (const std::int64_t row = sized.block.routing.row_width;
        first == 0 && is_matrix && row > 0) {
      sides_.push_back(static_cast<double>(elements) / static_cast<double>(count) /
                       static_cast<double>(row));
    }
    if (weight.is_tied || is_expert_[position]) return;
    is_expert_[position] = true;
    sizes_.expert_parameters += elements;
    sizes_.element_bytes = bytes_of(weight);
    if (first == 0 && is_matrix && elements > 0) {
      const std::int64_t columns = weight.shape.back();
      const std::int64_t rows = elements / count / columns;
      sized.adapted_width += static_cast<double>(rows + columns);
    }
    for (std::size_t e = first; e < end; ++e)
      sized.expert_bytes[e] += elements / count * bytes_of(weight);
  }

  std::vector<std::int64_t> claim_listed(const std::string& set, bool is_block, SizedBlock& sized) {
    const auto key_of = [&](const Weight* weight) {
      const std::string_view rest =
          std::string_view(weight->name).substr(set.empty() ? 0 : set.size() + 1);
      return rest.find('.') == std::string_view::npos ? "" : rest.substr(0, rest.find('.'));
    };
    const auto is_numbered = [&](const Weight* weight) {
      return !key_of(weight).empty() && is_digit(key_of(weight).back());
    };
    const Weights& weights = sets_.at(set);
    // In a block that is itself the container, the router is a member too, under a plain name.
    const bool only_numbered = is_block && std::ranges::any_of(weights, is_numbered);
    std::unordered_map<std::string_view, std::size_t> numbers;
    for (const Weight* weight : weights) {
      if (key_of(weight).empty() || (only_numbered && !is_numbered(weight))) continue;
      claim(*weight, numbers.try_emplace(key_of(weight), numbers.size()).first->second, 1,
            weight->shape.size() > 1, sized);
    }
    return {std::ssize(numbers)};
  }

  std::vector<std::int64_t> claim_stacked(const std::string& set, SizedBlock& sized) {
    const Weights& weights = sets_.at(set);
    const std::vector<std::int64_t>& counts = sized.block.counts;
    std::map<std::int64_t, std::int64_t> elements_by_length;
    std::set<std::int64_t> lengths;
    for (const Weight* weight : weights) {
      if (weight->shape.size() < 3 || weight->shape[0] == 0) continue;
      elements_by_length[weight->shape[0]] += element_count(*weight, codes::kBadConfig);
      if (std::ranges::count(counts, weight->shape[0]) > 0) lengths.insert(weight->shape[0]);
    }
    if (lengths.empty() && !elements_by_length.empty()) {
      lengths.insert(std::ranges::max_element(elements_by_length, {}, [](const auto& entry) {
                       return entry.second;
                     })->first);
    }
    const auto is_flat = [&](const Weight* weight, std::int64_t count) {
      return elements_by_length.empty() && weight->shape.size() == 2 &&
             weight->shape[0] % count == 0;
    };
    for (const std::int64_t count : counts) {
      if (lengths.empty() && count > 0 &&
          std::ranges::any_of(weights, [&](const Weight* w) { return is_flat(w, count); })) {
        lengths.insert(count);
      }
    }
    if (lengths.empty() || *lengths.rbegin() > kMostExperts) return {0};

    for (const Weight* weight : weights) {
      if (is_flat(weight, *lengths.rbegin())) {
        claim(*weight, 0, *lengths.rbegin(), true, sized);
      } else if (!weight->shape.empty() && lengths.contains(weight->shape[0])) {
        claim(*weight, 0, weight->shape[0], weight->shape.size() > 2, sized);
      }
    }
    std::vector<std::int64_t> runs;
    runs.reserve(lengths.size());
    for (std::int64_t before = 0; const std::int64_t length : lengths) {
      runs.push_back(length - std::exchange(before, length));
    }
    return runs;
  }

  void add_block(const TreeBlock& block) {
    SizedBlock sized{block, {}, {}};
    sized.block.experts.clear();
    sides_.clear();
    for (const std::string& attribute : block.experts) {
      const std::string set = dotted(block.fqn, attribute);
      // A declared boundary may have no experts to place.
      if (block.form == RegionKind::kGeneric || (is_declared(block.form) && attribute.empty()))
        continue;
      const Weights& weights = sets_.at(set);
      const bool is_listed =
          block.form == RegionKind::kLoop ||
          ((is_declared(block.form) || block.form == RegionKind::kGather) &&
           std::ranges::none_of(weights,
                                [](const Weight* weight) { return weight->shape.size() > 2; }) &&
           !weights.empty() && weights[0]->name.find('.', set.size() + 1) != std::string::npos);
      if (!is_listed && std::ranges::any_of(tree_.blocks, [&](const TreeBlock& inner) {
            return &inner != &block && is_within(inner.fqn, set);
          })) {
        continue;  // That block has the boundary.
      }
      for (const Gap& gap : tree_.gaps) {
        if (is_within(gap.name, set)) give_up(gap);
      }
      const auto runs =
          is_listed ? claim_listed(set, attribute.empty(), sized) : claim_stacked(set, sized);
      if (runs[0] == 0 || (!sized.runs.empty() && runs != sized.runs)) {
        throw Error(codes::kCannotTell,
                    concat("cannot tell how many experts `", set, "` holds",
                           runs[0] == 0 ? "" : ": the block's sets of experts differ"));
      }
      sized.runs = runs;
      sized.block.experts.push_back(attribute);
      // A set that is one linear map, of (experts, out, in), changes the width of its rows.
      const bool is_linear = !is_listed && block.experts.size() > 1 && weights.size() == 1 &&
                             weights[0]->shape.size() == 3;
      sized.width_out += is_linear ? weights[0]->shape[2] : block.routing.row_width;
      sized.width_back += is_linear ? weights[0]->shape[1] : block.routing.row_width;
    }
    sized.inner_width = inner_width(sides_, block.routing.is_clamped);
    if (!sized.runs.empty()) check_routing(block, std::ssize(sized.expert_bytes));
    if (!sized.runs.empty() || is_declared(block.form)) sizes_.blocks.push_back(std::move(sized));
  }

  void add_dense() {
    // The layers are the members of each list that holds a block.
    std::unordered_set<std::string_view> lists;
    const auto list_of = [](std::string_view layer) {
      return layer.substr(0, layer.rfind('.') + 1);
    };
    for (const SizedBlock& sized : sizes_.blocks) {
      if (!layer_of(sized.block.fqn).empty()) lists.insert(list_of(layer_of(sized.block.fqn)));
    }
    std::unordered_map<std::string_view, std::size_t> layers;
    std::vector<Weights> members;
    Weights outside;
    for (std::size_t i = 0; i < tree_.weights.size(); ++i) {
      const Weight& weight = tree_.weights[i];
      if (is_expert_[i] && i > 0 && is_expert_[i - 1]) continue;
      const std::string_view layer = layer_of(weight.name);
      Weights* home = &outside;
      if (lists.empty() || (!layer.empty() && lists.contains(list_of(layer)))) {
        const std::size_t number =
            layers.try_emplace(lists.empty() ? "" : layer, layers.size()).first->second;
        members.resize(layers.size());
        home = &members[number];
      }
      if (is_expert_[i]) continue;
      home->push_back(&weight);
      if (home == &outside) {
        (members.empty() ? sizes_.bytes_before_layers : sizes_.bytes_after_layers) +=
            own_bytes(weight);
      }
    }
    members.resize(std::max<std::size_t>(members.size(), 1));
    for (const Weights& weights : members) add_layer(weights);
    if (sizes_.dimensions.vocabulary == 0) sizes_.dimensions.vocabulary = longest_table(outside);
    for (SizedBlock& sized : sizes_.blocks) {
      const auto found = layers.find(layer_of(sized.block.fqn));
      if (found != layers.end()) sized.layer = static_cast<std::int64_t>(found->second);
    }
  }

  [[nodiscard]] std::int64_t own_bytes(const Weight& weight) const {
    return weight.is_tied ? 0 : element_count(weight, codes::kBadConfig) * bytes_of(weight);
  }

  void add_layer(const Weights& weights) {
    SizedLayer& layer = sizes_.layers.emplace_back();
    layer.widths = layer_widths(weights, sizes_.hidden_size);
    for (const Weight* weight : weights) {
      layer.dense_bytes += own_bytes(*weight);
      layer.is_recurrent =
          layer.is_recurrent || (weight->shape.size() == 3 && weight->shape[1] == 1);
    }
  }

  [[nodiscard]] std::int64_t longest_table(const Weights& weights) const {
    std::int64_t rows = 0;
    for (const Weight* weight : weights) {
      if (weight->shape.size() == 2 && weight->shape[1] == sizes_.hidden_size) {
        rows = std::max(rows, weight->shape[0]);
      }
    }
    return rows;
  }

  const ModelTree& tree_;
  std::int64_t default_bytes_;
  ModelSizes sizes_;
  std::map<std::string, Weights, std::less<>> sets_;
  std::vector<bool> is_expert_;
  std::vector<double> sides_;  // Of the matrices of the present block's first expert.
};

}  // namespace

ModelSizes size_model(const ModelTree& tree, std::int64_t element_bytes) {
  return Sizer(tree, element_bytes).run();
}

}  // namespace epweave
