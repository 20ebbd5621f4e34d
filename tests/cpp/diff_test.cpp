#include "text/diff.h"

#include <doctest/doctest.h>

#include <array>
#include <cstdlib>
#include <random>

#include "cli/io/disk.h"
#include "scratch_folder.h"
#include "text/strings.h"

namespace epweave {
namespace {

std::string random_text(std::mt19937& random, std::size_t most_pieces) {
  constexpr std::array kPieces = {"a",  "b", "\n",  "\n", "x\n", "\r\n",
                                  "\r", " ", "-- ", "\\", "\xE9"};
  std::string text;
  for (std::size_t left = random() % (most_pieces + 1); left > 0; --left) {
    text += kPieces.at(random() % kPieces.size());
  }
  return text;
}

std::vector<Edit> random_edits(std::mt19937& random, std::size_t size) {
  std::vector<Edit> edits;
  for (std::size_t at = random() % 20; at <= size; at += random() % 2 * (random() % 60)) {
    const std::size_t end = std::min(size, at + random() % 2 * (random() % 30));
    edits.push_back({{at, end}, random_text(random, 8)});
    at = end;
  }
  if (random() % 3 == 0) edits.push_back({{size, size}, random_text(random, 3)});
  return edits;
}

}  // namespace

TEST_CASE("a patch shows three lines of context and nothing that stays the same") {
  const std::string source = "1\n2\n3\n4\nold\nkept\nold too\n5\n6\n7\n8\n";
  CHECK(unified_diff("m.py", source, {{{8, 25}, "new\nkept\n"}}) ==
        "--- a/m.py\n+++ b/m.py\n@@ -2,9 +2,8 @@\n"
        " 2\n 3\n 4\n-old\n+new\n kept\n-old too\n 5\n 6\n 7\n");
}

TEST_CASE("edits that change nothing give no patch") {
  CHECK(unified_diff("m.py", "a\n", {}).empty());
  CHECK(unified_diff("m.py", "a\n", {{{0, 1}, "a"}}).empty());
}

TEST_CASE("git turns the patch for any edits into the bytes that the edits give") {
  const ScratchFolder folder;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::string patch;
  std::vector<std::string> expected;
  while (expected.size() < 1500) {
    const std::string source = random_text(random, expected.size() % 2 == 0 ? 6 : 150);
    const std::vector<Edit> edits = random_edits(random, source.size());
    const std::string name = concat(expected.size());
    folder.write(name, source);
    patch += unified_diff(name, source, edits);
    expected.push_back(apply_edits(source, edits));
  }
  folder.write("patch", patch);
  const std::string command =
      concat("git -C '", folder.path(), "' apply --whitespace=nowarn patch");
  REQUIRE(std::system(command.c_str()) == 0);  // NOLINT: a fixed command, and no other thread

  FileReader reader;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    CHECK(reader.read(concat(folder.path(), i)) == expected[i]);
  }
}

}  // namespace epweave
