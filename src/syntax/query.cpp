#include "syntax/query.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <stdexcept>

#include "contract/error.h"
#include "syntax/nodes.h"
#include "syntax/parse.h"
#include "text/lines.h"
#include "text/strings.h"

namespace epweave {
namespace {

// docs/limits.md states these. The size bounds the nesting, on which tree-sitter recurses, and
// repeats and siblings multiply the ways in which a query can match.
constexpr std::size_t kMostQueryBytes = 4096;
constexpr std::ptrdiff_t kMostRepeats = 16;
constexpr std::uint32_t kMostOpenMatches = 256;
constexpr std::size_t kMostMatches = 100'000;

bool has_overflowed(TSQueryCursorState* state) {
  return ts_query_cursor_did_exceed_match_limit(static_cast<TSQueryCursor*>(state->payload));
}

// tree-sitter would look it up through a null pointer, and take it for ERROR.
bool has_empty_string(std::string_view text) {
  bool is_inside = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (!is_inside && text.substr(at).starts_with("\"\"")) return true;
    if (text[at] == '"') is_inside = !is_inside;
    if (is_inside && text[at] == '\\') ++at;
    if (!is_inside && text[at] == ';') at = line_end(text, at);
  }
  return false;
}

class CompiledQuery final : public Query {
 public:
  explicit CompiledQuery(std::string_view text) {
    if (text.size() > kMostQueryBytes) {
      throw std::invalid_argument(concat("the query is longer than ", kMostQueryBytes, " bytes"));
    }
    if (std::ranges::count_if(text, [](char byte) {
          return byte == '*' || byte == '+' || byte == '?';
        }) > kMostRepeats) {
      throw std::invalid_argument(
          concat("the query has more than ", kMostRepeats, " of `*`, `+` and `?`"));
    }
    if (has_empty_string(text)) throw std::invalid_argument("the query has an empty string");
    ParserMemory::install();
    std::uint32_t offset = 0;
    TSQueryError error = TSQueryErrorNone;
    query_.reset(ts_query_new(python_grammar(), text.data(),
                              static_cast<std::uint32_t>(text.size()), &offset, &error));
    if (!query_) {
      throw std::invalid_argument(concat("the query is not valid for Python's grammar at '",
                                         Span{offset, line_end(text, offset)}.of(text), "'"));
    }
    for (std::uint32_t i = 0; i < ts_query_pattern_count(query_.get()); ++i) {
      std::uint32_t steps = 0;
      ts_query_predicates_for_pattern(query_.get(), i, &steps);
      if (steps > 0) {
        throw std::invalid_argument("the query has a #predicate; test captures under [[when]]");
      }
    }
  }

  [[nodiscard]] std::vector<QueryMatch> matches(const Tree& tree, Span skipped) const override {
    const Parse parse(tree.input().text());
    TSQueryCursor* cursor = ts_query_cursor_new();  // Its memory is the parse's.
    const TSQueryCursorOptions options{.payload = cursor, .progress_callback = has_overflowed};
    ts_query_cursor_set_match_limit(cursor, kMostOpenMatches);
    ts_query_cursor_exec_with_options(cursor, query_.get(), parse.root(), &options);
    std::size_t count = 0;
    std::vector<QueryMatch> found;
    for (TSQueryMatch raw; ts_query_cursor_next_match(cursor, &raw) && ++count <= kMostMatches;) {
      QueryMatch match;
      bool wanted = false;
      for (const auto& [captured, index] : std::span(raw.captures, raw.capture_count)) {
        std::uint32_t length = 0;
        const char* name = ts_query_capture_name_for_id(query_.get(), index, &length);
        const Span span{tree.input().in_file(ts_node_start_byte(captured)),
                        tree.input().in_file(ts_node_end_byte(captured))};
        const Node* node = node_at(tree.root(), span, ts_node_type(captured));
        match.captures.emplace_back(std::string_view(name, length), node);
        wanted = wanted || (node != nullptr && !skipped.contains(node->span));
      }
      if (wanted) found.push_back(std::move(match));
    }
    if (count > kMostMatches || ts_query_cursor_did_exceed_match_limit(cursor)) {
      throw SourceError(
          codes::kLimit, tree.root().span.begin,
          "a rule's query matches this class in too many ways; make the query narrower");
    }
    return found;
  }

 private:
  std::unique_ptr<TSQuery, void (*)(TSQuery*)> query_{nullptr, ts_query_delete};
};

}  // namespace

const Node* QueryMatch::find(std::string_view capture) const {
  for (const auto& [name, node] : captures) {
    if (name == capture) return node;
  }
  return nullptr;
}

std::unique_ptr<Query> compile_query(std::string_view text) {
  return std::make_unique<CompiledQuery>(text);
}

}  // namespace epweave
