#include "syntax/tree.h"

#include <tree_sitter/api.h>

#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>

#include "syntax/bounds.h"
#include "syntax/source_error.h"
#include "text/lines.h"
#include "text/strings.h"

extern "C" const TSLanguage* tree_sitter_python();

namespace epweave {
namespace {

template <auto Function>
struct Call {
  void operator()(auto* pointer) const { Function(pointer); }
};

TSParser* thread_parser() {
  thread_local const auto parser = [] {
    std::unique_ptr<TSParser, Call<ts_parser_delete>> made(ts_parser_new());
    ts_parser_set_language(made.get(), tree_sitter_python());
    return made;
  }();
  return parser.get();
}

[[noreturn]] void invalid_syntax(std::size_t offset) {
  throw SourceError(SourceError::Kind::kSyntax, offset, "this is not valid Python");
}

// Error recovery can be very slow, so it gets only long enough to locate a nearby mistake.
struct RecoveryBudget {
  std::optional<std::uint32_t> first_error;
  int ticks_left = 200;

  static bool exhausted(TSParseState* state) {
    auto* budget = static_cast<RecoveryBudget*>(state->payload);
    if (!state->has_error) return false;
    if (!budget->first_error) budget->first_error = state->current_byte_offset;
    return --budget->ticks_left < 0;
  }
};

const char* read_text(void* payload, std::uint32_t offset, TSPoint /*position*/,
                      std::uint32_t* length) {
  const std::string_view text = *static_cast<std::string_view*>(payload);
  const std::string_view rest = text.substr(std::min<std::size_t>(offset, text.size()));
  *length = static_cast<std::uint32_t>(rest.size());
  return rest.data();  // NOLINT(bugprone-suspicious-stringview-data-usage): `length` is its size.
}

std::uint32_t first_error(TSNode node) {
  TSTreeCursor cursor = ts_tree_cursor_new(node);
  for (bool more = ts_tree_cursor_goto_first_child(&cursor); more;) {
    if (ts_node_has_error(ts_tree_cursor_current_node(&cursor))) {
      node = ts_tree_cursor_current_node(&cursor);
      more = ts_tree_cursor_goto_first_child(&cursor);
    } else {
      more = ts_tree_cursor_goto_next_sibling(&cursor);
    }
  }
  ts_tree_cursor_delete(&cursor);
  return ts_node_start_byte(node);
}

}  // namespace

bool Node::is(std::initializer_list<std::string_view> wanted) const {
  return is_one_of(type, wanted);
}

const Node* Node::find(std::string_view field_name) const {
  for (const Node* child : children) {
    if (child->field == field_name) return child;
  }
  return nullptr;
}

const Node& Node::get(std::string_view field_name) const {
  const Node* child = find(field_name);
  if (child == nullptr) invalid_syntax(span.begin);
  return *child;
}

void Tree::Deleter::operator()(TSTree* tree) const { ts_tree_delete(tree); }

Tree::Tree(std::string_view source, std::string_view masked, Span span) : base_(span.begin) {
  std::string_view text = span.of(masked);
  RecoveryBudget budget;
  const TSInput input{
      .payload = &text, .read = read_text, .encoding = TSInputEncodingUTF8, .decode = nullptr};
  tree_.reset(ts_parser_parse_with_options(
      thread_parser(), nullptr, input,
      {.payload = &budget, .progress_callback = RecoveryBudget::exhausted}));
  if (!tree_) {
    ts_parser_reset(thread_parser());
    invalid_syntax(span.begin + budget.first_error.value_or(0));
  }
  const TSNode root = ts_tree_root_node(tree_.get());
  if (ts_node_has_error(root)) invalid_syntax(span.begin + first_error(root));
  copy_nodes(source);
}

void Tree::copy_nodes(std::string_view source) {
  TSTreeCursor cursor = ts_tree_cursor_new(ts_tree_root_node(tree_.get()));
  const std::unique_ptr<TSTreeCursor, Call<ts_tree_cursor_delete>> release(&cursor);
  std::vector<Node*> open;
  while (true) {
    const TSNode raw = ts_tree_cursor_current_node(&cursor);
    if (ts_node_is_named(raw)) {
      Node& node = nodes_.emplace_back();
      node.type = ts_node_type(raw);
      if (const char* field = ts_tree_cursor_current_field_name(&cursor)) node.field = field;
      node.span = {base_ + ts_node_start_byte(raw), base_ + ts_node_end_byte(raw)};
      node.text = node.span.of(source);

      // The grammar also takes Python 2's statements.
      if (node.is("exec_statement")) invalid_syntax(node.span.begin);
      if (!open.empty()) {
        node.parent = open.back();
        open.back()->children.push_back(&node);
        open.back()->shape += '$';
      }
      if (ts_tree_cursor_goto_first_child(&cursor)) {
        node.children.reserve(ts_node_named_child_count(raw));
        open.push_back(&node);
        if (open.size() <= limits::kTreeDepth) continue;
        throw SourceError(SourceError::Kind::kLimit, node.span.begin,
                          concat("syntax nests more than ", limits::kTreeDepth, " deep"));
      }
    } else {
      open.back()->shape += ts_node_type(raw);
    }
    while (!ts_tree_cursor_goto_next_sibling(&cursor)) {
      if (!ts_tree_cursor_goto_parent(&cursor)) return;
      open.pop_back();
    }
  }
}

const Node* Tree::node_at(Span span, std::string_view type) const {
  const Node* node = &root();
  while (node->span != span || node->type != type) {
    const auto next = std::ranges::lower_bound(node->children, span.end, {},
                                               [](const Node* child) { return child->span.end; });
    if (next == node->children.end()) return nullptr;
    node = *next;
  }
  return node;
}

const Node* QueryMatch::find(std::string_view capture) const {
  for (const auto& [name, node] : captures) {
    if (name == capture) return node;
  }
  return nullptr;
}

void Query::Deleter::operator()(TSQuery* query) const { ts_query_delete(query); }

Query::Query(std::string_view text) {
  std::uint32_t offset = 0;
  TSQueryError error = TSQueryErrorNone;
  query_.reset(ts_query_new(tree_sitter_python(), text.data(),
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

std::vector<QueryMatch> Query::matches(const Tree& tree, Span skipped) const {
  const std::unique_ptr<TSQueryCursor, Call<ts_query_cursor_delete>> cursor(ts_query_cursor_new());
  const Span whole = tree.root().span;
  std::vector<Span> ranges{whole};
  if (!skipped.empty()) ranges = {{whole.begin, skipped.begin}, {skipped.end, whole.end}};
  std::vector<QueryMatch> found;
  for (const Span range : ranges) {
    if (range.end <= range.begin) continue;
    ts_query_cursor_set_byte_range(cursor.get(),
                                   static_cast<std::uint32_t>(range.begin - tree.base_),
                                   static_cast<std::uint32_t>(range.end - tree.base_));
    ts_query_cursor_exec(cursor.get(), query_.get(), ts_tree_root_node(tree.tree_.get()));
    for (TSQueryMatch raw; ts_query_cursor_next_match(cursor.get(), &raw);) {
      QueryMatch& match = found.emplace_back();
      match.pattern_offset = ts_query_start_byte_for_pattern(query_.get(), raw.pattern_index);
      for (const auto& [node, index] : std::span(raw.captures, raw.capture_count)) {
        std::uint32_t length = 0;
        const char* name = ts_query_capture_name_for_id(query_.get(), index, &length);
        const Span span{tree.base_ + ts_node_start_byte(node), tree.base_ + ts_node_end_byte(node)};
        match.captures.emplace_back(std::string_view(name, length),
                                    tree.node_at(span, ts_node_type(node)));
      }
    }
  }
  return found;
}

}  // namespace epweave
