#include "match/search/subject.h"

#include <algorithm>

#include "match/search/gating.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

ClassContext context_of(const Definition& definition, const SourceIndex& index,
                        const RuleSet& rules, const Original& original) {
  ClassContext context{index, rules.vocabulary(), {}, {}};
  for (const Definition* ancestor : index.lineage(definition)) {
    const ClassInfo& info = original(*ancestor);
    for (const FunctionInfo& method : info.methods) {
      context.methods.emplace(method.name, info.method(method.name));
    }
    for (const AttributeAssignment& assignment : info.attributes) {
      context.attributes[assignment.name].push_back(assignment.value);
    }
  }
  return context;
}

}  // namespace

Subject::Subject(const Definition& definition, const SourceIndex& index, const RuleSet& rules,
                 const Original& original)
    : index_(index),
      rules_(rules),
      original_(original),
      info_(original(definition)),
      context_(context_of(definition, index, rules, original)) {}

std::vector<const Definition*> Subject::classes_named_in(std::string_view masked) const {
  std::vector<const Definition*> found;
  for (const Span word : words_in(masked, {0, masked.size()})) {
    const Definition* named = index_.class_named(word.of(masked));
    if (named != nullptr && std::ranges::find(found, named) == found.end()) found.push_back(named);
  }
  return found;
}

// For a dotted path, as the classes of this file that hold it assign it.
std::string Subject::constructor_of(std::string_view path) const {
  const std::size_t dot = path.rfind('.');
  if (dot == std::string_view::npos) return origins_.constructor(path);
  std::string text;
  for (const Definition* holder : classes_named_in(constructor_of(path.substr(0, dot)))) {
    for (const AttributeAssignment& assignment : original_(*holder).attributes) {
      if (assignment.name == path.substr(dot + 1))
        text += concat(assignment.value->span.of(index_.masked()), '\n');
    }
  }
  return text;
}

// The names to which this file assigns an instance of the class, one a line.
std::string Subject::holders_of(const Definition& definition) const {
  std::string names;
  const std::string_view masked = index_.masked();
  const std::string made = concat(" = ", definition.name, '(');
  for (std::size_t at = masked.find(made); at != std::string_view::npos;
       at = masked.find(made, at + 1)) {
    std::size_t begin = at;
    while (begin > 0 && is_word_byte(masked[begin - 1])) --begin;
    names += concat(masked.substr(begin, at - begin), '\n');
  }
  return names;
}

std::string Subject::fact(std::string_view name, std::string_view attribute) const {
  std::string text;
  const auto add = [&](Span span) { text += concat(span.of(index_.masked()), '\n'); };
  if (name == "attribute") return std::string(attribute.substr(attribute.rfind('.') + 1));
  if (name == "class") return std::string(info_.definition->name);
  if (name == "constructor") return constructor_of(attribute);
  if (name == "filled_by") return origins_.loops(attribute);
  if (name == "held_as") return holders_of(*info_.definition);
  if (name == "attributes") {
    for (const auto& [assigned, values] : context_.attributes) text += concat(assigned, '\n');
  } else if (name == "bases") {
    for (const Definition* ancestor : index_.lineage(*info_.definition)) {
      for (const Node* base : original_(*ancestor).bases) add(base->span);
    }
  } else if (name == "definition") {
    for (const Definition* named : classes_named_in(constructor_of(attribute))) {
      for (const Definition* ancestor : index_.lineage(*named)) add(ancestor->span);
    }
  } else if (name == "gated") {
    const Holders& holders = rules_.holders();
    const bool is_module = !attribute.ends_with('*') && !holds(holders.list, attribute) &&
                           !holds(holders.stack, attribute);
    text = role_of_gate(set_named(std::string(attribute), is_module), context_);
    // What the file does not show may be a list all the same.
    if (text.empty() && is_module)
      text = role_of_gate(set_named(std::string(attribute), false), context_);
  }
  return text;
}

bool Subject::holds(const std::vector<Condition>& conditions, std::string_view attribute) const {
  return any_holds(conditions, [&](std::string_view name) {
    return fact(attribute.empty() && name == "constructor" ? "bases" : name, attribute);
  });
}

// Where the module's class is in this file, that is what its constructor alone sets to a plain
// value.
bool Subject::is_setting(std::string_view name, const std::string& set) const {
  bool assigned = false;
  for (const Definition* holder : classes_named_in(constructor_of(set))) {
    for (const AttributeAssignment& assignment : original_(*holder).attributes) {
      if (assignment.name != name) continue;
      const auto makes_object = [&](const Node& node) {
        return node.is("call") && !rules_.vocabulary().scalars.has(called_name(node));
      };
      if (assignment.method != "__init__" || find_node(*assignment.value, makes_object) != nullptr)
        return false;
      assigned = true;
    }
  }
  return assigned || holds(rules_.holders().setting, name);
}

ExpertSet Subject::set_named(const std::string& name, bool stacked) const {
  const Holders& holders = rules_.holders();
  ExpertSet set{.name = name, .stacked = stacked};
  set.is_gate = [this](std::string_view attribute) {
    return holds(rules_.holders().gate, attribute);
  };
  if (stacked) {
    set.is_setting = [this, name](std::string_view attribute) {
      return is_setting(attribute, name);
    };
    return set;
  }
  set.keyed = holds(holders.keyed, name);
  set.stack = holds(holders.stack, name);
  set.tensors = set.stack || holds(holders.tensors, name);
  return set;
}

bool Subject::is_only_list(std::string_view attribute) const {
  const auto assigned = context_.attributes.find(attribute);
  return assigned != context_.attributes.end() &&
         std::ranges::all_of(assigned->second, [&](const Node* value) {
           return value->is("call") && any_holds(rules_.holders().list, [&](std::string_view) {
                    return std::string(called_name(*value));
                  });
         });
}

// False where the name is surely a slip: the class never spells it, and inherits nothing unseen.
bool Subject::may_have(std::string_view path) const {
  const std::string_view name = path.substr(0, path.find_first_of(".*"));
  const auto spells = [&](const Node& node) {
    return node.is("string") ? node.text.find(name) == 1
                             : node.field == "attribute" && node.text == name;
  };
  const auto is_unseen = [&](const Node* base) {
    return !base->text.ends_with("Module") && index_.class_named(base->text) == nullptr;
  };
  return std::ranges::any_of(index_.lineage(*info_.definition), [&](auto* ancestor) {
    const ClassInfo& each = original_(*ancestor);
    return std::ranges::any_of(each.bases, is_unseen) || find_node(*each.node, spells) != nullptr;
  });
}

}  // namespace epweave
