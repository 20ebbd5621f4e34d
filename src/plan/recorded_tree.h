#pragma once

#include "contract/boundary.h"
#include "plan/model_tree.h"
#include "plan/source_file.h"

namespace epweave {

// The model that `python -m epweave record` saw. The loader's files, which must have been examined
// with these records, give each block's form. Throws Error.
ModelTree recorded_tree(const Records& records, const SourceLoader& loader, const Routing& routing);

}  // namespace epweave
