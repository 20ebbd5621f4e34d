#include "trace/tree_reader.h"

#include <algorithm>
#include <ranges>

#include "text/strings.h"

namespace epweave::trace {
namespace {

constexpr std::size_t kMostMembers = 4'000'000;
constexpr std::size_t kDeepestModule = 100;

class TreeReader {
 public:
  TreeReader(Interpreter& interpreter, const ModelKeys& keys, const Routing& fallback,
             const ModuleObserver& on_module)
      : interpreter_(interpreter),
        keys_(keys),
        fallback_(fallback),
        on_module_(on_module),
        module_class_(as_object(*interpreter.global(interpreter.library("torch"), "Module"))),
        parameter_class_(
            as_object(*interpreter.global(interpreter.library("torch"), "Parameter"))) {}

  ModelTree read(const Value& model) {
    owners_.push_back({0, 0, false});
    visit(model, "");
    if (Object* root = as_object(model, Kind::kInstance)) {
      tree_.has_only_eager_attention =
          interpreter_.find_attribute(root, "_supports_sdpa") == Value(false);
    }
    return std::move(tree_);
  }

 private:
  // Copies of a prototype share its objects, which are met anew in each copy.
  struct Owner {
    std::size_t private_from;
    std::size_t serial;
    bool is_repeated;
  };

  struct Pattern {
    const Object* prototype = nullptr;
    std::size_t name_size = 0;
    std::size_t begin = 0;
    std::size_t end = 0;
  };

  static bool is_a(const Object& instance, const Object* type) {
    return std::ranges::count(instance.type->lineage, type) > 0;
  }

  bool is_first_visit(const Object& object) {
    const auto owner = std::find_if(owners_.rbegin(), owners_.rend(), [&](const Owner& candidate) {
      return object.birth >= candidate.private_from;
    });
    if (owner->is_repeated) return false;
    const auto [last, is_new] = last_met_in_.try_emplace(&object, owner->serial);
    return is_new || std::exchange(last->second, owner->serial) != owner->serial;
  }

  void report_unknown(const std::string& name, Unknown why) {
    if (why.risk == Risk::kData) return;
    const std::string part = name.empty() ? "the model" : concat('`', name, '`');
    if (why.risk == Risk::kBlocks) {
      throw Interpreter::error(
          codes::kCannotTell, *why.reason,
          concat("cannot tell which blocks ", part, " holds: ", why.reason->text));
    }
    // Finding a line number takes a pass over the file, so each place is located once.
    auto located = messages_.find({why.reason->unit, why.reason->offset});
    if (located == messages_.end()) {
      const Error error = Interpreter::error(codes::kEstimate, *why.reason, "");
      located =
          messages_
              .insert({{why.reason->unit, why.reason->offset}, {error.path(), error.finding()}})
              .first;
    }
    tree_.gaps.push_back({name, located->second});
    tree_.gaps.back().why.finding.cause =
        concat("cannot tell the size of ", part, ": ", why.reason->text);
  }

  void visit(const Value& value, const std::string& name) {
    if (const Unknown* unknown = as_unknown(value)) return report_unknown(name, *unknown);
    Object* instance = as_object(value, Kind::kInstance);
    if (instance == nullptr || std::ranges::count(open_, instance) > 0) return;
    if (++visited_ > kMostMembers || open_.size() > kDeepestModule) {
      throw Error(codes::kCannotTell, "the model has too many modules to be followed");
    }
    if (is_a(*instance, parameter_class_)) return add_weight(*instance, name);
    if (!is_a(*instance, module_class_) && !instance->type->unseen_base) return;

    if (on_module_) on_module_(name, instance->type->name);
    open_.push_back(instance);
    const auto summaries = Interpreter::blocks_of(*instance->type);
    const bool is_first = is_first_visit(*instance);
    if (!summaries.empty() && is_first) add_block(*instance, name, summaries);
    if (instance->prototype == nullptr) {
      visit_members(*instance, name);
    } else {
      visit_copy(*instance, name, is_first);
    }
    open_.pop_back();
  }

  // A copy whose weights were all its own and all known stands for its like.
  void visit_copy(const Object& copy, const std::string& name, bool is_first) {
    if (is_first && copy.prototype == pattern_.prototype) {
      visited_ += pattern_.end - pattern_.begin;
      for (std::size_t i = pattern_.begin; i < pattern_.end; ++i) {
        const Weight& like = tree_.weights[i];
        tree_.weights.push_back(
            {concat(name, std::string_view(like.name).substr(pattern_.name_size)), like.shape});
      }
      return;
    }
    const auto others = [&] { return tree_.blocks.size() + tree_.gaps.size() + shared_visits_; };
    const std::size_t begin = tree_.weights.size();
    const std::size_t before = others();
    owners_.push_back({copy.private_from, visited_, !is_first});
    visit_members(*copy.prototype, name);
    owners_.pop_back();
    if (others() == before && !on_module_) {
      pattern_ = {copy.prototype, name.size(), begin, tree_.weights.size()};
    }
  }

  void visit_members(const Object& module, const std::string& name) {
    if (module.unknown_change) report_unknown(name, *module.unknown_change);
    if (module.type->unseen_base) report_unknown(name, *module.type->unseen_base);
    for (const auto& [key, value] : module.attributes) {
      if (key != "_members") {
        if (as_object(value) != nullptr || as_unknown(value) != nullptr)
          visit(value, dotted(name, key));
        continue;
      }
      const Object* members = as_object(value);
      if (members == nullptr) visit(value, name);
      if (members == nullptr) continue;
      if (members->unknown_change) {
        report_unknown(name, {interpreter_.risk_of(value), members->unknown_change->reason});
      }
      for (std::size_t i = 0; i < members->items.size(); ++i) {
        const auto* member_key =
            members->kind == Kind::kDict ? as_string(members->keys[i]) : nullptr;
        visit(members->items[i],
              dotted(name, member_key != nullptr ? std::string(*member_key) : std::to_string(i)));
      }
    }
  }

  void add_weight(Object& parameter, const std::string& name) {
    const Value shape = interpreter_.attribute(&parameter, "shape");
    const Object* lengths = as_sequence(shape);
    Weight weight{name, {}, 0, !is_first_visit(parameter)};
    for (const Value& length : lengths != nullptr ? lengths->items : std::vector{shape}) {
      if (const Unknown* unknown = as_unknown(length)) {
        return report_unknown(name, {Risk::kWeights, unknown->reason});
      }
      if (as_integer(length).value_or(-1) < 0) {
        throw Error(codes::kBadConfig,
                    concat("this config gives `", name, "` a size that is no whole number"));
      }
      weight.shape.push_back(*as_integer(length));
    }
    if (lengths != nullptr && lengths->unknown_change) {
      return report_unknown(name, {Risk::kWeights, lengths->unknown_change->reason});
    }
    if (weight.is_tied || parameter.birth < owners_.back().private_from) ++shared_visits_;
    tree_.weights.push_back(std::move(weight));
  }

  std::int64_t number_in(Object* holder, std::string_view quantity) {
    if (holder == nullptr) return 0;
    const bool is_config =
        interpreter_.derives_from(*holder->type, "transformers", "PreTrainedConfig");
    for (const std::string& name : keys_.names(quantity)) {
      if (is_config && keys_.means("not_in_pretrained_configs", name)) continue;
      const auto value = interpreter_.find_attribute(holder, name);
      if (value && std::holds_alternative<std::int64_t>(*value) && as_integer(*value) > 0) {
        return *as_integer(*value);
      }
    }
    return 0;
  }

  std::int64_t number_in_configs(std::string_view quantity) {
    for (const Object* module : open_ | std::views::reverse) {
      if (const std::int64_t number = number_in(module->outer, quantity)) return number;
    }
    return 0;
  }

  Routing routing_of(Object& block) {
    Routing routing;
    routing.top_k = number_in(&block, "top_k");
    for (const auto& attribute : Attributes(block.attributes)) {
      Object* part = as_object(attribute.second, Kind::kInstance);
      if (routing.top_k == 0) routing.top_k = number_in(part, "top_k");
    }
    const auto fill = [&](std::int64_t& number, std::string_view quantity, std::int64_t otherwise) {
      if (number == 0) number = number_in_configs(quantity);
      if (number == 0) number = otherwise;
    };
    fill(routing.top_k, "top_k", fallback_.top_k);
    fill(routing.row_width, "expert_input_size", 0);
    fill(routing.row_width, "hidden_size", fallback_.row_width);
    fill(routing.groups, "expert_groups", 0);
    fill(routing.chosen_groups, "chosen_groups", 0);
    return routing;
  }

  void add_block(Object& instance, const std::string& name,
                 const std::vector<std::pair<const Unit*, const BlockSummary*>>& summaries) {
    TreeBlock block;
    block.fqn = name;
    block.class_name = instance.type->name;
    bool is_clamped = false;
    for (const auto& [unit, summary] : summaries) {
      if (summary->state == BlockState::kRefused) refuse(name, unit->file, *summary);
      // A declared contract holds only for the modules that it picks.
      const auto patch = std::ranges::find_if(summary->patches, [&](const Patch& own) {
        return own.module == "*" || own.module == name;
      });
      const bool is_picked = patch != summary->patches.end();
      if (!is_picked && !summary->patches.empty() && is_declared(summary->patches[0].kind))
        continue;
      block.source_classes.push_back(summary->class_name);
      for (const RegionSummary& region : summary->regions) {
        Value experts = &instance;
        if (!region.experts.empty()) {
          experts = interpreter_.find_attribute(experts, region.experts).value_or(None());
        }
        if (const Unknown* unknown = as_unknown(experts))
          report_unknown(name, {Risk::kBlocks, unknown->reason});
        Object* module = as_object(experts, Kind::kInstance);
        if (module == nullptr || std::ranges::count(block.experts, region.experts) > 0) continue;
        if (block.experts.empty()) block.form = is_picked ? patch->kind : region.kind;
        block.experts.push_back(region.experts);
        for (const auto& [key, value] :
             (module->prototype ? module->prototype : module)->attributes) {
          if (key.find("expert") != std::string_view::npos || keys_.means("experts", key)) {
            block.counts.push_back(as_integer(value).value_or(0));
          }
          is_clamped = is_clamped || (keys_.means("clamps", key) && as_real(value) > 0);
        }
      }
    }
    if (block.experts.empty()) return;  // As in a layer class that has experts only sometimes.
    block.routing = routing_of(instance);
    block.routing.is_clamped = is_clamped || fallback_.is_clamped;
    if (tree_.blocks.empty()) {
      tree_.dimensions = dimensions_of([&](auto quantity) { return number_in_configs(quantity); });
    }
    if (tree_.hidden_size == 0) tree_.hidden_size = number_in_configs("hidden_size");
    tree_.blocks.push_back(std::move(block));
  }

  [[noreturn]] static void refuse(const std::string& name, const SourceFile& file,
                                  const BlockSummary& summary) {
    const auto found = std::ranges::find(file.findings, summary.class_name, &Finding::class_name);
    throw Error(
        codes::kNoBoundary,
        concat(
            '`', name, "` is a ", summary.class_name, ", which is refused",
            found == file.findings.end() ? "" : concat(" (", found->code.id, "): ", found->cause)),
        file.path, summary.location);
  }

  Interpreter& interpreter_;
  const ModelKeys& keys_;
  Routing fallback_;
  const ModuleObserver& on_module_;
  const Object* module_class_;
  const Object* parameter_class_;
  ModelTree tree_;
  std::vector<Object*> open_;
  std::vector<Owner> owners_;
  std::unordered_map<const Object*, std::size_t> last_met_in_;
  std::map<std::pair<const Unit*, std::size_t>, Message> messages_;
  Pattern pattern_;
  std::size_t shared_visits_ = 0;
  std::size_t visited_ = 0;
};

}  // namespace

ModelTree read_tree(Interpreter& interpreter, const Value& model, const ModelKeys& keys,
                    const Routing& fallback, const ModuleObserver& on_module) {
  return TreeReader(interpreter, keys, fallback, on_module).read(model);
}

}  // namespace epweave::trace
