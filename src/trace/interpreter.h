#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "contract/error.h"
#include "contract/json.h"
#include "plan/source_file.h"
#include "syntax/source_index.h"
#include "trace/value.h"

namespace epweave::trace {

// One file. A top-level statement runs only when a name that it binds is looked up.
struct Unit {
  struct Statement {
    Span span;
    bool has_run = false;
  };

  explicit Unit(const SourceFile& source) : file(source), index(source.text) {}

  const SourceFile& file;
  SourceIndex index;
  bool is_library = false;
  Object* globals = nullptr;
  std::vector<Statement> statements;
  std::unordered_map<std::string_view, std::vector<std::size_t>> binders;  // "*" for star imports.
};

// The traced code raised an exception.
struct Raised : std::exception {
  explicit Raised(const Reason* why) : reason(why) {}
  const Reason* reason;
};

// Abandons the innermost function, whose result becomes unknown.
struct Unfollowed : std::exception {
  explicit Unfollowed(const Reason* why) : reason(why) {}
  const Reason* reason;
};

// Follows constructors as Python would, but on shapes. What it cannot follow becomes an `Unknown`
// and never a guess. torch and transformers are described in rules/plan, in the same language.
class Interpreter {
 public:
  // `describes_experts` tells whether an attribute's name is a config's key for the expert count.
  Interpreter(SourceLoader loader, std::function<bool(std::string_view)> describes_experts);

  // names.cpp
  Unit* load(const std::string& path);
  Unit& library(std::string_view name);
  std::optional<Value> global(Unit& unit, std::string_view name);
  // The config class of that `model_type`, among the files beside `neighbour` or in its package.
  Object* config_class(const Unit& neighbour, std::string_view model_type);
  [[nodiscard]] static Error error(const Code& code, const Reason& reason,
                                   const std::string& cause);

  // objects.cpp
  Value from_json(const JsonField& json);
  Object* make(Kind kind, std::vector<Value> items = {});
  std::string_view keep(std::string text) { return strings_.emplace_back(std::move(text)); }
  Value attribute(const Value& owner, std::string_view name);
  // Nothing if the owner certainly lacks it.
  std::optional<Value> find_attribute(const Value& owner, std::string_view name);
  bool derives_from(const Object& type, std::string_view library_name, std::string_view base);

  // calls.cpp
  Value call(const Value& callee, Arguments arguments);

  // unknowns.cpp
  Risk risk_of(const Value& value);
  // The summaries of the classes in a lineage that the rewriter takes for blocks.
  static std::vector<std::pair<const Unit*, const BlockSummary*>> blocks_of(const Object& type);

  // expressions.cpp
  Value evaluate(const Node& node, Object& frame);

 private:
  enum class Flow : std::uint8_t { kNext, kBreak, kContinue, kReturn };
  struct Outcome {
    Flow flow = Flow::kNext;
    Value value = {};
  };
  using Path = std::function<Outcome()>;
  // The earlier state of each old object that has changed since the journal was opened.
  struct Journal {
    std::size_t opened = 0;
    std::map<Object*, Object> before;
  };
  // Bounds the depth of the recursion and the total work.
  class Step {
   public:
    explicit Step(Interpreter& interpreter);
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step() { --interpreter_.depth_; }

   private:
    Interpreter& interpreter_;
  };

  // names.cpp
  Unit& open(const SourceFile& file);
  void add_library(const SourceFile& file);
  Value look_up(std::string_view name, Object& frame);
  void run_top_level(Unit& unit, Unit::Statement& statement);
  void import_names(const Node& statement, Object& frame);
  Value import_module(std::string_view dotted, const Unit& from);
  Value external(std::string_view dotted);
  bool is_standard(std::string_view package);
  Value module_member(Object& module, std::string_view name);

  // statements.cpp
  Outcome run(const Node& statement, Object& frame);
  Outcome run_if(const Node& statement, std::size_t clause, Object& frame);
  Outcome run_loop(const Node& statement, Object& frame);
  Outcome run_try(const Node& statement, Object& frame);
  Value run_assignment(const Node& node, Object& frame);
  void assign(const Node& target, const Value& value, Object& frame);
  void remove(const Node& target, Object& frame);
  void define(const Node& statement, Object& frame);
  Object* define_class(const Node& node, Object& frame);

  // expressions.cpp
  Value evaluate_string(const Node& node, Object& frame);
  Value evaluate_display(const Node& node, Object& frame);
  Value evaluate_dict(const Node& node, Object& frame);
  Value evaluate_logic(const Node& node, Object& frame);
  Value evaluate_comparison(const Node& node, Object& frame);
  Value evaluate_subscript(const Node& node, Object& frame);
  Value evaluate_comprehension(const Node& node, Object& frame);
  void comprehend(const Node& node, std::size_t clause, Object& frame, Object& result);
  Value choose(const Value& condition, const std::function<Value()>& yes,
               const std::function<Value()>& no);

  // operators.cpp
  std::optional<bool> truth(const Value& value);
  std::optional<bool> compare(std::string_view symbol, const Value& left, const Value& right);
  Value operate(std::string_view symbol, const Value& left, const Value& right);
  // A sequence of the value's elements, or null if they are not known.
  Object* elements(const Value& value);
  Value item(const Value& owner, const Value& key);
  Value slice(const Value& owner, const std::array<Value, 3>& bounds);
  void set_item(const Value& owner, const Value& key, const Value& value);
  static std::optional<std::string> text_of(const Value& value);

  // objects.cpp
  static const Value* member(const Object& type, std::string_view name,
                             const Object* after = nullptr);
  std::optional<Value> instance_attribute(Object& instance, std::string_view name);
  void set_attribute(const Value& owner, std::string_view name, const Value& value);
  Value bind(const Value& member, const Value& instance, Object& type);
  std::optional<Value> call_special(const Value& owner, std::string_view name,
                                    std::vector<Value> arguments = {});
  Value clone(const Value& value, std::size_t from_birth, std::map<Object*, Object*>& clones);
  Object& materialized(Object& instance);

  // calls.cpp
  Value evaluate_call(const Node& node, Object& frame);
  Value evaluate_callee(const Node& function, Object& frame);
  bool is_module(const Value& value);
  Value call_function(Object& function, Arguments arguments);
  void bind_parameters(const Object& function, Arguments arguments, Object& frame);
  Value instantiate(Object& type, Arguments arguments);
  Value call_unseen(const Value& callee, const Arguments& arguments);

  // natives.cpp
  static bool is_native(std::string_view name);
  Value call_native(std::string_view name, Arguments& arguments);
  std::optional<Value> call_on_attributes(std::string_view name, const std::vector<Value>& given);
  std::optional<Value> call_on_scalars(std::string_view name, const std::vector<Value>& given);
  std::optional<Value> call_on_containers(std::string_view name, const std::vector<Value>& given);
  std::optional<bool> is_instance(const Value& value, const Value& type);

  // unknowns.cpp
  void spend(std::size_t work);
  const Reason* reason(std::string text);
  Unknown unknown(Risk risk, std::string text) { return {risk, reason(std::move(text))}; }
  // An unknown for a result that depends on these values, blaming the first that is itself unknown.
  Unknown because_of(const std::vector<Value>& causes, Risk risk, std::string_view otherwise);
  Risk risk_of(const Value& value, std::unordered_set<const Object*>& seen);
  Risk risk_of_calling(Object& callee);
  // Whether the arguments say how many experts to build.
  bool asks_for_experts(const Arguments& arguments);
  Object& changing(Object& object);
  bool changes_old_objects(const std::function<void()>& work);
  void mark_unknown(Object& object, Unknown why);
  // Follows both paths from the present state, and keeps what they agree on.
  Outcome either(Unknown condition, const Path& first, const Path& second);
  Value merge(const Value& first, const Value& second, Unknown condition);
  void merge_states(Object& object, const Object& first, const Object& second, Unknown condition);

  SourceLoader loader_;
  std::function<bool(std::string_view)> describes_experts_;
  std::deque<SourceFile> library_files_;
  std::map<std::string, std::unique_ptr<Unit>> units_;
  std::map<std::string_view, Unit*> libraries_;
  std::unordered_map<std::string_view, Object*> externals_;
  std::unordered_map<std::string_view, Object*> natives_;
  std::deque<Object> objects_;
  std::deque<std::string> strings_;
  std::deque<Reason> reasons_;
  std::vector<Journal> journals_;
  Reason here_;  // The latest statement outside the library.
  bool at_top_level_ = false;
  std::size_t depth_ = 0;
  std::size_t work_ = 0;
};

}  // namespace epweave::trace
