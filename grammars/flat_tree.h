#pragma once

#include <tree_sitter/api.h>

#ifdef __cplusplus
extern "C" {
#endif

struct FlatNode {
  uint32_t begin;
  uint32_t end;
  uint32_t depth;
  TSSymbol symbol;
  TSFieldId field;
  bool named;
};

// What a TSTreeCursor would visit, in its order, apart from the insides of anonymous nodes. The
// array comes from tree-sitter's allocator.
const struct FlatNode* flatten_tree(TSNode root, uint32_t* count);

#ifdef __cplusplus
}
#endif
