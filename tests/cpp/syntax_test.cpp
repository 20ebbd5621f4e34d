#include <doctest/doctest.h>

#include <optional>

#include "contract/error.h"
#include "syntax/normal_form.h"
#include "syntax/source_index.h"
#include "text/word_search.h"

namespace epweave {
namespace {

std::optional<Code> lexing_error(std::string_view source) {
  try {
    lex(source);
  } catch (const SourceError& error) {
    return error.code();
  }
  return std::nullopt;
}

std::string normal(const std::string& source) {
  const SourceIndex index(source);
  return normal_form(index, index.parse({0, source.size()}).root());
}

}  // namespace

TEST_CASE("the mask keeps offsets, and hides all but the code") {
  CHECK(lex("f(1, # a\r\n\t*b) # c\r\n").masked == "f(1,        b)     \n");
  CHECK(lex("s = t'a\\'{x!r:>{w}}' \\\n r'''\n'''").masked == "s = f'___{x  :_{w}}'    r'''_'''");
  CHECK(lex("def f[T = int](*, k): pass").masked == "def f         (*, k): pass");
}

TEST_CASE("UTF-8 is read as strictly as CPython reads it") {
  CHECK(lexing_error("# coding: UTF_8-unix\ns = '\xF0\x9F\x98\x80'\n") == std::nullopt);
  CHECK(lexing_error("s = '\xED\xA0\x80'\n") == codes::kEncoding);
  CHECK(lexing_error("s = '\xE0\x80\x80'\n") == codes::kEncoding);
}

TEST_CASE("tabs must compare alike at one column and at eight") {
  CHECK(lexing_error("if a:\n\tif b:\n\t        c\n") == std::nullopt);
  CHECK(lexing_error("if a:\n        b\n\tc\n") == codes::kIndentation);
}

TEST_CASE("the index holds classes at any depth, with their parts and spans") {
  const std::string source =
      "def build():\n"
      "    @register\n"
      "    class Block(Base, metaclass=M):\n"
      "        'Doc.'\n"
      "        def __init__(me, a, /, b=1, *rest, c: int, **more):\n"
      "            me.experts = make(a)\n"
      "        @staticmethod\n"
      "        async def helper(x): pass\n"
      "    return Block\n";
  const SourceIndex index(source);
  REQUIRE(index.module_function_named("build") != nullptr);
  const Definition& block = *index.class_named("Block");
  CHECK(block.qualified_name() == "build.Block");
  CHECK(block.span == Span{source.find("    @register"), source.find("    return")});

  const ClassInfo& info = index.class_info(block);
  CHECK(info.bases.front()->text == "Base");
  CHECK(info.docstring->span.of(source) == "'Doc.'");
  REQUIRE(info.attributes.size() == 1);
  CHECK(info.attributes.front().name == "experts");
  CHECK(info.attributes.front().value->text == "make(a)");

  using Kind = Parameter::Kind;
  std::vector<Kind> kinds;
  for (const Parameter& parameter : info.method("__init__")->parameters) {
    kinds.push_back(parameter.kind);
  }
  CHECK(kinds == std::vector{Kind::kPositional, Kind::kPositional, Kind::kPositional,
                             Kind::kVarPositional, Kind::kKeywordOnly, Kind::kVarKeyword});
  CHECK(info.method("helper")->decorators.front()->text == "staticmethod");
  CHECK(info.method("helper")->receiver.empty());
}

TEST_CASE("the normal form ignores what formatters change") {
  CHECK(normal("a, b = (f(1, 2,)), 0XA") == normal("(a, b) = (f(\n1, 2), 0xa)"));
  CHECK(normal("s = 'it\\'s ' f'{x+1}'") == normal("s = f\"it's {x + 1}\""));
  CHECK(normal("r = *a, b") == normal("r = (*a, b)"));
  CHECK(normal("if a: b; c") == normal("if (a):\n  b\n  c"));
}

TEST_CASE("the normal form keeps every difference in meaning") {
  for (const auto& [left, right] : std::initializer_list<std::pair<const char*, const char*>>{
           {"x[a]", "x[a,]"},
           {"x[a:]", "x[:a]"},
           {"f(*a)", "f(a)"},
           {"(a), = b", "(a) = b"},
           {"y = (a + b) * c", "y = a + b * c"},
           {"s = 'a b'", "s = 'ab'"},
           {"s = r'\\n'", "s = '\\n'"},
           {"s = b'a'", "s = 'a'"},
           {"s = f'{a}'", "s = '{a}'"},
           {"s = f'{a!r}'", "s = f'{a}'"},
           {"y = a is not b", "y = a is (not b)"},
           {"if a:\n  b\n  c", "if a:\n  b\nc"}}) {
    CAPTURE(left);
    CHECK(normal(left) != normal(right));
  }
}

TEST_CASE("a word is found in any case at every offset, and a near miss is not") {
  const std::vector<std::string> words{"moe", "expert"};
  for (std::size_t before = 0; before < 140; ++before) {
    for (const std::size_t after : {0, 1, 70}) {
      const auto around = [&](const char* word) {
        return std::string(before, 'e') + word + std::string(after, ' ');
      };
      CHECK(WordFinder(around("ExPerT")).finds_any(words));
      CHECK_FALSE(WordFinder(around("exqert")).finds_any(words));
    }
  }
}

}  // namespace epweave
