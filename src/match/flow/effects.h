#pragma once

#include <cstdint>
#include <vector>

#include "match/flow/aliases.h"

namespace epweave {

struct Access {
  enum class Kind : std::uint8_t {
    kRead,
    kReadMetadata,  // Only its shape, dtype or device.
    kReadState,     // Only which object an attribute is bound to.
    kWrite,
    kWriteMetadata,  // An in-place change of shape.
    kWriteState,     // Rebinds an attribute or calls a submodule; no other name can see that.
  };

  Kind kind = Kind::kRead;
  const Node* node = nullptr;  // The expression whose value is touched.
  Objects objects;

  [[nodiscard]] bool writes() const { return kind >= Kind::kWrite; }
};

// What running a piece of a function reads and changes. A call that cannot be seen into is taken to
// change all that it is given.
class Effects {
 public:
  Effects(const Flow& flow, const ClassContext& context, const Aliases& aliases, int depth = 0)
      : flow_(flow), context_(context), aliases_(aliases), depth_(depth) {}

  // Everything under `root` but the subtrees in `except`. The expert call itself has no effect.
  [[nodiscard]] std::vector<Access> of(const Node& root, const std::vector<const Node*>& except,
                                       const Node* expert_call) const;

 private:
  using Accesses = std::vector<Access>;

  void read(const Node& node, Accesses& out) const;
  void assign(const Node& target, Accesses& out) const;
  void call(const Node& node, Accesses& out) const;
  void call_by_name(const Node& node, const Callee& callee, Accesses& out) const;
  void call_defined(const Node& node, const Callee& callee, Accesses& out) const;
  void call_overrides(const Node& node, const Callee& callee, Accesses& out) const;
  void call_unknown(const Node& node, const Callee& callee, Accesses& out) const;
  void write(const Node& node, Accesses& out, Access::Kind kind = Access::Kind::kWrite) const;
  void write_arguments(const Node& node, Accesses& out) const;
  [[nodiscard]] bool reads_only_metadata(const Node& node) const;

  const Flow& flow_;
  const ClassContext& context_;
  const Aliases& aliases_;
  int depth_;
};

// Grad mode, autocast and the like, which every expert reads.
Objects library_settings();
// What unseen code keeps for itself. Any call of it may read this, and one made for its effect
// alone may change it.
Objects hidden_state();

enum class Overlap : std::uint8_t { kNone, kUnknown, kLikely };

// Whether `write`, in one iteration, can change what `other` touches in another.
Overlap overlap(const Access& write, const Access& other, const Aliases& aliases);

}  // namespace epweave
