#include "contract/error.h"
#include "contract/toml.h"
#include "schedule/graph.h"
#include "text/strings.h"

namespace epweave::schedule {
namespace {

constexpr std::int64_t kGraphFormat = 1;
constexpr std::size_t kMostOperators = 1000;
constexpr std::size_t kLongestName = 64;

[[noreturn]] void bad_graph(const toml::node& at, std::string_view cause) {
  throw Error(codes::kBadGraph, std::string(cause), Location{.line = at.source().begin.line});
}

void allow_keys(const toml::table& table, std::initializer_list<std::string_view> keys) {
  for (const auto& [key, value] : table) {
    if (!is_one_of(key.str(), keys)) {
      bad_graph(value, concat("unknown key `", key.str(), "`; the keys are ", join(keys, ", ")));
    }
  }
}

const toml::node& required(const toml::table& table, std::string_view key) {
  if (!table.contains(key)) bad_graph(table, concat('`', key, "` is missing"));
  return *table.get(key);
}

// Names are plain so that they need no escaping wherever they are printed.
std::string name_in(const toml::node& node) {
  std::string name = node.value_exact<std::string>().value_or("");
  if (name.empty() || name.size() > kLongestName ||
      !std::ranges::all_of(name, [](char byte) { return is_word_byte(byte) || byte == '-'; })) {
    bad_graph(node,
              concat("a name is a string of 1 to ", kLongestName, " letters, digits, _ or -"));
  }
  return name;
}

std::vector<std::string> names_in(const toml::table& table, std::string_view key) {
  const toml::node& node = required(table, key);
  if (!node.is_array()) bad_graph(node, concat('`', key, "` must be a list of names"));
  std::vector<std::string> names;
  for (const toml::node& item : *node.as_array()) names.push_back(name_in(item));
  return names;
}

template <typename Enum>
Enum choice(const toml::table& table, std::string_view key, const auto& names) {
  const toml::node& node = required(table, key);
  const auto found = std::ranges::find(names, node.value_exact<std::string>().value_or(""));
  if (found == names.end()) bad_graph(node, concat('`', key, "` is one of ", join(names, ", ")));
  return static_cast<Enum>(found - names.begin());
}

std::int64_t dimension_in(const toml::node& node) {
  const std::int64_t dimension = node.value_exact<std::int64_t>().value_or(-1);
  if (dimension < 0) bad_graph(node, "a dimension is a whole number, from 0");
  return dimension;
}

Axes axes_in(const toml::table& table) {
  std::vector<std::string> names = names_in(table, "tasks");
  const auto take = [&](std::string_view axis) {
    const auto found = std::ranges::find(names, axis);
    if (found == names.end()) return false;
    names.erase(found);
    return true;
  };
  const Axes axes{take("expert"), take("tile"), take("worker"), take("peer")};
  if (!names.empty()) {
    bad_graph(*table.get("tasks"), concat("`tasks` names each of expert, tile, worker and peer at "
                                          "most once, so it cannot have this `",
                                          names[0], '`'));
  }
  return axes;
}

Operator parse_operator(const toml::table& table) {
  allow_keys(table, {"name", "queue", "fill", "inputs", "outputs", "requires", "split", "tasks"});
  Operator op;
  op.name = name_in(required(table, "name"));
  op.queue = choice<Queue>(table, "queue", kQueueNames);
  op.fill = choice<Fill>(table, "fill", kFillNames);
  op.inputs = names_in(table, "inputs");
  op.outputs = names_in(table, "outputs");
  op.axes = axes_in(table);
  if (op.fill != Fill::kCompute && !op.axes.peer) {
    bad_graph(table, concat('`', op.name, "` is a transfer, so its `tasks` must include peer"));
  }
  if (const toml::node* split = table.get("split")) op.output_split = dimension_in(*split);
  if (const toml::node* splits = table.get("requires")) {
    if (!splits->is_table()) bad_graph(*splits, "write `requires = { tensor = dimension }`");
    for (const auto& [tensor, dimension] : *splits->as_table()) {
      if (std::ranges::count(op.inputs, tensor.str()) == 0) {
        bad_graph(dimension, concat('`', tensor.str(), "` is not an input of `", op.name, '`'));
      }
      op.required_splits.emplace(tensor.str(), dimension_in(dimension));
    }
  }
  return op;
}

}  // namespace

Graph parse_graph(std::string_view text) {
  const toml::table table = parse_toml(text, codes::kBadGraph);
  const std::int64_t format = table["format"].value_exact<std::int64_t>().value_or(0);
  if (format < 1) bad_graph(table, "the graph needs `format = 1`");
  if (format > kGraphFormat) {
    bad_graph(*table.get("format"), concat("format ", format, " needs a newer epweave"));
  }
  allow_keys(table, {"format", "name", "direction", "last_expert_first", "inputs", "operator"});

  Graph graph;
  graph.name = name_in(required(table, "name"));
  graph.direction = choice<Direction>(table, "direction", kDirectionNames);
  if (const toml::node* flag = table.get("last_expert_first")) {
    if (!flag->is_boolean()) bad_graph(*flag, "`last_expert_first` is true or false");
    graph.last_expert_first = flag->as_boolean()->get();
  }
  graph.inputs = names_in(table, "inputs");
  const toml::node& operators = required(table, "operator");
  if (!operators.is_array_of_tables() || operators.as_array()->size() > kMostOperators) {
    bad_graph(operators, concat("a graph has 1 to ", kMostOperators, " [[operator]] tables"));
  }
  for (const toml::node& entry : *operators.as_array()) {
    graph.operators.push_back(parse_operator(*entry.as_table()));
  }
  return graph;
}

}  // namespace epweave::schedule
