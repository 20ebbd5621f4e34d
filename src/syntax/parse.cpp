#include "syntax/parse.h"

#include <algorithm>

extern "C" const TSLanguage* tree_sitter_python();

namespace epweave {
namespace {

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

const TSLanguage* python_grammar() { return tree_sitter_python(); }

Parse::Parse(std::string_view text) {
  RecoveryBudget budget;
  const TSInput input{
      .payload = &text, .read = read_text, .encoding = TSInputEncodingUTF8, .decode = nullptr};
  TSParser* parser = ts_parser_new();
  ts_parser_set_language(parser, python_grammar());
  const TSTree* tree = ts_parser_parse_with_options(
      parser, nullptr, input, {.payload = &budget, .progress_callback = RecoveryBudget::exhausted});
  ts_parser_delete(parser);  // The grammar's scanner has memory of its own.
  if (tree == nullptr) {
    mistake_ = budget.first_error.value_or(0);
  } else if (const TSNode root = ts_tree_root_node(tree); ts_node_has_error(root)) {
    mistake_ = first_error(root);
  } else {
    root_ = root;
  }
}

}  // namespace epweave
