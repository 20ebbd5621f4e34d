#include <doctest/doctest.h>

#include <random>

#include "contract/error.h"
#include "contract/rule_file.h"
#include "schedule/builder.h"
#include "schedule/image.h"
#include "schedule/replay.h"
#include "text/strings.h"

namespace epweave::schedule {
namespace {

std::vector<Graph> builtin_graphs() {
  std::vector<Graph> graphs;
  for (const RuleFile& file : builtin_rule_files()) {
    if (file.path.starts_with("graphs/")) graphs.push_back(parse_graph(file.text));
  }
  return graphs;
}

std::int64_t between(std::mt19937& random, std::int64_t least, std::int64_t most) {
  return std::uniform_int_distribution<std::int64_t>(least, most)(random);
}

Topology random_topology(std::mt19937& random) {
  Topology topology{.tp = between(random, 1, 4),
                    .ep = between(random, 1, 7),
                    .experts = between(random, 1, 20),
                    .sequence = between(random, 1, 900),
                    .matrix_workers = between(random, 1, 5)};
  topology.top_k = between(random, 1, topology.experts);
  if (between(random, 0, 1) == 1) {
    topology.owners.resize(static_cast<std::size_t>(topology.experts));
    for (std::int64_t& owner : topology.owners) owner = between(random, 0, topology.ep - 1);
  }
  return topology;
}

Graph random_graph(std::mt19937& random) {
  const auto coin = [&] { return between(random, 0, 1) == 1; };
  Graph graph{"random", Direction::kForward, coin(), {"t0"}, {}};
  for (std::int64_t number = 1, last = between(random, 1, 7); number <= last; ++number) {
    Operator& op = graph.operators.emplace_back();
    op.name = concat("op", number);
    op.queue = static_cast<Queue>(coin());
    op.fill = static_cast<Fill>(between(random, 0, 2));
    op.axes = {between(random, 0, 3) > 0, coin(), coin(), op.fill != Fill::kCompute || coin()};
    op.outputs = {concat('t', number)};
    do {
      op.inputs.push_back(concat('t', between(random, 0, number - 1)));
    } while (between(random, 0, 2) == 0);
  }
  std::ranges::shuffle(graph.operators, random);
  return graph;
}

TEST_CASE("the built-in graphs replay, and their images read back, on random topologies") {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): repeatable
  const std::vector<Graph> graphs = builtin_graphs();
  REQUIRE(graphs.size() == 4);
  for (int round = 0; round < 50; ++round) {
    const Topology topology = random_topology(random);
    for (const Graph& graph : graphs) {
      const Builder builder(graph, topology);
      CHECK(builder.warnings().empty());
      const auto ranks = builder.build_all();
      CHECK(replay(ranks).tasks > 0);
      CHECK((decode_image(encode_image(ranks.back())) == ranks.back()));
    }
  }
}

TEST_CASE("a random graph replays, unless one counter a task cannot express it") {
  std::mt19937 random(8);  // NOLINT(bugprone-random-generator-seed): repeatable
  int replayed = 0;
  for (int round = 0; round < 300; ++round) {
    try {
      replay(Builder(random_graph(random), random_topology(random)).build_all());
      ++replayed;
    } catch (const Error& error) {
      CHECK(std::string_view(error.what()).ends_with("since a task waits for only one"));
    }
  }
  CHECK(replayed > 200);
}

TEST_CASE("the replay notices any threshold that is off by one, and a task lost or repeated") {
  for (const Graph& graph : builtin_graphs()) {
    auto ranks =
        Builder(graph, {.ep = 3, .experts = 5, .sequence = 200, .matrix_workers = 2}).build_all();
    for (std::uint32_t& threshold : ranks[1].thresholds) {
      if (threshold == 0) continue;
      ++threshold;
      CHECK_THROWS_AS(replay(ranks), Error);
      threshold -= 2;
      CHECK_THROWS_AS(replay(ranks), Error);
      ++threshold;
    }
    std::vector<std::uint32_t>& queue = ranks[2].queue(Queue::kMatrix);
    queue.push_back(queue.back());
    CHECK_THROWS_AS(replay(ranks), Error);
    queue.resize(queue.size() - 2);
    CHECK_THROWS_AS(replay(ranks), Error);
  }
}

TEST_CASE("an image is rejected when cut or changed anywhere") {
  RuntimeConfig config = Builder(builtin_graphs()[0], {.ep = 2, .experts = 2}).build(1);
  config.thresholds.resize(32);  // For speed.
  const std::string image = encode_image(config);
  REQUIRE((decode_image(image) == config));
  for (std::size_t at = 0; at < image.size(); ++at) {
    CHECK_THROWS_AS(decode_image(image.substr(0, at)), Error);
    std::string changed = image;
    changed[at] = static_cast<char>(changed[at] + 1);
    CHECK_THROWS_AS(decode_image(changed), Error);
  }
  config.tasks[0].signal_event = 32;
  CHECK_THROWS_AS(decode_image(encode_image(config)), Error);
}

}  // namespace
}  // namespace epweave::schedule
