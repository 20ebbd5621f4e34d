// A TSTreeCursor takes a third as long as the parse did, because each step looks for its place
// again. This reads the pinned runtime's own structures. A unit test compares the two.
#include "flat_tree.h"

#include "language.h"
#include "subtree.h"

typedef struct {
  Subtree subtree;
  uint32_t next_child;
  uint32_t next_position;  // In the production, which does not count extras.
  uint32_t depth;          // Of its children.
  TSFieldId field;         // What a hidden node hands down to its children.
} Open;

static TSFieldId field_at(const TSLanguage* language, const Open* parent) {
  const TSFieldMapEntry* entry = NULL;
  const TSFieldMapEntry* end = NULL;
  ts_language_field_map(language, parent->subtree.ptr->production_id, &entry, &end);
  for (; entry < end; ++entry) {
    if (!entry->inherited && entry->child_index == parent->next_position) return entry->field_id;
  }
  return parent->field;
}

const struct FlatNode* flatten_tree(TSNode root, uint32_t* count) {
  const TSLanguage* language = ts_node_language(root);
  Array(struct FlatNode) nodes = array_new();
  Array(Open) open = array_new();
  array_reserve(&nodes, ts_node_descendant_count(root));
  array_push(&nodes, ((struct FlatNode){ts_node_start_byte(root), ts_node_end_byte(root), 0,
                                        ts_node_symbol(root), 0, true}));
  array_push(&open, ((Open){.subtree = *(const Subtree*)root.id, .depth = 1}));
  uint32_t offset = 0;
  while (open.size > 0) {
    Open* parent = array_back(&open);
    if (parent->next_child == ts_subtree_child_count(parent->subtree)) {
      --open.size;
      continue;
    }
    const Subtree child = ts_subtree_children(parent->subtree)[parent->next_child++];
    TSSymbol alias = 0;
    TSFieldId field = 0;
    if (!ts_subtree_extra(child)) {
      field = field_at(language, parent);
      alias = ts_language_alias_at(language, parent->subtree.ptr->production_id,
                                   parent->next_position++);
    }
    const bool visible = alias != 0 || ts_subtree_visible(child);
    const bool named =
        alias != 0 ? language->symbol_metadata[alias].named : ts_subtree_named(child);
    const uint32_t begin = offset + ts_subtree_padding(child).bytes;
    const uint32_t end = begin + ts_subtree_size(child).bytes;
    const uint32_t depth = parent->depth;
    if (visible) {
      const TSSymbol symbol = alias != 0 ? alias : ts_subtree_symbol(child);
      array_push(&nodes, ((struct FlatNode){begin, end, depth, symbol, field, named}));
    }
    if (ts_subtree_child_count(child) == 0 || (visible && !named)) {
      offset = end;
    } else {
      array_push(&open, ((Open){child, 0, 0, depth + visible, visible ? 0 : field}));
    }
  }
  array_delete(&open);
  *count = nodes.size;
  return nodes.contents;
}
