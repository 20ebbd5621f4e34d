// The parts of the command line that tests/cli cannot reach, or cannot steer, from outside.

#include <doctest/doctest.h>

#include <atomic>
#include <numeric>

#include "cli/build/excerpt.h"
#include "cli/io/disk.h"
#include "cli/io/path_patterns.h"
#include "cli/io/replace_file.h"
#include "cli/io/thread_pool.h"
#include "cli/settings/settings_table.h"
#include "contract/error.h"
#include "scratch_folder.h"
#include "text/suggest.h"

namespace epweave {

TEST_CASE("results are finished in order, and work stays near them") {
  constexpr std::size_t kCount = 5000;
  std::vector<std::size_t> order;
  std::atomic<std::size_t> finished = 0;
  std::atomic<bool> ran_ahead = false;
  for_each_in_order(kCount, [&](std::size_t index) {
    if (index > finished + 512) ran_ahead = true;
    if (index == 0) CHECK(printable(std::string(1000000, 'x')).size() == 1000000);  // Is slow.
    return [&, index] {
      order.push_back(index);
      ++finished;
    };
  });
  std::vector<std::size_t> expected(kCount);
  std::iota(expected.begin(), expected.end(), 0);
  CHECK(order == expected);
  CHECK_FALSE(ran_ahead);
}

TEST_CASE("an exception on any thread reaches the caller") {
  const auto work = [](std::size_t index) {
    if (index == 700) throw std::runtime_error("stop");
    return [] {};
  };
  CHECK_THROWS_WITH(for_each_in_order(5000, work), "stop");
}

TEST_CASE("a file that changed after it was read is kept, even at the same size") {
  const ScratchFolder folder;
  const std::string path = folder.path() + "model.py";
  folder.write("model.py", "theirs");
  CHECK_THROWS_AS(replace_file(path, "before", "ours"), Error);
  CHECK(FileReader().read(path) == "theirs");
  replace_file(path, "theirs", "ours");
  CHECK(FileReader().read(path) == "ours");
  CHECK(list_folder(folder.path()).size() == 1);
}

TEST_CASE("a pattern with many wildcards does not backtrack for ever") {
  std::string pattern;
  std::string path;
  for (int i = 0; i < 50; ++i) {
    pattern += "**/a/";
    path += "a/a/a/";
  }
  PathPatterns patterns;
  patterns.add(pattern + "b/*");
  CHECK(patterns.verdict(path + "c/x", false) == std::nullopt);
  CHECK(patterns.verdict(path + "b/x", false) == true);
}

TEST_CASE("suggestions see through slips, and list the choices otherwise") {
  const std::vector<std::string> keys = {"exclude", "rules", "local_compute_fn", "ep", "tp"};
  CHECK(suggestion("exlcude", keys) == "did you mean `exclude`?");
  CHECK(suggestion("extend-exclude", keys) == "did you mean `exclude`?");
  CHECK(suggestion("Local-Compute-Fn", keys) == "did you mean `local_compute_fn`?");
  CHECK(suggestion("TP", keys) == "did you mean `tp`?");
  CHECK(suggestion("colour", {"a", "b"}) == "expected one of `a`, `b`");
}

TEST_CASE("settings tables give typed, located values at any depth") {
  const SettingsTable root =
      SettingsTable::parse("[parallel]\nep = 2\non = true\n[[boundary]]\nclass = 'A'\nklass = 1\n");
  const SettingsTable parallel = root.table("parallel").value();
  CHECK(parallel.value<std::int64_t>("ep")->value == 2);
  CHECK(parallel.value<bool>("on")->location == Location{3, 6});
  CHECK_FALSE(parallel.value<bool>("absent"));
  CHECK_THROWS_WITH((void)parallel.value<bool>("ep"), "`ep` must be true or false");
  CHECK_THROWS_AS((void)root.tables("parallel"), Error);

  const SettingsTable boundary = root.tables("boundary").at(0);
  CHECK(boundary.value<std::string>("class")->value == "A");
  CHECK_THROWS_WITH(boundary.allow_keys({"class"}), "unknown key `klass`; did you mean `class`?");
}

TEST_CASE("printable text keeps characters and spells out everything else") {
  CHECK(printable("é 模型 😀") == "é 模型 😀");
  CHECK(printable("a\n\x1b[0m") == "a\\x0a\\x1b[0m");
  CHECK(printable("\xE9 \xC2\x9B \xED\xA0\x80 \xF0\x9F") ==
        R"(\xe9 \xc2\x9b \xed\xa0\x80 \xf0\x9f)");
}

TEST_CASE("an excerpt points at its column, and cuts a long line") {
  const auto at = [](std::size_t line, std::size_t column) {
    return Finding{Severity::kError, {}, {line, column}, {}, {}};
  };
  const std::string text = "one\r\n\té = x\r" + std::string(500, 'a') + "!" + std::string(500, 'b');
  const auto excerpts = excerpts_for(text, {at(0, 0), at(2, 6), at(3, 501), at(9, 1)});
  CHECK(excerpts[0].line.empty());
  CHECK(excerpts[1].line == " é = x");
  CHECK(excerpts[1].caret == 5);
  CHECK(excerpts[2].line.size() < 150);
  CHECK(excerpts[2].line.at(excerpts[2].caret) == '!');
  CHECK(excerpts[3].line.empty());
}

}  // namespace epweave
