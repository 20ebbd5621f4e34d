#include "text/edit.h"

#include <doctest/doctest.h>

namespace epweave {

TEST_CASE("edits apply by position, and insertions at one point in the order given") {
  CHECK(apply_edits("abcdef", {{{4, 6}, "!"}, {{1, 1}, "x"}, {{1, 1}, "y"}, {{1, 3}, ""}}) ==
        "axyd!");
}

TEST_CASE("edits that overlap or leave the text are refused") {
  CHECK_THROWS_AS(apply_edits("abcdef", {{{0, 3}, ""}, {{2, 4}, ""}}), EditConflict);
  CHECK_THROWS_AS(apply_edits("abc", {{{2, 4}, ""}}), EditConflict);
}

}  // namespace epweave
