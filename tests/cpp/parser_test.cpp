// The short cuts around tree-sitter, each against tree-sitter itself.
#include <doctest/doctest.h>

#include <set>

#include "contract/rule_file.h"
#include "match/rules/rule_parser.h"
#include "syntax/parse.h"
#include "syntax/query.h"
#include "syntax/source_index.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::string_view kAwkwardSource = R"py(from __future__ import annotations
@register(name = rb"raw\"", other=f"{width!r:>{size}} and {{more}}" 'joined')

# A comment, and a gap.
class Block(Base, metaclass=Meta):
        """Text
    on two lines."""
        async def forward(self, first: list[int], *rest, **more) -> None:
           total = 1_000.e5 + 0xFFFF + .5e-10 + 100.j if True else None; print(total, exec)
           match total:  # Why.
             case [head, _] | {"key": False}:
                  return self.experts(first)(total).sum(
                      first[1, 2, 3],  # Rows.
                  )

           type Alias = type(match)
           return"done"if(await total)is not None else lambda word: word not in total
)py";

std::vector<std::string> python_sources() {
  std::vector<std::string> sources{std::string(kAwkwardSource)};
  for (const RuleFile& file : builtin_rule_files()) {
    if (file.path.ends_with(".py.txt")) sources.push_back(file.text);
  }
  return sources;
}

std::string place_of(std::string_view type, Span span) {
  return type == "module" ? "" : concat(type, ' ', span.begin, '-', span.end, '\n');
}

std::string outline_of(const Node& node) {
  std::string text = concat(node.field, ':', place_of(node.type, node.span));
  for (const Node* child : node.children) text += outline_of(*child);
  return concat(text, node.shape, '\n');
}

std::string outline_of(TSTreeCursor& cursor) {
  const TSNode node = ts_tree_cursor_current_node(&cursor);
  const char* field = ts_tree_cursor_current_field_name(&cursor);
  std::string text =
      concat(field != nullptr ? field : "", ':',
             place_of(ts_node_type(node), {ts_node_start_byte(node), ts_node_end_byte(node)}));
  std::string shape;
  if (ts_tree_cursor_goto_first_child(&cursor)) {
    do {
      const TSNode child = ts_tree_cursor_current_node(&cursor);
      shape += ts_node_is_named(child) ? "$" : ts_node_type(child);
      if (ts_node_is_named(child)) text += outline_of(cursor);
    } while (ts_tree_cursor_goto_next_sibling(&cursor));
    ts_tree_cursor_goto_parent(&cursor);
  }
  return concat(text, shape, '\n');
}

std::set<std::string> captures_of(const Query& query, const Tree& tree, Span skipped) {
  std::set<std::string> all;
  for (const QueryMatch& match : query.matches(tree, skipped)) {
    std::string text;
    for (const auto& [name, node] : match.captures) {
      text += concat(name, ": ", place_of(node->type, node->span));
    }
    all.insert(text);
  }
  return all;
}

}  // namespace

TEST_CASE("the parser's input keeps the tokens and little else") {
  const SourceIndex index("if ready:\n\n      # Why.\n      *rows, last = f(r'text',\n  1.e5)\n");
  CHECK(ParserInput(index.masked(), index.lines()).text() == "if x:\n x, x = f(r'x', 1.e5)\n");
}

TEST_CASE("a tree holds what tree-sitter's cursor finds in the whole text") {
  for (const std::string& source : python_sources()) {
    const SourceIndex index(source);
    const std::string ours = outline_of(index.parse({0, source.size()}).root());
    const Parse whole(index.masked());
    REQUIRE_FALSE(whole.mistake());
    TSTreeCursor cursor = ts_tree_cursor_new(whole.root());
    CHECK(ours == outline_of(cursor));
  }
}

TEST_CASE("a shallow query finds what a compiled one finds") {
  for (const std::string_view text :
       {"(attribute) @experts", "(class_definition) @experts\n",
        "(call function: (attribute) @experts arguments: (_) @arguments)",
        "(subscript value: (_) subscript: (integer) @a subscript: (_) @b) @experts"}) {
    const auto shallow = shallow_query(text);
    const auto compiled = compile_query(text);
    REQUIRE(shallow != nullptr);
    std::size_t found = 0;
    for (const std::string& source : python_sources()) {
      const SourceIndex index(source);
      const Tree& tree = index.parse({0, source.size()});
      for (const Span skipped : {Span{}, index.definitions().back().span}) {
        CHECK(captures_of(*shallow, tree, skipped) == captures_of(*compiled, tree, skipped));
        found += captures_of(*shallow, tree, skipped).size();
      }
    }
    CHECK(found > 0);
  }
}

TEST_CASE("any other query is left to the compiler") {
  for (const std::string_view text :
       {"(expression) @a", "(_) @a", "(call (attribute) @a)", "(call) @a (attribute) @a",
        "(call function: (attribute object: (_)) @a)", "(call) @a.b", "(call) @a @b", "(call)+ @a",
        "[(call) (attribute)] @a", "(call !arguments) @a", "(call) @a ; why", "(ERROR) @a"}) {
    CHECK_MESSAGE(shallow_query(text) == nullptr, text);
  }
}

TEST_CASE("the built-in rules have valid queries that need no compiling") {
  for (const RuleFile& file : builtin_rule_files()) {
    if (!file.path.starts_with("regions/")) continue;
    const Rule rule = parse_rule(file);
    CHECK_NOTHROW(check_rule(rule, file.path));
    CHECK(shallow_query(rule.query_text) != nullptr);
  }
}

}  // namespace epweave
