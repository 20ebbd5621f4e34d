#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "match/flow/context.h"

namespace epweave {

// All the run-time objects that one place in the source can make or supply.
struct Object {
  enum class Kind : std::uint8_t {
    kTensor,     // New memory.
    kCounter,    // What `+=` makes of a plain number: a number, or a tensor from then on.
    kContainer,  // A new list, tuple, dict or iterator.
    kClosure,
    kOpaque,    // The result of a call that we cannot see into.
    kDerived,   // The same, where the call was given objects. In `through`, those stand for it.
    kExternal,  // A parameter, an attribute of self, or a global.
  };

  Kind kind = Kind::kTensor;
  const Node* made_at = nullptr;
  std::string name;      // For an external: "x", "self.gate", "global cache".
  bool carried = false;  // May have been made by an earlier iteration.

  [[nodiscard]] bool same_source(const Object& other) const {
    return made_at == other.made_at && name == other.name;
  }
  auto operator<=>(const Object&) const = default;
};

struct Objects {
  std::set<Object> direct;   // The value can be, or be a view of, one of these.
  std::set<Object> through;  // An opaque call could have returned one of these.

  bool add(const Objects& other);  // True if anything was new.
  void add_through(const Objects& other);
  [[nodiscard]] Objects carried() const;
  // Whether the two can be one object, in whichever iteration.
  [[nodiscard]] bool shares_source(const Objects& other) const;
  auto operator<=>(const Objects&) const = default;
};

// Each stands in `through` for all externals that start as it does, once there are many. A chain of
// calls would otherwise carry the names of all its functions along.
inline constexpr std::string_view kAnyGlobal = "global *";
inline constexpr std::string_view kAnyAttribute = "self.*";

// A `through` that is larger than this is incomplete, and nothing can be proved with it.
inline constexpr std::size_t kMostAliases = 100;

// Which objects each expression of a function can stand for: views, containers and all.
class Aliases {
 public:
  // `expert_call` decides which loops carry values, and `iteration` is the innermost one's body.
  // Both are null when no loop is being split.
  Aliases(const Flow& flow, const ClassContext& context, const Node* expert_call,
          const Node* iteration, std::vector<const Node*> more_calls = {});

  // Such a call makes new memory, and changes nothing here.
  [[nodiscard]] bool is_expert_call(const Node& call) const;

  [[nodiscard]] Objects of(const Node& expression) const;
  // With everything that can be reached inside containers.
  [[nodiscard]] Objects deep(const Objects& objects) const;
  // Whether each iteration has its own, so that iterations cannot meet in it.
  [[nodiscard]] bool is_private(const Object& object) const;

 private:
  void solve(const Node& root);
  [[nodiscard]] const Objects* value_of(const Binding& binding) const;
  [[nodiscard]] Objects& contents_of(const Object& holder) const;
  [[nodiscard]] Objects of_slice(const Node& call) const;
  [[nodiscard]] Objects of_name(const Node& name) const;
  [[nodiscard]] Objects of_call(const Node& call) const;
  [[nodiscard]] Objects of_operator(const Node& node) const;
  [[nodiscard]] Objects of_binding(const Binding& binding) const;
  [[nodiscard]] Objects elements(const Objects& objects) const;
  [[nodiscard]] Objects container(const Node& node, const Objects& contents) const;
  void record_stores(const Node& node);
  void store(const Objects& holders, const Objects& value, const Node& site) const;
  void store(const Object& holder, const Objects& value, const Node& site) const;

  const Flow& flow_;
  const ClassContext& context_;
  const Node* expert_call_;
  const Node* iteration_;
  std::vector<const Node*> more_calls_;
  // Only the outermost loop around the expert call is solved here. The rest is as in `outside_`.
  const Node* loop_ = nullptr;
  const Aliases* outside_ = nullptr;
  std::map<const Binding*, Objects> bound_;
  mutable std::map<Object, Objects> contents_;
  mutable std::map<Object, std::map<const Node*, Objects>> stored_at_;
  mutable std::map<const Node*, Objects> from_outside_;  // By use.
  mutable bool changed_ = false;
};

}  // namespace epweave
