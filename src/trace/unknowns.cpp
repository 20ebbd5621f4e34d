// What follows from not knowing a value: which results become unknown, and what they could hold.

#include <algorithm>

#include "syntax/nodes.h"
#include "text/strings.h"
#include "trace/interpreter.h"

namespace epweave::trace {
namespace {

constexpr std::size_t kDeepest = 600;
constexpr std::size_t kMostWork = 20'000'000;

}  // namespace

Interpreter::Step::Step(Interpreter& interpreter) : interpreter_(interpreter) {
  interpreter.spend(1);
  if (interpreter.depth_ == kDeepest) {
    throw error(codes::kCannotTell, interpreter.here_, "the constructors nest too deeply");
  }
  ++interpreter.depth_;
}

void Interpreter::spend(std::size_t work) {
  work_ += std::min(work, kMostWork + 1);
  if (work_ > kMostWork) {
    throw error(codes::kCannotTell, here_, "the constructors do too much to be followed");
  }
}

const Reason* Interpreter::reason(std::string text) {
  spend(text.size() / 8);
  return &reasons_.emplace_back(Reason{here_.unit, here_.offset, std::move(text)});
}

Unknown Interpreter::because_of(const std::vector<Value>& causes, Risk risk,
                                std::string_view otherwise) {
  for (const Value& cause : causes) {
    if (const Unknown* found = as_unknown(cause)) return {risk, found->reason};
    const Object* object = as_object(cause);
    if (object != nullptr && object->unknown_change) return {risk, object->unknown_change->reason};
    if (object != nullptr && object->kind == Kind::kExternal) {
      const std::string_view name = object->name.substr(object->name.rfind('.') + 1);
      return unknown(risk, concat("the source of `", name, "` is not at hand"));
    }
  }
  return unknown(risk, std::string(otherwise));
}

std::vector<std::pair<const Unit*, const BlockSummary*>> Interpreter::blocks_of(
    const Object& type) {
  std::vector<std::pair<const Unit*, const BlockSummary*>> found;
  for (const Object* base : type.lineage) {
    for (const BlockSummary& block : base->unit->file.blocks) {
      const std::string_view name = block.class_name;
      if (name.substr(name.rfind('.') + 1) == base->name && block.state != BlockState::kSkipped &&
          block.state != BlockState::kObsolete) {
        found.emplace_back(base->unit, &block);
      }
    }
  }
  return found;
}

Risk Interpreter::risk_of(const Value& value) {
  std::unordered_set<const Object*> seen;
  return risk_of(value, seen);
}

Risk Interpreter::risk_of(const Value& value, std::unordered_set<const Object*>& seen) {
  if (const Unknown* found = as_unknown(value)) return found->risk;
  Object* object = as_object(value);
  if (object == nullptr || !seen.insert(object).second) return Risk::kData;
  const Step step(*this);
  if (object->kind == Kind::kClass || object->kind == Kind::kFunction) {
    return risk_of_calling(*object);
  }
  if (object->kind == Kind::kExternal) {
    const std::string_view name = object->name.substr(object->name.rfind('.') + 1);
    const bool is_class = name.size() > 1 && name[0] >= 'A' && name[0] <= 'Z' && name[1] >= 'a';
    const bool is_plain =
        object->name.starts_with("builtins.") || object->name.starts_with("typing.") ||
        object->name.starts_with("math.") || object->name.starts_with("unseen.numpy.") ||
        (object->name.starts_with("torch.") && !is_class);
    return is_plain ? Risk::kData : Risk::kWeights;
  }
  if (object->prototype != nullptr) return risk_of(object->prototype, seen);
  Risk risk = object->unknown_change ? object->unknown_change->risk : Risk::kData;
  if (object->kind == Kind::kInstance) {
    if (!blocks_of(*object->type).empty()) return Risk::kBlocks;
    if (derives_from(*object->type, "torch", "Parameter")) return Risk::kWeights;
    if (!derives_from(*object->type, "torch", "Module")) return Risk::kData;
    for (const auto& attribute : object->attributes) {
      if (as_object(attribute.second) == nullptr || as_object(attribute.second)->can_change()) {
        risk = std::max(risk, risk_of(attribute.second, seen));
      }
    }
  }
  for (const Value& held : object->items) risk = std::max(risk, risk_of(held, seen));
  return risk;
}

// Judges by the globals that the code mentions, and those that they mention in turn.
Risk Interpreter::risk_of_calling(Object& callee) {
  if (callee.risk_of_calling) return *callee.risk_of_calling;
  Risk risk = Risk::kData;
  std::vector<Object*> pending{&callee};
  std::unordered_set<const Object*> seen{&callee};
  const auto consider = [&](const Value& value) {
    Object* object = as_object(value);
    if (object != nullptr && object->kind != Kind::kInstance && seen.insert(object).second) {
      pending.push_back(object);
    }
  };
  while (!pending.empty() && risk != Risk::kBlocks) {
    const Object& next = *pending.back();
    pending.pop_back();
    for (const Value& held : next.items) consider(held);
    if (next.kind == Kind::kClass && !blocks_of(next).empty()) risk = Risk::kBlocks;
    if (next.name == "Parameter" || next.name == "torch.nn") risk = std::max(risk, Risk::kWeights);
    if (next.node == nullptr) continue;
    walk(*next.node, [&](const Node& node) {
      if (node.is("identifier") && is_variable(node)) consider(look_up(node.text, *next.outer));
      return !node.is({"type", "decorator"});
    });
  }
  callee.risk_of_calling = risk;
  return risk;
}

bool Interpreter::asks_for_experts(const Arguments& arguments) {
  Attributes pending = arguments.keywords;
  for (const Value& value : arguments.positional) pending.emplace_back("", value);
  std::unordered_set<const Object*> seen;
  while (!pending.empty()) {
    const auto [name, value] = pending.back();
    pending.pop_back();
    if (describes_experts_(name)) return true;
    const Object* config = as_object(value, Kind::kInstance);
    if (config == nullptr || derives_from(*config->type, "torch", "Module") ||
        !seen.insert(config).second) {
      continue;
    }
    pending.insert(pending.end(), config->attributes.begin(), config->attributes.end());
    pending.insert(pending.end(), config->type->attributes.begin(), config->type->attributes.end());
  }
  return false;
}

Object& Interpreter::changing(Object& object) {
  materialized(object);
  if (!journals_.empty() && object.birth < journals_.back().opened &&
      !journals_.back().before.contains(&object)) {
    spend(object.items.size() + object.attributes.size());
    journals_.back().before.emplace(&object, object);
  }
  return object;
}

bool Interpreter::changes_old_objects(const std::function<void()>& work) {
  journals_.push_back({objects_.size() + 1, {}});
  const auto close = [&] {
    Journal own = std::move(journals_.back());
    journals_.pop_back();
    const bool changed = !own.before.empty();
    if (!journals_.empty()) journals_.back().before.merge(own.before);
    return changed;
  };
  try {
    work();
  } catch (const Raised&) {
    close();
    throw;
  } catch (const Unfollowed&) {
    close();
    throw;
  }
  return close();
}

void Interpreter::mark_unknown(Object& object, Unknown why) {
  if (object.unknown_change) why.risk = std::max(why.risk, object.unknown_change->risk);
  changing(object).unknown_change = why;
  // Members stay listed, since a sum that is marked as an estimate is better with them.
  for (auto& attribute : object.attributes) {
    if (risk_of(attribute.second) == Risk::kData)
      attribute.second = Unknown{Risk::kData, why.reason};
  }
}

Value Interpreter::merge(const Value& first, const Value& second, Unknown condition) {
  if (first == second) return first;
  return Unknown{std::max(risk_of(first), risk_of(second)), condition.reason};
}

void Interpreter::merge_states(Object& object, const Object& first, const Object& second,
                               Unknown condition) {
  changing(object).attributes.clear();
  for (const Object* state : {&first, &second}) {
    for (const auto& [name, value] : state->attributes) {
      const Value* other = (state == &first ? second : first).find(name);
      object.set(name, merge(value, other != nullptr ? *other : condition, condition));
    }
    if (state->unknown_change &&
        (!object.unknown_change || object.unknown_change->risk < state->unknown_change->risk)) {
      object.unknown_change = state->unknown_change;
    }
  }
  object.items = first.items;
  object.keys = first.keys;
  if (first.items.size() == second.items.size() && first.keys == second.keys) {
    for (std::size_t i = 0; i < object.items.size(); ++i) {
      object.items[i] = merge(first.items[i], second.items[i], condition);
    }
    return;
  }
  const Risk risk =
      std::max(risk_of(make(Kind::kList, first.items)), risk_of(make(Kind::kList, second.items)));
  mark_unknown(object, {risk, condition.reason});
}

Interpreter::Outcome Interpreter::either(Unknown condition, const Path& first, const Path& second) {
  condition.risk = Risk::kData;
  struct Trial {
    std::optional<Outcome> outcome;
    std::map<Object*, Object> after;
  };
  const auto attempt = [&](const Path& path) {
    Trial trial;
    journals_.push_back({objects_.size() + 1, {}});
    const auto take_back = [&] {
      trial.after = std::move(journals_.back().before);
      journals_.pop_back();
      for (auto& [object, state] : trial.after) std::swap(*object, state);
    };
    try {
      trial.outcome = path();
    } catch (const Raised&) {
      trial.outcome.reset();  // A model that builds goes the other way.
    } catch (const Unfollowed&) {
      take_back();
      throw;
    }
    take_back();
    return trial;
  };
  Trial a = attempt(first);
  Trial b = attempt(second);
  if (!a.outcome && !b.outcome) throw Raised{reason("every path through this statement raises")};
  if (!a.outcome || !b.outcome) {
    Trial& only = a.outcome ? a : b;
    for (auto& [object, state] : only.after) changing(*object) = std::move(state);
    return *only.outcome;
  }
  if (a.outcome->flow != b.outcome->flow) throw Unfollowed{condition.reason};
  for (const auto& changed : a.after) b.after.try_emplace(changed.first, *changed.first);
  for (const auto& [object, state] : b.after) {
    merge_states(*object, a.after.try_emplace(object, *object).first->second, state, condition);
  }
  return {a.outcome->flow, merge(a.outcome->value, b.outcome->value, condition)};
}

}  // namespace epweave::trace
