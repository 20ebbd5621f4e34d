#include "match/proof/kept_values.h"

#include <algorithm>

#include "contract/error.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

[[noreturn]] void cannot_carry(const Node& name, std::string_view why) {
  throw Refusal(codes::kLoopState, name.span.begin, concat(quoted(name), ' ', why));
}

class Carrier {
 public:
  Carrier(const Halves& halves, const Flow& flow) : halves_(halves), flow_(flow) {}

  [[nodiscard]] std::vector<KeptValue> kept_at(const Cut& cut,
                                               const std::vector<Hazard>& hazards) const {
    std::vector<KeptValue> kept;
    for (const Node* part : halves_.second_of(cut)) {
      for (const Node* use : flow_.uses(*part)) {
        if (!is_carried(*use)) continue;
        check_not_rebound_since_call(*use);
        if (std::ranges::find(kept, use->text, &KeptValue::name) == kept.end()) {
          kept.push_back(keep(*use, cut));
        }
      }
    }
    for (const Hazard& hazard : hazards) {
      const auto value = std::ranges::find(kept, hazard.other->text, &KeptValue::name);
      if (value != kept.end()) value->snapshot = true;
    }
    return kept;
  }

  void check(const std::vector<Hazard>& hazards) const {
    for (const Hazard& hazard : hazards) {
      if (hazard.write->is("call")) {
        cannot_carry(*hazard.write,
                     concat("may change, for a later expert, what ", quoted(*hazard.other),
                            " still needs for an earlier one"));
      }
      if (!hazard.counter || !is_carried(*hazard.other)) {
        cannot_carry(*hazard.write,
                     concat("is changed in place for a later expert while ", quoted(*hazard.other),
                            " is still needed for an earlier one"));
      }
      if (halves_.is_late(*hazard.write) && hazard.write->span.begin < hazard.other->span.begin) {
        cannot_carry(*hazard.other, "changes between the expert call and this use");
      }
    }
    for (const Binding& binding : flow_.bindings()) {
      const Node& name = *binding.target;
      if (is_own(binding) && halves_.in_second(name) && bound_in(name.text, &Halves::in_first) &&
          outlives_loop(name.text)) {
        cannot_carry(name,
                     "is assigned both before and after the expert call, and outlives the loop");
      }
    }
  }

 private:
  [[nodiscard]] bool is_carried(const Node& use) const {
    return halves_.in_second(use) && !halves_.is_result(use) && comes_from_first_half(use);
  }

  // A comprehension inside the loop has variables of its own.
  [[nodiscard]] bool is_own(const Binding& binding) const {
    if (binding.kind == Binding::Kind::kDelete) return false;
    return !binding.owner->is("for_in_clause") || binding.owner->parent == halves_.whole;
  }

  [[nodiscard]] bool bound_in(std::string_view name,
                              bool (Halves::*half)(const Node&) const) const {
    return std::ranges::any_of(flow_.bindings(), [&](const Binding& binding) {
      return binding.target->text == name && is_own(binding) && (halves_.*half)(*binding.target);
    });
  }

  [[nodiscard]] bool comes_from_first_half(const Node& use) const {
    return std::ranges::any_of(flow_.reaching(use).bindings, [&](Reach reach) {
      return halves_.in_first(*reach.binding->target);
    });
  }

  void check_not_rebound_since_call(const Node& use) const {
    for (const Reach reach : flow_.reaching(use).bindings) {
      const Node& target = *reach.binding->target;
      if (halves_.is_late(target) && target.span.begin < use.span.begin) {
        cannot_carry(use, "changes between the expert call and this use");
      }
    }
  }

  // Whether code that runs after the loop can see the value that the loop leaves in the variable.
  [[nodiscard]] bool outlives_loop(std::string_view name) const {
    if (!halves_.is_statement_loop()) return false;
    return std::ranges::any_of(flow_.uses_of(name), [&](const Node* use) {
      return std::ranges::any_of(flow_.reaching(*use).bindings, [&](Reach reach) {
        const bool later_pass = reach.around != nullptr && !halves_.whole->contains(*reach.around);
        return halves_.whole->contains(*reach.binding->target) &&
               (later_pass || !halves_.whole->contains(*use));
      });
    });
  }

  [[nodiscard]] KeptValue keep(const Node& use, const Cut& cut) const {
    const Reaching at_call =
        flow_.reaching(use.text, cut.call != nullptr ? *cut.call->node : *cut.start);
    if (at_call.maybe_unbound)
      cannot_carry(use, "is not assigned on every path to the expert call");
    for (const Reach reach : at_call.bindings) {
      if (halves_.in_second(*reach.binding->target)) {
        cannot_carry(use, "is assigned in both halves of the loop, and passes between iterations");
      }
    }
    KeptValue value;
    value.name = use.text;
    if (!outlives_loop(use.text)) return value;
    for (const Node* other : flow_.uses(*halves_.whole)) {
      if (other->text == use.text && is_carried(*other)) {
        value.renamed.push_back(other->span);
      }
    }
    return value;
  }

  const Halves& halves_;
  const Flow& flow_;
};

}  // namespace

void check_hazards(const Halves& halves, const Flow& flow, const std::vector<Hazard>& hazards) {
  Carrier(halves, flow).check(hazards);
}

std::vector<KeptValue> kept_values(const Halves& halves, const Cut& cut, const Flow& flow,
                                   const std::vector<Hazard>& hazards) {
  return Carrier(halves, flow).kept_at(cut, hazards);
}

}  // namespace epweave
