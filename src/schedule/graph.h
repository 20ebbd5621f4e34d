#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace epweave::schedule {

enum class Direction : std::uint8_t { kForward, kBackward };
enum class Queue : std::uint8_t { kMatrix, kVector };
enum class Fill : std::uint8_t {
  kCompute,   // Works on this rank's experts, and signals here.
  kDispatch,  // Sends to an expert's owner, and signals there.
  kCombine,   // Sends from this rank's experts to the rows' home rank, and signals there.
};

inline constexpr std::array<std::string_view, 2> kDirectionNames = {"forward", "backward"};
inline constexpr std::array<std::string_view, 2> kQueueNames = {"matrix", "vector"};
inline constexpr std::array<std::string_view, 3> kFillNames = {"compute", "dispatch", "combine"};

// An operator has one task for each combination of the axes that it is split along.
struct Axes {
  bool expert = false;
  bool tile = false;
  bool worker = false;
  bool peer = false;
};

struct Operator {
  std::string name;
  Queue queue = Queue::kVector;
  Fill fill = Fill::kCompute;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::map<std::string, std::int64_t> required_splits;  // From an input to a dimension.
  std::int64_t output_split = 0;
  Axes axes;
};

struct Graph {
  std::string name;
  Direction direction = Direction::kForward;
  bool last_expert_first = false;
  std::vector<std::string> inputs;  // Whole, and ready before any task runs.
  std::vector<Operator> operators;
};

// These throw Error.

Graph parse_graph(std::string_view text);

// Puts producers before their consumers, and otherwise keeps the order given.
void sort_operators(Graph& graph);

// For each operator of a sorted graph, the positions of those whose outputs it reads.
std::vector<std::vector<std::size_t>> producers_of(const Graph& graph);

// In a sorted graph, takes the axes from each operator whose inputs are not split as it requires,
// and returns a sentence about each.
std::vector<std::string> propagate_splits(Graph& graph);

}  // namespace epweave::schedule
